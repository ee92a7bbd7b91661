"""Moving events from any source to any sink: publishing, export and import."""

import asyncio
import logging
import marshal
import threading
from collections.abc import Iterable
from contextlib import aclosing
from tempfile import TemporaryFile
from typing import Any, BinaryIO, Final, NamedTuple

from resledger.schemas.errors import BadInput, InvalidEvent
from resledger.schemas.events import Event, check_date
from resledger.schemas.rows import Rejected
from resledger.schemas.times import as_datetime, now
from resledger.streams.log import files
from resledger.streams.replay.reader import FileSource, LogSource
from resledger.streams.transfer.merge import Export
from resledger.streams.transfer.sinks import Sink

logger = logging.getLogger(__name__)

_BATCH: Final = 10_000


class Published(NamedTuple):
    events: int
    left_out: int = 0


async def publish_file(source: FileSource, sink: Sink) -> Published:
    """A bad line appends nothing: events wait in a temporary file until all are checked."""
    count, batches = 0, []
    with TemporaryFile() as spool:
        prepared: list[Any] = []
        for number, event in source.numbered():
            try:
                prepared += sink.prepare(event)
            except InvalidEvent as error:
                raise BadInput(f"{source.place(number)}: {error}") from None
            count += 1
            if len(prepared) >= _BATCH:
                marshal.dump(marshal.dumps(prepared), spool)
                prepared = []
                batches.append(number)
                await asyncio.sleep(0)  # Ctrl-C is a cancellation, which needs an await to land.
        spool.seek(0)
        done = 0
        try:
            for last in batches:
                await sink.append(marshal.loads(marshal.load(spool)))
                done = last
            await sink.append(prepared)
        except BaseException:
            if batches:
                place = source.place(done)
                logger.warning("Cut short. Appended up to %s, and perhaps one batch more.", place)
            raise
    return Published(count)


class _Batcher:
    def __init__(self, sink: Sink) -> None:
        self.count = 0
        self._sink = sink
        self._prepared: list[Any] = []

    async def add(self, event: Event) -> None:
        self._prepared += self._sink.prepare(event)
        self.count += 1
        if len(self._prepared) >= _BATCH:
            await self.flush()

    async def flush(self) -> None:
        prepared, self._prepared = self._prepared, []
        await self._sink.append(prepared)
        await asyncio.sleep(0)


async def publish_events(events: Iterable[Event], sink: Sink) -> Published:
    batcher = _Batcher(sink)
    for event in events:
        check_date(event, now())
        await batcher.add(event)
    await batcher.flush()
    return Published(batcher.count)


async def publish_log(source: LogSource, sink: Sink) -> Published:
    export, batcher = Export(source), _Batcher(sink)
    async with aclosing(export.events()) as events:
        async for event in events:
            await batcher.add(event)
    await batcher.flush()
    return Published(batcher.count, export.rejected)


async def follow(stream: BinaryIO, sink: Sink, stop: asyncio.Event) -> Published:
    """Publish lines as they arrive, until the stream ends or `stop` is set.

    A bad line is reported and set aside, because the program that wrote it cannot be asked again.
    """
    arrivals = _Arrivals(stream)
    stopping = asyncio.ensure_future(stop.wait())
    stopping.add_done_callback(lambda _: arrivals.end())
    batcher, left_out = _Batcher(sink), 0
    try:
        while lines := await arrivals.take():
            for number, line in lines:
                try:
                    await batcher.add(files.event_of_line(line))
                except InvalidEvent as error:
                    left_out += 1
                    place = await sink.set_aside(_rejection(number, line, error))
                    logger.warning("Line %d: %s. It is set aside %s.", number, error, place)
            await batcher.flush()
    finally:
        stopping.cancel()
    return Published(batcher.count, left_out)


def _rejection(number: int, line: bytes, error: InvalidEvent) -> Rejected:
    return Rejected("stdin", None, number, error.reason, str(error), as_datetime(now()), None, line)


class _Arrivals:
    """Lines read by a thread, so that one is published at once and a flood goes in batches."""

    _MAX_WAITING_BYTES: Final = 4 << 20

    def __init__(self, stream: BinaryIO) -> None:
        self._lines: list[tuple[int, bytes]] = []
        self._size = 0
        self._ended = False
        self._failure: OSError | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._read, args=[stream], daemon=True).start()

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    async def take(self) -> list[tuple[int, bytes]]:
        """The lines that have arrived, once there are any. None means the end."""
        return await asyncio.to_thread(self._take)

    def _take(self) -> list[tuple[int, bytes]]:
        with self._changed:
            self._changed.wait_for(lambda: self._lines or self._ended)
            lines, self._lines, self._size = self._lines, [], 0
            self._changed.notify_all()
        if self._failure and not lines:
            raise self._failure
        return lines

    def _read(self, stream: BinaryIO) -> None:
        try:
            for numbered in files.lines(stream):
                with self._changed:
                    if self._ended:
                        return
                    self._lines.append(numbered)
                    self._size += len(numbered[1])
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._size < self._MAX_WAITING_BYTES)
        except OSError as error:
            self._failure = error
        finally:
            self.end()
