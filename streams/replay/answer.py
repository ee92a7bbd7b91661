"""Answering a table query from a log, as quickly as its checkpoints and our cores allow."""

from functools import partial
from typing import Any

from resledger.projections.fold.topology import Topology
from resledger.projections.ledger import Ledger
from resledger.projections.tables.query import Query, R, combine, select
from resledger.streams.replay.parallel import Outcome, run_in_parallel
from resledger.streams.replay.reader import LogSource, Source
from resledger.streams.replay.replay import Moment, ReplayBound, find_bound, replay
from resledger.streams.replay.seek import newest_manifests, restore_shards


async def answer(source: Source, query: Query[R], moment: Moment) -> tuple[list[R], int]:
    """The rows, and how many records were rejected."""
    work = partial(_select, query, await find_bound(source, moment))
    # A checkpoint holds a whole partition, and spares far more than another core would.
    divisible = not query.table.needs_whole_shard and not (
        isinstance(source, LogSource) and source.partitions == 1 and await newest_manifests(source)
    )
    shares, rejected = await run_in_parallel(source, work, query.only_worker, divisible)
    selections, topology = [selected for selected, _ in shares], shares[0][1]
    return combine(query, selections, source.partitions, topology), rejected


async def _select(
    query: Query[Any], bound: ReplayBound, source: Source
) -> Outcome[tuple[list[Any], Topology]]:
    ledger = Ledger(source.partitions)
    if isinstance(source, LogSource) and source.keys is None:
        shards = await restore_shards(source, bound.at, bound.stops)
        ledger.shards.update(shards)
        source = source.only(source.share, {p: shard.offset for p, shard in shards.items()})
    workers = None if query.only_worker is None else [query.only_worker]
    await replay(source, ledger.apply, bound, workers)
    if bound.at is not None:
        ledger.topology.clock = bound.at
    selected = select(query, ledger.shards.values(), ledger.topology)
    return (selected, ledger.topology), ledger.rejected
