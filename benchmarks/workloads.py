"""The traffic that contenders fold."""

from dataclasses import replace
from random import Random
from typing import NamedTuple

import msgspec

from resledger.schemas import PoolReported
from resledger.schemas.times import SECOND
from resledger.streams.simulation.cluster import STEP, Workload, simulate
from resledger.streams.simulation.faulty_scheduler import DeltaScheduler

from rig import CALM

FAULT_CHANCE = 0.001  # At each start, finish, resync and freeze.


class Traffic(NamedTuple):
    shape: Workload
    has_reports: bool = False

    def resized(self, **sizes):
        return self._replace(shape=replace(self.shape, **sizes))

    def events(self, seed):
        events = simulate(self.shape, seed)
        if not self.has_reports:
            return events
        random = Random(seed)
        scheduler = DeltaScheduler(lambda cause, worker: random.random() < FAULT_CHANCE)
        return mistimed(scheduler.report_on(events, 3 * STEP), random)


def mistimed(events, random):
    """Every tenth worker's reports reach the log a step late, dated up to 2 s off."""
    held, due = [], 0
    for event in events:
        if held and event.at > due:
            yield from held
            held = []
        if type(event) is PoolReported and event.worker.endswith("0"):
            skew, due = random.randint(-2 * SECOND, 2 * SECOND), event.at + STEP * 3 // 2
            held.append(msgspec.structs.replace(event, at=event.at + skew))
        else:
            yield event
    yield from held


WORKLOADS = {
    "1-sample": Traffic(Workload(workers=2000, steps=11_000, jobs_per_worker=1, **CALM)),
    "32-samples": Traffic(Workload(workers=10_000, steps=750, jobs_per_worker=32, **CALM)),
    "bursts": Traffic(Workload(workers=1000, steps=1700, burst_chance=0.5)),
    "reports": Traffic(
        Workload(workers=2000, steps=7500, job_steps=100, tick_every=3, burst_chance=0.02), True
    ),
}
# Kafka Streams folds all of those in under a minute. So each log goes on with its own records
# again, up to so many. No other contender gets that far, and that one pays no heed to dates.
LOG_RECORDS = {"1-sample": 60e6, "32-samples": 26e6, "bursts": 48e6, "reports": 38e6}
