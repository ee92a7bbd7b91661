"""Scores the audit on the tests' schedulers: python benchmarks/verdicts.py FIRST_SEED [RUNS]."""

import sys
from collections import Counter
from functools import partial
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from scoring import SCHEDULERS, trial

RUNS_FOR_EACH_FAULTY_ONE = {"healthy": 4, "orderly": 1, "flawed": 1}


def main(first_seed: int, runs: int = 200) -> None:
    with Pool() as processes:
        for mode, share in RUNS_FOR_EACH_FAULTY_ONE.items():
            seeds = range(first_seed, first_seed + share * runs)
            for scheduler in SCHEDULERS:
                results = processes.map(partial(trial, scheduler, mode), seeds, 4)
                wrong = [n for n, one in zip(seeds, results) if one["alarms"] or one["innocent"]]
                total = dict(sum(results, Counter[str]()))
                print(mode, scheduler, total, "wrong at seeds", wrong, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
