"""Following a table over server-sent events.

Nothing is queued for a reader. The table is read again when the log has moved, and compared with
digests of what the reader was last sent. So a slow reader gets fewer versions of a row, never a
gap, and holds no more memory than a quick one.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final

from aiohttp import web

from resledger.api.scatter_gather import ScatterGather
from resledger.projections.tables.catalog import COUNTS
from resledger.projections.tables.query import Key, Query
from resledger.schemas.errors import Unavailable
from resledger.schemas.position import Position
from resledger.schemas.rows import encode_json

MAX_FOLLOWERS: Final = 100
_NOTHING: Final = b":\n\n"
_PAGE: Final = 5000
_PAUSE_SECONDS: Final = 0.25
_REST: Final = 10  # Times the CPU time of the last reading, which leaves most to the fold.


def _message(kind: str, data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode_json(data))


class Followers:
    def __init__(self, gatherer: ScatterGather) -> None:
        self._gatherer = gatherer
        self._tasks: set[asyncio.Task[Any]] = set()

    def dismiss(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def serve(
        self, request: web.Request, query: Query[Any], at_least: Position
    ) -> web.StreamResponse:
        # First, while a refusal can still be an HTTP status.
        await self._gatherer.answer(COUNTS.query({}), at_least)
        task = asyncio.current_task()
        if task is None or len(self._tasks) >= MAX_FOLLOWERS:
            raise Unavailable(f"this worker already has {MAX_FOLLOWERS} followers")
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
        response = web.StreamResponse(headers=headers)
        self._tasks.add(task)
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                async for messages in self._changes(query, at_least):
                    await response.write(messages)  # Waits for the reader.
        finally:
            self._tasks.remove(task)
        return response

    async def _changes(self, query: Query[Any], position: Position) -> AsyncIterator[bytes]:
        view, synced = _View(self._gatherer, query), False
        while True:
            view.spent = 0
            try:
                _, reached = await self._gatherer.answer(COUNTS.query({}), position)
                if synced and reached == position:
                    yield _NOTHING  # Writing is how a reader that has gone is noticed.
                else:
                    async for messages in view.bring_to(position := reached):
                        yield messages
                    synced = True
            except Unavailable as error:
                synced = False
                yield _message("waiting", str(error))
            await asyncio.sleep(max(_PAUSE_SECONDS, _REST * view.spent))


class _View:
    """What one reader has been sent."""

    def __init__(self, gatherer: ScatterGather, query: Query[Any]) -> None:
        self.spent = 0.0
        self._gatherer = gatherer
        self._query = query
        self._digests: dict[Key, int] = {}

    async def bring_to(self, position: Position) -> AsyncIterator[bytes]:
        unseen, after, full = set(self._digests), None, True
        while full:
            began = time.process_time()
            rows, _ = await self._gatherer.answer(
                replace(self._query, after=after, limit=_PAGE), position
            )
            full, messages = len(rows) == _PAGE, []
            for row in rows:
                after, message = self._query.table.key_of(row), _message("row", row)
                unseen.discard(after)
                if self._digests.get(after) != hash(message):
                    self._digests[after] = hash(message)
                    messages.append(message)
            self.spent += time.process_time() - began
            yield b"".join(messages) or _NOTHING
        for key in unseen:
            del self._digests[key]
        deletions = (_message("deleted", key) for key in sorted(unseen))
        yield b"".join(deletions) + _message("position", str(position))
