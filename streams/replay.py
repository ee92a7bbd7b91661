"""Folding a source from its beginning, whole or as of some moment."""

from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from contextlib import aclosing
from typing import Any, NamedTuple

from resledger.projections.ledger import Ledger
from resledger.projections.rules import Refusal
from resledger.projections.shard import Shard
from resledger.projections.topology import Topology
from resledger.schemas.errors import BadInput
from resledger.schemas.events import Round
from resledger.streams.records import Decoded
from resledger.streams.source import Source


class Moment(NamedTuple):
    """A time, a round's number, or neither for the whole log."""

    at: int | None = None
    round: int | None = None


def fold_batch(part: Shard | Topology, batch: Decoded) -> int:
    """Fold a batch, and return how many of its events were applied."""
    if batch.events and batch.events[0][0] < part.offset:
        raise AssertionError(f"offset {batch.events[0][0]} of {batch.partition} is already folded")
    apply: Callable[[int, Any], Refusal] = part.apply  # Decoding checked each event's place.
    applied = 0
    for offset, event in batch.events:
        applied += apply(offset, event) is None
    part.counts.update(f"rejected-{rejected.reason}" for rejected in batch.rejected)
    part.offset = batch.end
    return applied


class Cut(NamedTuple):
    """A moment, found in a log: its time and, for a round, where that ends in each partition."""

    at: int | None = None
    stops: Mapping[int, int] = {}


async def find_cut(source: Source, moment: Moment) -> Cut:
    if (number := moment.round) is None:
        return Cut(moment.at)
    stops: dict[int, dict[int, int]] = {}
    async with aclosing(source.read(workers=())) as batches:
        async for batch in batches:
            for offset, event in batch.events:
                if isinstance(event, Round) and event.round == number:
                    stops.setdefault(event.at, {}).setdefault(batch.partition, offset + 1)
    whole = [at for at, found in stops.items() if len(found) == source.partitions]
    if not whole:
        raise BadInput(f"the log has no round {number}: `resledger rounds` lists the latest ones")
    return Cut(max(whole), stops[max(whole)])


async def replay(
    source: Source,
    cut: Cut | None = None,
    workers: Collection[str] | None = None,
    into: Ledger | None = None,
) -> Ledger:
    ledger, cut = into or Ledger(source.partitions), cut or Cut()
    async with aclosing(read_until(source, cut, workers)) as batches:
        async for batch in batches:
            fold_batch(ledger.part(batch.partition), batch)
    if cut.at is not None:
        ledger.topology.clock = cut.at
    return ledger


async def read_until(
    source: Source, cut: Cut, workers: Collection[str] | None
) -> AsyncGenerator[Decoded, None]:
    async with aclosing(source.read(workers)) as batches:
        async for batch in batches:
            if (stop := cut.stops.get(batch.partition)) is not None:
                yield Decoded(
                    batch.partition,
                    [entry for entry in batch.events if entry[0] < stop],
                    [rejected for rejected in batch.rejected if rejected.offset < stop],
                    min(batch.end, stop),
                )
            elif (at := cut.at) is not None:
                yield batch._replace(events=[entry for entry in batch.events if entry[1].at <= at])
            else:
                yield batch
