"""Following queries over server-sent events.

While anyone follows, one loop asks all the stream workers what has changed, four times a second.
That keeps each distinct query's feed current, and gives the heartbeat.
"""

import asyncio
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Final

from aiohttp import web
from msgspec.structs import replace

from resledger.api.feeds import Feed, Subscription, message
from resledger.api.freshness import Freshness
from resledger.api.models import Heartbeat
from resledger.api.scatter_gather import ScatterGather
from resledger.projections.tables.query import Query
from resledger.schemas.errors import LedgerError, Unavailable
from resledger.schemas.position import Position
from resledger.schemas.times import as_datetime, now
from resledger.streams.worker.pulse import Pulse

MAX_FOLLOWERS: Final = 500
_MOST_ROWS: Final = 2_000_000  # Of all feeds together, which then take about 1 GB.
_PULSE_SECONDS: Final = 0.25
_BEAT_SECONDS: Final = 1
_PATIENCE_SECONDS: Final = 2  # For a pulse. It is waited for longer, but followers are told.
_MESSAGES_AT_A_TIME: Final = 200
_NOTHING: Final = b":\n\n"  # Writing is how a reader that has gone is noticed.
_HEADERS: Final = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",  # Or nginx holds the events back.
}


class Followers:
    def __init__(self, gatherer: ScatterGather, freshness: Freshness) -> None:
        self._gatherer = gatherer
        self._freshness = freshness
        self._readers: dict[asyncio.Event, asyncio.Task[Any]] = {}
        self._feeds: dict[Hashable, tuple[Feed, asyncio.Task[None]]] = {}
        self._reading = asyncio.Lock()
        self._writing = asyncio.Lock()
        self._pulsing: asyncio.Task[None] | None = None
        self._pulse: Pulse | None = None
        self._heartbeat: Heartbeat | None = None

    def dismiss(self) -> None:
        for task in self._readers.values():
            task.cancel()

    async def serve_one(
        self, request: web.Request, query: Query[Any], at_least: Position
    ) -> web.StreamResponse:
        # First, while a refusal can still be an HTTP status.
        reached = Position((await self._freshness.pulse(at_least)).position)
        return await self._serve(request, {"": query}, reached, is_named=False)

    async def serve_several(
        self, request: web.Request, queries: Mapping[str, Query[Any]]
    ) -> web.StreamResponse:
        return await self._serve(request, queries, Position(), is_named=True)

    async def _serve(
        self,
        request: web.Request,
        queries: Mapping[str, Query[Any]],
        at_least: Position,
        is_named: bool,
    ) -> web.StreamResponse:
        response, wake, sent = web.StreamResponse(headers=_HEADERS), asyncio.Event(), None

        async def beat() -> None:
            nonlocal sent
            if self._heartbeat is not sent:
                sent = self._heartbeat
                await self._write(response, message("heartbeat", sent) if is_named else _NOTHING)

        with self._subscribed(queries, at_least, wake) as subscriptions, suppress(ConnectionError):
            await response.prepare(request)
            while await wake.wait():
                wake.clear()
                await beat()
                for name, subscription in subscriptions.items():
                    if self._heartbeat and (news := subscription.take()):
                        for chunk in _chunks(message("query", name) * is_named, *news):
                            await self._write(response, chunk)
                            await beat()
        return response

    async def _write(self, response: web.StreamResponse, chunk: bytes) -> None:
        """One write for each turn of the event loop, so that a lookup never waits for many."""
        async with self._writing:
            await asyncio.sleep(0)
        await response.write(chunk)  # Waits for the reader.

    @contextmanager
    def _subscribed(
        self, queries: Mapping[str, Query[Any]], at_least: Position, wake: asyncio.Event
    ) -> Iterator[dict[str, Subscription]]:
        task = asyncio.current_task()
        if task is None or len(self._readers) >= MAX_FOLLOWERS:
            raise Unavailable(f"this worker already has {MAX_FOLLOWERS} followers")
        self._readers[wake] = task
        self._pulsing = self._pulsing or asyncio.create_task(self._keep_pulsing())
        named = {
            name: Subscription(self._feed(one), at_least, wake) for name, one in queries.items()
        }
        for one in named.values():
            one.feed.subscriptions.add(one)
        wake.set()
        try:
            yield named
        finally:
            for one in named.values():
                one.feed.subscriptions.remove(one)
                if not one.feed.subscriptions:
                    self._feeds.pop(_identity(one.feed.query))[1].cancel()
            del self._readers[wake]
            if not self._readers and self._pulsing:
                self._pulsing.cancel()
                self._pulsing = self._pulse = self._heartbeat = None

    def _feed(self, query: Query[Any]) -> Feed:
        if (identity := _identity(query)) not in self._feeds:
            feed = Feed(query, self._gatherer, self._reading, self._check_room)
            self._feeds[identity] = feed, asyncio.create_task(feed.keep_current())
            if self._pulse:
                feed.note(self._pulse)
        return self._feeds[identity][0]

    def _check_room(self, growing: Feed) -> None:
        if growing.being_read:  # One query may have any number of rows.
            others = (feed for feed, _ in self._feeds.values() if feed is not growing)
            if sum(one.size + one.being_read for one in others) > _MOST_ROWS:
                raise Unavailable(f"other followers already hold over {_MOST_ROWS:,} rows")

    async def _keep_pulsing(self) -> None:
        beat_at = 0.0
        while True:
            is_beat = time.monotonic() >= beat_at
            beat_at = time.monotonic() + _BEAT_SECONDS if is_beat else beat_at
            try:
                pulse = self._pulse = await self._next_pulse(is_beat)
            except LedgerError as error:
                if is_beat:
                    self._hold_up(str(error))
            else:
                for feed, _ in self._feeds.values():
                    feed.note(pulse)
                if is_beat:
                    self._beat(self._freshness.heartbeat(pulse))
            await asyncio.sleep(_PULSE_SECONDS)

    async def _next_pulse(self, with_activity: bool) -> Pulse:
        since = Position(self._pulse.position) if self._pulse else None
        asking = asyncio.create_task(self._freshness.pulse(Position(), since, with_activity))
        try:
            while not (await asyncio.wait([asking], timeout=_PATIENCE_SECONDS))[0]:
                self._hold_up("another stream worker is slow to answer")
            return asking.result()
        finally:
            asking.cancel()

    def _hold_up(self, reason: str) -> None:
        present = as_datetime(now())
        last = self._heartbeat or Heartbeat(present, "unavailable", reason)
        self._beat(replace(last, now=present, state="unavailable", reason=reason))
        for feed, _ in self._feeds.values():
            feed.hold_up(reason)

    def _beat(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        for wake in self._readers:
            wake.set()


def _identity(query: Query[Any]) -> Hashable:
    filters = frozenset(query.where.items()), frozenset(query.among.items())
    return query.table.name, filters, query.containing


def _chunks(first: bytes, messages: list[bytes], last: bytes) -> Iterator[bytes]:
    for at in range(0, max(1, len(messages)), _MESSAGES_AT_A_TIME):
        end = at + _MESSAGES_AT_A_TIME
        yield b"".join([first * (not at), *messages[at:end], last * (end >= len(messages))])
