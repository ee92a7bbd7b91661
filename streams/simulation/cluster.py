"""A seeded cluster: jobs come and go, arrays arrive in bursts, and workers drop out and rejoin."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import Final

from resledger.schemas.events import (
    Event,
    JobFinished,
    JobResized,
    JobStarted,
    ListedJob,
    PartitionDefined,
    Resync,
    Round,
    Rusage,
    WorkerDeclared,
    WorkerStatus,
)
from resledger.schemas.times import SECOND, Micros, micros

STEP: Final = 10 * SECOND
DEFAULT_START: Final = micros("2026-01-01T00:00:00Z")

_MIB: Final = 1 << 20
_ACCOUNTS: Final = ("astro", "bio", "chem", "ml", "physics")


@dataclass(frozen=True)
class Workload:
    """The shape of a cluster's traffic. Time moves in steps of ten seconds."""

    workers: int = 100
    steps: int = 60
    jobs_per_worker: int = 8
    job_steps: int = 30  # How long a job runs, on average.
    tick_every: int = 1
    round_every: int = 6
    resync_every: int = 30
    burst_chance: float = 0.1  # That an array arrives in a step.
    burst_tasks: int = 40  # On each worker that it reaches.
    rejoin_chance: float = 0.002  # That a worker loses contact in a step.
    burst_rejoin_chance: float = 0.3  # The same, under a burst.


@dataclass
class _SimulatedWorker:
    name: str
    jobs: dict[str, tuple[ListedJob, int]] = field(default_factory=dict)  # With their last step.
    away_until: int | None = None


def simulate(workload: Workload, seed: int = 0, start: int = DEFAULT_START) -> Iterator[Event]:
    return _Cluster(workload, Random(seed), start).run()


class _Cluster:
    def __init__(self, workload: Workload, random: Random, start: int) -> None:
        self._shape = workload
        self._random = random
        self._start = self._clock = start
        self._ids = count(1000)
        width = len(str(workload.workers))
        self._workers = [_SimulatedWorker(f"n{n:0{width}}") for n in range(1, workload.workers + 1)]

    def run(self) -> Iterator[Event]:
        shape, random = self._shape, self._random
        yield PartitionDefined(self._now(), "batch", tuple(w.name for w in self._workers))
        for worker in self._workers:
            yield WorkerDeclared(self._now(), worker.name, {"cpu": 128, "mem": 512 << 30})
        for step in range(shape.steps):
            self._clock = max(self._clock, self._start + step * STEP)
            array = next(self._ids) if random.random() < shape.burst_chance else None
            tasks = count()
            for number, worker in enumerate(self._workers):
                burst = array is not None and random.random() < 0.25
                yield from self._finish_jobs(worker, step)
                yield from self._start_jobs(worker, step)
                for _ in range(shape.burst_tasks if burst else 0):
                    task = f"{array}_{next(tasks)}"
                    last_step = step + random.randint(1, 3)
                    yield self._begin(worker, task, {"cpu": 1, "mem": 1 << 30}, "ml", last_step)
                yield from self._keep_contact(worker, step, burst)
                if (step + number) % shape.resync_every == 0:
                    yield self._resync(worker)
                if (step + number) % shape.tick_every == 0 and worker.jobs:
                    yield self._tick(worker)
            if (step + 1) % shape.round_every == 0:
                yield Round(self._now(), (step + 1) // shape.round_every)

    def _now(self) -> Micros:
        self._clock += 10
        return Micros(self._clock)

    def _size(self) -> dict[str, int]:
        random = self._random
        return {"cpu": random.choice((1, 2, 4, 8)), "mem": random.randint(256, 16384) * _MIB}

    def _begin(
        self,
        worker: _SimulatedWorker,
        job: str,
        reserved: dict[str, int],
        account: str,
        last_step: int,
    ) -> JobStarted:
        at, user = self._now(), f"{account}{self._random.randint(1, 4)}"
        worker.jobs[job] = ListedJob(job, reserved, at, account, user, "batch"), last_step
        return JobStarted(at, worker.name, job, reserved, account, user, "batch")

    def _start_jobs(self, worker: _SimulatedWorker, step: int) -> Iterator[Event]:
        random = self._random
        while worker.away_until is None and len(worker.jobs) < self._shape.jobs_per_worker:
            last_step = step + random.randint(1, 2 * self._shape.job_steps)
            job = str(next(self._ids))
            yield self._begin(worker, job, self._size(), random.choice(_ACCOUNTS), last_step)
        if worker.jobs and random.random() < 0.01:
            job = random.choice(list(worker.jobs))
            (was, last_step), size = worker.jobs[job], self._size()
            worker.jobs[job] = ListedJob(job, size, was.started_at), last_step
            yield JobResized(self._now(), worker.name, job, size)

    def _finish_jobs(self, worker: _SimulatedWorker, step: int) -> Iterator[Event]:
        for job in [job for job, (_, last_step) in worker.jobs.items() if last_step <= step]:
            del worker.jobs[job]
            # Out of contact, some ends go unreported until a resync shows them.
            if worker.away_until is None or self._random.random() < 0.7:
                yield JobFinished(self._now(), worker.name, job)

    def _keep_contact(self, worker: _SimulatedWorker, step: int, burst: bool) -> Iterator[Event]:
        shape, random = self._shape, self._random
        if worker.away_until is None:
            if random.random() < (shape.burst_rejoin_chance if burst else shape.rejoin_chance):
                worker.away_until = step + random.randint(2, 2 * shape.round_every + 2)
                status = "RECONCILING" if random.random() < 0.8 else "UNAVAIL"
                yield WorkerStatus(self._now(), worker.name, status)  # type: ignore[arg-type]
        elif step >= worker.away_until:
            worker.away_until = None
            yield self._resync(worker)
            yield WorkerStatus(self._now(), worker.name, "OK")
        elif random.random() < 0.3:
            yield self._resync(worker)

    def _resync(self, worker: _SimulatedWorker) -> Resync:
        return Resync(self._now(), worker.name, True, tuple(job for job, _ in worker.jobs.values()))

    def _tick(self, worker: _SimulatedWorker) -> Rusage:
        chance = self._random.random
        samples = {
            # Up to a third over the reservation, and now and then systemd's "no measurement".
            name: int(int(job.reserved["mem"]) * (0.3 + chance()))
            if chance() > 0.002
            else 2**63 - 1
            for name, (job, _) in worker.jobs.items()
        }
        return Rusage(self._now(), worker.name, {"mem": samples})
