"""Folding a source from its beginning, whole or as of some moment."""

from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing
from typing import NamedTuple, cast

from resledger.projections.ledger import Ledger
from resledger.schemas.errors import BadInput
from resledger.schemas.events import MAX_LONG, Round
from resledger.streams.log.decode import EventBatch, fold_batch
from resledger.streams.replay.reader import LogSource, Source
from resledger.streams.replay.seek import newest_manifests


class Moment(NamedTuple):
    """A time, a round's number, or neither for the whole log."""

    at: int | None = None
    round: int | None = None


class ReplayBound(NamedTuple):
    """A moment, found in a log: its time and, for a round, where that ends in each partition."""

    at: int | None = None
    stops: Mapping[int, int] = {}
    gaps: Mapping[int, list[range]] = {}  # Offsets that are known to hold nothing of it.


async def find_bound(source: Source, moment: Moment) -> ReplayBound:
    if moment == Moment():
        return ReplayBound()
    known = await newest_manifests(source) if isinstance(source, LogSource) else {}
    if moment.at is not None:
        gaps = {p: one.time_index.dated_after(moment.at, one.offset) for p, one in known.items()}
        return ReplayBound(moment.at, {}, gaps)
    number = cast(int, moment.round)
    gaps = {p: one.time_index.without_round(number, one.offset) for p, one in known.items()}
    stops: dict[int, dict[int, int]] = {}
    async with aclosing(source.without(gaps).read(workers=())) as batches:
        async for batch in batches:
            for offset, event in batch.events:
                if isinstance(event, Round) and event.round == number:
                    stops.setdefault(event.at, {}).setdefault(batch.partition, offset + 1)
    whole = [at for at, found in stops.items() if len(found) == source.partitions]
    if not whole:
        raise BadInput(f"the log has no round {number}: `resledger rounds` lists the latest ones")
    ends = stops[max(whole)]
    return ReplayBound(max(whole), ends, {p: [range(end, MAX_LONG)] for p, end in ends.items()})


async def replay(
    source: Source,
    bound: ReplayBound | None = None,
    workers: Collection[str] | None = None,
    into: Ledger | None = None,
) -> Ledger:
    ledger, bound = into or Ledger(source.partitions), bound or ReplayBound()
    async with aclosing(read_until(source, bound, workers)) as batches:
        async for batch in batches:
            fold_batch(ledger.part(batch.partition), batch)
    if bound.at is not None:
        ledger.topology.clock = bound.at
    return ledger


async def read_until(
    source: Source, bound: ReplayBound, workers: Collection[str] | None
) -> AsyncGenerator[EventBatch, None]:
    async with aclosing(source.without(bound.gaps).read(workers)) as batches:
        async for batch in batches:
            if (stop := bound.stops.get(batch.partition)) is not None:
                yield EventBatch(
                    batch.partition,
                    [entry for entry in batch.events if entry[0] < stop],
                    [rejected for rejected in batch.rejected if rejected.offset < stop],
                    min(batch.end, stop),
                )
            elif (at := bound.at) is not None:
                yield batch._replace(events=[entry for entry in batch.events if entry[1].at <= at])
            else:
                yield batch
