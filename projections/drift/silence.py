"""Telling a source that has died from a cluster that is quiet.

An event does not say which producer sent it. But a worker that is reported again and again has
events however idle it is, so when those stop, its source has.
"""

from collections.abc import Mapping
from typing import Final, NamedTuple

from resledger.projections.drift.watch import Watch
from resledger.projections.fold.facts import Worker
from resledger.projections.fold.pool import Pool
from resledger.schemas.times import SECOND

SILENCE: Final = 300 * SECOND
_REPORTS_FOR_A_HABIT: Final = 3  # Fewer may be snapshots that someone imported.


class Heard(NamedTuple):
    worker: str
    latest_at: int
    is_reported: bool


def last_heard(pools: Mapping[str, Pool], watches: Mapping[str, Watch]) -> list[Heard]:
    return [
        Heard(name, pool.worker.latest_at, is_reported(pool.worker, watches.get(name)))
        for name, pool in pools.items()
    ]


def is_reported(worker: Worker, watch: Watch | None) -> bool:
    """Bridges make no reports of a worker that is frozen or removed."""
    if watch is not None and worker.frozen_since is None and worker.status != "REMOVED":
        for series in watch.state.series:
            if series.reports >= _REPORTS_FOR_A_HABIT:
                return True
    return False
