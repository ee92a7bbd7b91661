"""Publishing from a scheduler's own threads, which must never wait for a disk or a broker."""

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Final, Self

from resledger.schemas.errors import BufferFull, LedgerError, Unreachable
from resledger.schemas.events import Event
from resledger.schemas.position import Position
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.errors import Refused
from resledger.streams.log.open import open_log
from resledger.streams.log.protocol import Log, Message
from resledger.streams.producer import encode

logger = logging.getLogger(__name__)

_BUFFER_BYTES: Final = 64 << 20
_BYTES_PER_MESSAGE: Final = 160  # What Python spends on one, besides its value.
_MESSAGES_PER_WRITE: Final = 10_000
_RETRY_SECONDS: Final = 1
_FLUSH_SECONDS: Final = 60


class BlockingProducer:
    """A producer for code without asyncio, safe to share among threads. Use it in `with`.

    `publish` only fills a buffer. A thread of its own appends that to the log, in order, and
    tries again for as long as that fails.
    """

    def __init__(
        self,
        log: str | os.PathLike[str],
        *,
        partitions: int | None = None,
        buffer_bytes: int = _BUFFER_BYTES,
    ) -> None:
        self.refused = 0
        """How many events found the buffer full."""
        self._address, self._capacity, self._pid = parse_log(log), buffer_bytes, os.getpid()
        self._changed = threading.Condition()  # It guards the next five.
        self._buffer: list[Message] = []  # A message stays until it is durable.
        self._bytes = self._stored = 0
        self._position = Position()
        self._closed = self._overflowing = False
        self._failure: BaseException | None = None
        opened: Future[int] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run(partitions, opened)), name="resledger", daemon=True
        )
        self._thread.start()
        self._partitions = opened.result()
        atexit.register(self._warn_of_unsent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def publish(self, *events: Event | Mapping[str, Any]) -> None:
        """Take all of the events or none. Raises `InvalidEvent`, or `BufferFull`."""
        if os.getpid() != self._pid:  # A fork copies the buffer, and not the thread that sends it.
            raise LedgerError("the producer was made in another process: make one after the fork")
        messages = encode(events, self._partitions)
        size = _size(messages)
        with self._changed:
            if self._closed:
                raise LedgerError("the producer is closed")
            if self._bytes + size <= self._capacity:
                if not self._buffer:
                    self._loop.call_soon_threadsafe(self._filled.set)
                self._buffer += messages
                self._bytes, self._overflowing = self._bytes + size, False
                return
            self.refused += len(events)
            is_first, self._overflowing = not self._overflowing, True
            error = BufferFull(
                f"the buffer of {self._capacity:,} bytes has no room, so the events were not "
                f"published ({self.refused:,} so far): {self._backlog()}"
            )
        if is_first:  # A scheduler may well swallow the errors of its instrumentation.
            logger.error("%s", error)
        raise error

    def flush(self, timeout: float | None = _FLUSH_SECONDS) -> Position:
        """Wait until all that was published before this call is durable."""
        with self._changed:
            goal = self._stored + len(self._buffer)
            if not self._changed.wait_for(lambda: self._stored >= goal, timeout):
                raise LedgerError(f"after {timeout} s, {self._backlog()}")
            return Position(self._position)

    def close(self, timeout: float | None = _FLUSH_SECONDS) -> None:
        """Flush and stop. If the flush fails, the producer keeps trying: close it again."""
        with self._changed:
            self._closed = True
        self.flush(timeout)
        atexit.unregister(self._warn_of_unsent)
        with suppress(RuntimeError):  # It has stopped already.
            self._loop.call_soon_threadsafe(self._filled.set)
        self._thread.join(timeout)

    def _backlog(self) -> str:
        why = f" ({self._failure})" if self._failure else ""
        return f"{len(self._buffer):,} records have yet to reach {self._address}{why}"

    def _warn_of_unsent(self) -> None:
        if self._buffer and os.getpid() == self._pid:
            logger.error("The program ended without closing its producer: %s", self._backlog())

    async def _run(self, partitions: int | None, opened: Future[int]) -> None:
        self._loop, self._filled = asyncio.get_running_loop(), asyncio.Event()
        while not self._closed or self._buffer:
            try:
                async with open_log(self._address, write=True, partitions=partitions) as log:
                    if not opened.done():
                        opened.set_result(partitions := log.partitions)
                    await self._send(log)
            except Exception as error:
                if not opened.done():
                    opened.set_exception(error)
                    return
                await self._rest_after(error)

    async def _rest_after(self, error: Exception) -> None:
        if self._failure is None:
            logger.warning("Cannot write to %s, and will retry: %s", self._address, error)
        self._failure = error
        await asyncio.sleep(_RETRY_SECONDS)

    async def _append(self, log: Log, messages: list[Message]) -> Position:
        while True:
            try:
                return await log.append(messages)
            except (Unreachable, Refused) as error:  # Opened again, it would repeat what is stored.
                await self._rest_after(error)

    async def _send(self, log: Log) -> None:
        while not self._closed or self._buffer:
            self._filled.clear()
            with self._changed:
                messages = self._buffer[:_MESSAGES_PER_WRITE]
            if not messages:
                if not self._closed:
                    await self._filled.wait()
                continue
            position, size = await self._append(log, messages), _size(messages)
            with self._changed:
                del self._buffer[: len(messages)]
                self._bytes, self._stored = self._bytes - size, self._stored + len(messages)
                self._position.advance(position)
                self._failure = None
                self._changed.notify_all()


def _size(messages: list[Message]) -> int:
    return sum(len(value or b"") + _BYTES_PER_MESSAGE for _, _, value in messages)
