"""What a stream worker answers by reading the log: a table at a moment, and a timeline."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

from resledger.projections.tables.query import Query, R
from resledger.schemas.errors import Unavailable, Unreachable
from resledger.schemas.position import Position
from resledger.streams.log.protocol import Storage
from resledger.streams.replay.answer import answer
from resledger.streams.replay.reader import LogSource
from resledger.streams.replay.replay import Moment
from resledger.streams.worker.owned_shards import OwnedShards

_MOST_WAITING: Final = 16


class Replays:
    """One at a time, since each may hold a copy of the whole ledger."""

    def __init__(self, owned: OwnedShards) -> None:
        self._storage = Storage(owned.log, owned.outputs)
        self._turn = asyncio.Lock()
        self._waiting = 0

    @asynccontextmanager
    async def source(self) -> AsyncIterator[LogSource]:
        if self._waiting >= _MOST_WAITING:
            raise Unavailable(f"this worker already has {_MOST_WAITING} replays to do")
        self._waiting += 1
        try:
            async with self._turn:
                yield LogSource(self._storage, await self._storage.log.ends())
        except Unreachable as error:
            raise Unavailable(str(error)) from None
        finally:
            self._waiting -= 1

    async def answer(self, query: Query[R], at: int) -> tuple[list[R], Position]:
        async with self.source() as source:
            rows, _ = await answer(source, query, Moment(at))
        return rows, source.ends
