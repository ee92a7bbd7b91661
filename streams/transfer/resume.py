"""Leaving out the part of a publish that the log already holds.

A publish that is cut short leaves a first part of its records in each partition, in order, perhaps
with other producers' records between them. Run again, it looks for each of its records in turn,
after the one before. At the first that it does not find, it goes on by appending.

    the log has   x a b y c z
    to publish      a b   c   d e     so only d and e are appended

Nothing is remembered between runs, so this works from any machine, and for a file that has grown.
"""

import logging
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Final

from resledger.schemas import avro
from resledger.schemas.errors import InvalidEvent, Unavailable
from resledger.schemas.position import Position
from resledger.schemas.times import HOUR, SECOND, now
from resledger.streams.log.archive.places import ArchiveError
from resledger.streams.log.kafka.errors import Denied
from resledger.streams.log.protocol import Log, Message, Record, RecordBatch

logger = logging.getLogger(__name__)

# An event is appended after it happens, so the search can begin at its date, less any skew.
_SKEW: Final = 60 * SECOND


class _Search:
    def __init__(self, batches: AsyncGenerator[RecordBatch, None]) -> None:
        self._batches = batches
        self._records: Iterator[Record] = iter(())

    async def find(self, key: bytes | None, value: bytes | None) -> int | None:
        while True:
            for record in self._records:
                if record.value == value and record.key == key:
                    return record.offset
            if (batch := await anext(self._batches, None)) is None:
                return None
            self._records = iter(batch.records)


class Resumption:
    def __init__(self, log: Log, exits: AsyncExitStack, live: bool) -> None:
        """`live` events come from a program that cannot be asked for them again."""
        self._log, self._exits, self._live = log, exits, live
        self._ends: Position | None = None
        self._searches: dict[int, _Search] = {}
        self._begun: set[int] = set()
        self._gave_up = False

    async def new(self, messages: Sequence[Message], position: Position) -> Sequence[Message]:
        """Of a publish's next messages, those to append. `position` moves past the others."""
        if self._gave_up:
            return messages
        try:
            is_first = not self._begun
            await self._begin(messages)
            if self._searches:
                new = [one for one in messages if not await self._holds(one, position)]
                if is_first and await self._were_undone(messages, position):
                    return messages
                return new
        except (Denied, Unavailable, ArchiveError) as error:
            if isinstance(error, ArchiveError) and not self._live:
                raise
            # Repeats do less harm than events not written.
            logger.warning("Events that the log already holds will be repeated: %s", error)
            self._gave_up = True
        return messages

    async def _begin(self, messages: Sequence[Message]) -> None:
        firsts = {p: value for p, _, value in reversed(messages) if p not in self._begun}
        self._begun.update(firsts)
        if firsts and self._ends is None:
            self._ends = await self._log.ends()
        ends = self._ends or Position()
        firsts = {partition: value for partition, value in firsts.items() if ends[partition]}
        if not firsts:
            return
        first = min(map(_date, firsts.values()))
        since_ms = max(0, first - (HOUR if first > now() else _SKEW)) // 1000
        for partition, start in (await self._log.appended_since(firsts, since_ms)).items():
            batches = aclosing(self._log.read({partition: start}, ends))
            self._searches[partition] = _Search(await self._exits.enter_async_context(batches))

    async def _holds(self, message: Message, position: Position) -> bool:
        partition, key, value = message
        if (search := self._searches.get(partition)) is None:
            return False
        if (offset := await search.find(key, value)) is None:
            del self._searches[partition]
            return False
        position.advance({partition: offset + 1})
        return True

    async def _were_undone(self, messages: Sequence[Message], position: Position) -> bool:
        """A hook may resize a job to 8, 2 and 8 CPUs in one second. The last is then no repeat."""
        at, keys = _date(messages[0][2]), {key for _, key, _ in messages}
        if not position or at % SECOND or any(_date(value) != at for *_, value in messages):
            return False
        async with aclosing(self._log.read(dict(position), self._ends)) as batches:
            async for batch in batches:
                for record in batch.records:
                    if record.key in keys:
                        with suppress(InvalidEvent):
                            if _date(record.value) == at:
                                return True
                        keys.remove(record.key)
                if not keys:
                    break
        return False


def _date(value: bytes | None) -> int:
    return avro.decode(value).at
