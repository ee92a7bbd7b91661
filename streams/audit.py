"""Auditing a source by replaying it."""

from collections.abc import Collection
from typing import Final

from resledger.projections.audit import Audit, AuditedDrift, Scope, Tally, conclude
from resledger.projections.ledger import Ledger
from resledger.streams.replay import Moment, replay
from resledger.streams.source import Source

_CLUES_FOR_A_CLOSER_LOOK: Final = 1_000_000


async def audit(source: Source, scope: Scope, moment: Moment) -> Audit:
    """Workers whose evidence outgrew what a fold keeps are replayed again, keeping far more."""
    workers = None if scope.worker is None else [scope.worker]
    tally, ledger = await _tally(source, scope, moment, workers, None)
    if again := tally.short_of_clues:
        closer, _ = await _tally(source, scope, moment, again, _CLUES_FOR_A_CLOSER_LOOK)
        tally.episodes = [
            one for one in tally.episodes if one.worker not in again
        ] + closer.episodes
    return conclude(tally, ledger.rejected)


async def _tally(
    source: Source, scope: Scope, moment: Moment, workers: Collection[str] | None, clues: int | None
) -> tuple[Tally, Ledger]:
    tally, ledger = Tally(scope), Ledger(source.partitions)
    drifts = [AuditedDrift(partition, tally, clues) for partition in ledger.shards]
    for drift in drifts:
        ledger.shards[drift.partition].drift = drift
    await replay(source, moment, workers, ledger)
    for drift in drifts:
        drift.close()
    return tally, ledger
