"""Publishing events from Python."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any, Self

from resledger.schemas.errors import LedgerError
from resledger.schemas.events import Event, check_date
from resledger.schemas.json_form import as_event
from resledger.schemas.position import Position
from resledger.schemas.times import now
from resledger.streams.log.address import parse_log
from resledger.streams.log.open import open_log
from resledger.streams.log.protocol import Log, Message
from resledger.streams.log.routing import each_to_messages


def encode(events: Iterable[Event | Mapping[str, Any]], partitions: int) -> list[Message]:
    messages: list[Message] = []
    appended_at, typed = now(), list(map(as_event, events))
    for event, some in zip(typed, each_to_messages(typed, partitions)):
        messages += some
        check_date(event, appended_at)
    return messages


class Producer:
    """Appends to a log, which it creates if need be. Use it in `async with`."""

    def __init__(self, log: str | os.PathLike[str], *, partitions: int | None = None) -> None:
        self.position = Position()
        """Covers everything that this producer has published."""
        self._address = parse_log(log)
        self._partitions = partitions
        self._exits = AsyncExitStack()
        self._log: Log | None = None

    async def __aenter__(self) -> Self:
        opened = open_log(self._address, write=True, partitions=self._partitions)
        self._log = await self._exits.enter_async_context(opened)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._log = None
        await self._exits.aclose()

    async def publish(self, *events: Event | Mapping[str, Any]) -> Position:
        """Append typed events or JSON objects in order, and wait until they are durable.

        If any is invalid, this raises `InvalidEvent` and appends none. Pass the result as a
        query's `min_position` to see these events, and all that this producer sent before them.
        After any other failure on Kafka, publish the same events again: none is stored twice.
        """
        if self._log is None:
            raise LedgerError("the producer is not open: use `async with Producer(...)`")
        self.position.advance(await self._log.append(encode(events, self._log.partitions)))
        return Position(self.position)
