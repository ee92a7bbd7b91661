"""Scores the audit on the tests' schedulers: python benchmarks/verdicts.py FIRST_SEED."""

import sys
from collections import Counter
from functools import partial
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from scoring import SCHEDULERS, trial

HEALTHY_RUNS = dict.fromkeys(SCHEDULERS, 300) | {"simulator": 1000, "threaded": 1000}
FAULTY_RUNS = dict.fromkeys(SCHEDULERS, 120) | {"simulator": 400, "threaded": 150}


def main(first_seed: int) -> None:
    with Pool() as processes:
        for scheduler in SCHEDULERS:
            for mode in "orderly", "flawed", "healthy":
                runs = (HEALTHY_RUNS if mode == "healthy" else FAULTY_RUNS)[scheduler]
                seeds = range(first_seed, first_seed + runs)
                results = processes.map(partial(trial, scheduler, mode), seeds, 4)
                wrong = [n for n, one in zip(seeds, results) if one["alarms"] or one["innocent"]]
                total = dict(sum(results, Counter[str]()))
                print(mode, scheduler, total, "wrong at seeds", wrong, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
