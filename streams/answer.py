"""Answering a table query from a log, as quickly as its checkpoints and our cores allow."""

from functools import partial
from typing import Any, NamedTuple

from resledger.projections.ledger import TOPOLOGY, Ledger
from resledger.projections.query import Query, R, combine, select
from resledger.projections.topology import Topology
from resledger.streams import checkpoints
from resledger.streams.records import partition_of
from resledger.streams.replay import Cut, Moment, find_cut, replay
from resledger.streams.source import LogSource, Source
from resledger.streams.spread import spread


class _Share(NamedTuple):
    selected: list[Any]
    topology: Topology
    rejected: dict[int, int]


async def answer(source: Source, query: Query[R], moment: Moment) -> tuple[list[R], int]:
    """The rows, and how many records were rejected."""
    work = partial(_select, query, await find_cut(source, moment))
    shares = await spread(source, work) if query.only_worker is None else [await work(source)]
    rows = combine(query, [one.selected for one in shares], source.partitions, shares[0].topology)
    return rows, sum({p: n for one in shares for p, n in one.rejected.items()}.values())


async def _select(query: Query[Any], cut: Cut, source: Source) -> _Share:
    ledger, workers = Ledger(source.partitions), None
    if query.only_worker is not None:
        workers = [query.only_worker]
    if isinstance(source, LogSource):
        if workers:
            source = source.only([TOPOLOGY, partition_of(workers[0], source.partitions)])
        source = await _skip_ahead(source, cut, ledger)
    await replay(source, cut, workers, ledger)
    return _Share(
        select(query, ledger.shards.values(), ledger.topology), ledger.topology, ledger.rejected
    )


async def _skip_ahead(source: LogSource, cut: Cut, ledger: Ledger) -> LogSource:
    """Start each shard from its latest checkpoint that holds nothing past the cut."""
    partitions = [partition for partition in source.share if partition != TOPOLOGY]
    records = await source.log.read_output("checkpoints", partitions)
    found = {}
    for partition in partitions:
        end = cut.stops.get(partition, source.ends[partition])
        checkpoint = checkpoints.load(partition, records, end, None if cut.stops else cut.at)
        if checkpoint and checkpoint.partitions == source.partitions:
            found[partition] = checkpoint
    foreign = await checkpoints.foreign(
        source.log, {p: one.last for p, one in found.items()}, source.ends
    )
    usable = {partition: one.shard for partition, one in found.items() if partition not in foreign}
    ledger.shards.update(usable)
    return source.only(
        source.share, {partition: shard.offset for partition, shard in usable.items()}
    )
