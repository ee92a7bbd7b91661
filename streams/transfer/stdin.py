"""Publishing the lines of a pipe as they arrive."""

import asyncio
import logging
import threading
from typing import BinaryIO, Final

from resledger.schemas.errors import InvalidEvent
from resledger.schemas.rows import Rejected
from resledger.schemas.times import as_datetime, now
from resledger.streams.log import files
from resledger.streams.transfer.copy import Batcher, Published
from resledger.streams.transfer.sinks import Sink

logger = logging.getLogger(__name__)


async def follow(stream: BinaryIO, sink: Sink, stop: asyncio.Event) -> Published:
    """Publish lines as they arrive, until the stream ends or `stop` is set.

    A bad line is reported and set aside, because the program that wrote it cannot be asked again.
    """
    arrivals = _Arrivals(stream)
    stopping = asyncio.ensure_future(stop.wait())
    stopping.add_done_callback(lambda _: arrivals.end())
    batcher, left_out = Batcher(sink), 0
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
