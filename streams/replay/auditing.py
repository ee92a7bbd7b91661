"""Auditing a source by replaying it."""

from collections.abc import Collection
from functools import partial

from resledger.projections.drift.verdict import WHOLE_JOURNAL, Audit, Scope, Tally, conclude
from resledger.projections.ledger import Ledger
from resledger.streams.replay.parallel import Outcome, run_in_parallel
from resledger.streams.replay.reader import Source
from resledger.streams.replay.replay import ReplayBound, replay


async def audit(source: Source, scope: Scope, bound: ReplayBound) -> Audit:
    """Always from offset 0, since a checkpoint keeps only recent episodes."""
    tallies, rejected = await run_in_parallel(
        source, partial(_audit_share, scope, bound), scope.only_worker
    )
    whole = Tally(scope)
    for tally in tallies:
        whole.add(tally)
    return conclude(whole, rejected)


async def _audit_share(scope: Scope, bound: ReplayBound, source: Source) -> Outcome[Tally]:
    tally, ledger = await _tally(source, scope, bound, scope.workers, None)
    await look_closer(source, tally, bound)
    return tally, ledger.rejected


async def look_closer(source: Source, tally: Tally, bound: ReplayBound) -> None:
    """Workers whose evidence outgrew what a fold keeps are replayed again, keeping far more."""
    if again := tally.short_of_evidence:
        closer, _ = await _tally(source, tally.scope, bound, again, WHOLE_JOURNAL)
        episodes = tally.episodes.items()
        tally.episodes = {key: closer.episodes.get(key, one) for key, one in episodes}


async def _tally(
    source: Source,
    scope: Scope,
    bound: ReplayBound,
    workers: Collection[str] | None,
    journal_size: int | None,
) -> tuple[Tally, Ledger]:
    tally, ledger = Tally(scope), Ledger(source.partitions)
    for shard in ledger.shards.values():
        tally.follow(shard.drift, journal_size)
    await replay(source, ledger.apply, bound, workers)
    for shard in ledger.shards.values():
        tally.close(shard.drift, shard.pools)
    return tally, ledger
