"""Auditing a source by replaying it."""

from collections.abc import Collection
from functools import partial
from typing import Final

from resledger.projections.audit import Audit, AuditedDrift, Scope, Tally, conclude
from resledger.projections.ledger import Ledger
from resledger.streams.replay import Cut, replay
from resledger.streams.source import Source
from resledger.streams.spread import spread

_CLUES_FOR_A_CLOSER_LOOK: Final = 1_000_000


async def audit(source: Source, scope: Scope, cut: Cut) -> Audit:
    """Always from offset 0, since a checkpoint keeps only recent episodes."""
    work = partial(_audit_share, scope, cut)
    shares = await spread(source, work) if scope.worker is None else [await work(source)]
    whole = Tally(
        scope,
        [episode for tally, _ in shares for episode in tally.episodes],
        sum(tally.compared for tally, _ in shares),
        sum(tally.unconfirmed for tally, _ in shares),
    )
    return conclude(whole, sum({p: n for _, some in shares for p, n in some.items()}.values()))


async def _audit_share(scope: Scope, cut: Cut, source: Source) -> tuple[Tally, dict[int, int]]:
    """Workers whose evidence outgrew what a fold keeps are replayed again, keeping far more."""
    workers = None if scope.worker is None else [scope.worker]
    tally, ledger = await _tally(source, scope, cut, workers, None)
    if again := tally.short_of_clues:
        closer, _ = await _tally(source, scope, cut, again, _CLUES_FOR_A_CLOSER_LOOK)
        kept = [one for one in tally.episodes if one.worker not in again]
        tally.episodes = kept + closer.episodes
    return tally, ledger.rejected


async def _tally(
    source: Source, scope: Scope, cut: Cut, workers: Collection[str] | None, clues: int | None
) -> tuple[Tally, Ledger]:
    tally, ledger = Tally(scope), Ledger(source.partitions)
    drifts = [AuditedDrift(partition, tally, clues) for partition in ledger.shards]
    for drift in drifts:
        ledger.shards[drift.partition].drift = drift
    await replay(source, cut, workers, ledger)
    for drift in drifts:
        drift.close()
    return tally, ledger
