"""Moving events from any source to any sink: publishing, export and import."""

import asyncio
import marshal
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from itertools import islice
from tempfile import TemporaryFile
from typing import Any, Final, NamedTuple, TypeVar

from resledger.schemas.errors import BadInput, InvalidEvent
from resledger.schemas.events import Event, check_date
from resledger.schemas.times import now
from resledger.streams.log.routing import EVENTS_AT_A_TIME
from resledger.streams.replay.reader import FileSource, LogSource
from resledger.streams.transfer.merge import Export
from resledger.streams.transfer.sinks import Sink

T = TypeVar("T")

_BATCH: Final = 10_000


class Published(NamedTuple):
    events: int
    left_out: int = 0
    partial_rounds: int = 0


async def publish_file(source: FileSource, sink: Sink) -> Published:
    """A bad line appends nothing: events wait in a temporary file until all are checked."""
    count = batches = 0
    with TemporaryFile() as spool:
        prepared: list[Any] = []
        for some in _in_pieces(source.numbered()):
            each = sink.prepare([event for _, event in some])
            for number, _ in some:
                try:
                    prepared += next(each)
                except InvalidEvent as error:
                    raise BadInput(f"{source.place(number)}: {error}") from None
            count += len(some)
            if len(prepared) >= _BATCH:
                marshal.dump(marshal.dumps(prepared), spool)
                prepared = []
                batches += 1
                await asyncio.sleep(0)  # Ctrl-C is a cancellation, which needs an await to land.
        spool.seek(0)
        for _ in range(batches):
            await sink.append(marshal.loads(marshal.load(spool)))
        await sink.append(prepared)
    return Published(count)


class Batcher:
    def __init__(self, sink: Sink) -> None:
        self.count = 0
        self._sink = sink
        self._prepared: list[Any] = []

    async def add(self, *events: Event) -> None:
        for prepared in self._sink.prepare(events):
            self._prepared += prepared
            self.count += 1
        if len(self._prepared) >= _BATCH:
            await self.flush()

    async def flush(self) -> None:
        prepared, self._prepared = self._prepared, []
        await self._sink.append(prepared)
        await asyncio.sleep(0)


async def publish_events(events: Iterable[Event], sink: Sink) -> Published:
    batcher = Batcher(sink)
    for some in _in_pieces(events):
        for event in some:
            check_date(event, now())
        await batcher.add(*some)
    await batcher.flush()
    return Published(batcher.count)


async def publish_log(source: LogSource, sink: Sink) -> Published:
    export, batcher = Export(source), Batcher(sink)
    some: list[Event] = []
    async with aclosing(export.events()) as events:
        async for event in events:
            some.append(event)
            if len(some) == EVENTS_AT_A_TIME:
                await batcher.add(*some)
                some = []
    await batcher.add(*some)
    await batcher.flush()
    return Published(batcher.count, export.rejected, len(export.partial_rounds))


def _in_pieces(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while some := list(islice(rest, EVENTS_AT_A_TIME)):
        yield some
