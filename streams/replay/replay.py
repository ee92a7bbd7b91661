"""The one loop that gives a source's events to a projection: all, or those up to some moment."""

from collections.abc import Callable, Collection, Mapping
from contextlib import aclosing, suppress
from typing import Final, NamedTuple, cast

from resledger.schemas.batch import EventBatch
from resledger.schemas.errors import BadInput
from resledger.schemas.events import MAX_LONG, Event, Round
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

    def trim(self, batch: EventBatch) -> EventBatch:
        if (stop := self.stops.get(batch.partition)) is not None:
            return EventBatch(
                batch.partition,
                [entry for entry in batch.events if entry[0] < stop],
                [rejected for rejected in batch.rejected if rejected.offset < stop],
                min(batch.end, stop),
            )
        if (at := self.at) is not None:
            return batch._replace(events=[entry for entry in batch.events if entry[1].at <= at])
        return batch


WHOLE_LOG: Final = ReplayBound()


async def find_bound(source: Source, moment: Moment) -> ReplayBound:
    if moment == Moment():
        return WHOLE_LOG
    known = await newest_manifests(source) if isinstance(source, LogSource) else {}
    if moment.at is not None:
        gaps = {p: one.time_index.dated_after(moment.at, one.offset) for p, one in known.items()}
        return ReplayBound(moment.at, {}, gaps)
    number = cast(int, moment.round)
    gaps = {p: one.time_index.without_round(number, one.offset) for p, one in known.items()}
    stops: dict[int, dict[int, int]] = {}

    def note(partition: int, offset: int, event: Event) -> None:
        if isinstance(event, Round) and event.round == number:
            stops.setdefault(event.at, {}).setdefault(partition, offset + 1)

    await replay(source, each_event(note), ReplayBound(gaps=gaps), workers=())
    whole = [at for at, found in stops.items() if len(found) == source.partitions]
    if not whole:
        raise BadInput(f"the log has no round {number}: `resledger rounds` lists the latest ones")
    ends = stops[max(whole)]
    return ReplayBound(max(whole), ends, {p: [range(end, MAX_LONG)] for p, end in ends.items()})


class StopReplay(Exception):
    """Raised by a projection that has seen enough."""


async def replay(
    source: Source,
    apply: Callable[[EventBatch], object],
    bound: ReplayBound = WHOLE_LOG,
    workers: Collection[str] | None = None,
) -> int:
    """Give a projection each batch within the bound. Returns how many records were rejected."""
    rejected = 0
    with suppress(StopReplay):
        async with aclosing(source.without(bound.gaps).read(workers)) as batches:
            async for batch in batches:
                apply(within := bound.trim(batch))
                rejected += len(within.rejected)
    return rejected


def each_event(apply: Callable[[int, int, Event], object]) -> Callable[[EventBatch], None]:
    """For a projection that takes a partition, an offset and an event."""

    def apply_batch(batch: EventBatch) -> None:
        for offset, event in batch.events:
            apply(batch.partition, offset, event)

    return apply_batch
