"""Keeping a query's answer current, once for all who follow it.

A feed holds its rows as the messages that were made of them, by worker. When the fold names the
workers that have changed, it reads only theirs again, and what differs is a delta. If a tick
changes one of n1's ten jobs, ten rows are read and the delta has one, however large the
table and however many its followers. A table that is summed over workers is read again whole.

A follower is handed each delta by reference. One that falls behind has them merged, so it gets
fewer versions of a row, never a gap, and holds about as much as the table at most.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Final, NamedTuple

from resledger.api.scatter_gather import ScatterGather
from resledger.projections.tables.findings import RESOLVED_FINDINGS
from resledger.projections.tables.query import Key, Query
from resledger.schemas.errors import LedgerError
from resledger.schemas.position import Position
from resledger.schemas.rows import encode_json
from resledger.streams.worker.pulse import Pulse, either

logger = logging.getLogger(__name__)

_ROWS_AT_A_TIME: Final = 250
_WORKERS_AT_A_TIME: Final = 100
# Feeds read by turns, and after each rest this many times as long, for the fold and for lookups.
_REST: Final = 3
_REST_IF_WHOLE: Final = 10
_LONGEST_REST: Final = 10  # Seconds. A reading that waited for a peer did not work meanwhile.

Groups = dict[str, dict[Key, bytes]]  # By worker, or all under "".


def message(kind: str, data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode_json(data))


class Change(NamedTuple):
    was_there: bool
    row: bytes | None  # None if it is gone.


@dataclass
class Delta:
    changes: dict[Key, Change]

    @cached_property
    def messages(self) -> list[bytes]:
        return [row or message("deleted", key) for key, (_, row) in self.changes.items()]


def merged(deltas: list[Delta]) -> Delta:
    """A row that came and went leaves no trace."""
    if len(deltas) == 1:
        return deltas[0]
    changes = deltas[0].changes.copy()
    for key, change in chain.from_iterable(one.changes.items() for one in deltas[1:]):
        was_there = changes.pop(key, change).was_there
        if was_there or change.row:
            changes[key] = Change(was_there, change.row)
    return Delta(changes)


@dataclass(eq=False)
class Subscription:
    """What one follower has yet to be sent of one feed."""

    feed: "Feed"
    at_least: Position
    wake: asyncio.Event
    _deltas: list[Delta] | None = None  # None until it has had the whole table.
    _size: int = 0
    _told: Position | str | None = None  # The last position, or the last reason for waiting.

    def add(self, delta: Delta) -> None:
        if self._deltas is not None:
            self._deltas.append(delta)
            self._size += len(delta.changes)
            if self._size > 2 * max(self.feed.size, len(self._deltas[0].changes)):
                self._deltas = [merged(self._deltas)]
                self._size = len(self._deltas[0].changes)

    def take(self) -> tuple[list[bytes], bytes] | None:
        """Messages that others may share, and the one that ends them."""
        feed, position = self.feed, self.feed.position
        if feed.obstacle:
            told, self._told = self._told, feed.obstacle
            return None if told == feed.obstacle else ([], message("waiting", feed.obstacle))
        if position is None or any(position[p] < offset for p, offset in self.at_least.items()):
            return None
        if self._deltas is None:
            messages = feed.whole()
        elif self._deltas:
            messages = merged(self._deltas).messages
        elif self._told == position:
            return None
        else:
            messages = []
        self._deltas, self._size, self._told = [], 0, position
        return messages, message("position", str(position))


@dataclass(eq=False)
class Feed:
    query: Query[Any]
    gatherer: ScatterGather
    turn: asyncio.Lock  # Shared by all feeds.
    check_room: Callable[["Feed"], None]
    subscriptions: set[Subscription] = field(default_factory=set)
    position: Position | None = None  # Which all its rows have reached.
    obstacle: str | None = None  # Why they are stale, if they are.
    size: int = 0
    being_read: int = 0  # Rows that it holds besides, until a reading ends.
    _groups: Groups = field(default_factory=dict)
    _whole: list[bytes] | None = None
    _stale: set[str] | None = None  # Workers, or None for everything.
    _pulse: Pulse | None = None
    _due: asyncio.Event = field(default_factory=asyncio.Event)

    def whole(self) -> list[bytes]:
        if self._whole is None:
            groups = (self._groups[name].values() for name in sorted(self._groups))
            self._whole = list(chain.from_iterable(groups))
        return self._whole

    def note(self, pulse: Pulse) -> None:
        last, self._pulse, table = self._pulse, pulse, self.query.table
        has_moved = last is None or last.position != pulse.position
        if table is RESOLVED_FINDINGS:
            is_same = last and last.resolved == pulse.resolved and pulse.changed is not None
            changed = set[str]() if is_same else None
        elif not table.is_by_worker:
            changed = None if has_moved else set()
        elif (workers := self.query.allowed("worker")) and pulse.changed:
            changed = pulse.changed & workers
        else:
            changed = pulse.changed
        self._stale = either(self._stale, changed)
        if has_moved or self.obstacle or changed is None:
            self._due.set()

    def hold_up(self, obstacle: str | None) -> None:
        self.obstacle = obstacle
        for one in self.subscriptions:
            one.wake.set()

    async def keep_current(self) -> None:
        while await self._due.wait() and self._pulse:
            self._due.clear()
            stale, self._stale, position = self._stale, set(), Position(self._pulse.position)
            try:
                rest = await self._read(stale, position)
            except Exception as error:
                if not isinstance(error, LedgerError):
                    logger.exception("Failed to follow %s.", self.query.table.name)
                self._stale, rest = either(self._stale, stale), 1
                self.hold_up(str(error) if isinstance(error, LedgerError) else "the server failed")
            self.being_read = 0
            await asyncio.sleep(rest)

    async def _read(self, stale: set[str] | None, position: Position) -> float:
        """Returns how long to rest. Followers see nothing of a reading until all of it is done."""
        table = self.query.table
        groups: Groups = defaultdict(dict)
        changes: dict[Key, Change] = {}
        spent = 0.0
        for query in self._parts(stale):
            while True:
                async with self.turn:
                    began = time.monotonic()
                    rows, _ = await self.gatherer.answer(query, position)
                    self._compare(rows, groups, changes)
                    self.check_room(self)
                    spent += (took := time.monotonic() - began)
                    await asyncio.sleep(min(1, _REST * took))
                if len(rows) != query.limit:
                    break
                query = replace(query, after=table.key_of(rows[-1]))
        for name in self._groups.keys() | groups.keys() if stale is None else stale:
            old, new = self._groups.pop(name, {}), groups.get(name, {})
            changes.update(dict.fromkeys(sorted(old.keys() - new.keys()), Change(True, None)))
            self.size += len(new) - len(old)
            if new:
                self._groups[name] = new
        if changes:
            self._whole, delta = None, Delta(changes)
            for one in self.subscriptions:
                one.add(delta)
        self.position = position
        self.hold_up(None)
        return 0 if table.is_by_worker else min(_LONGEST_REST, _REST_IF_WHOLE * spent)

    def _parts(self, stale: set[str] | None) -> Iterable[Query[Any]]:
        query = self.query
        if query.table.merge is None:  # Each page of any other would cost as much as the whole.
            query = replace(query, limit=_ROWS_AT_A_TIME)
        if stale is None:
            return [query]
        names, step = sorted(stale), _WORKERS_AT_A_TIME
        if "worker" in query.where:
            return [query] * bool(names)
        return (
            replace(query, among={**query.among, "worker": frozenset(names[at : at + step])})
            for at in range(0, len(names), step)
        )

    def _compare(self, rows: list[Any], groups: Groups, changes: dict[Key, Change]) -> None:
        table, is_by_worker = self.query.table, self.query.table.is_by_worker
        for row in rows:
            key, new = table.key_of(row), message("row", row)
            name = key[0] if is_by_worker else ""
            old = self._groups.get(name, {}).get(key)
            groups[name][key] = old if old == new else new
            self.being_read += old is None
            if old != new and self.position is not None:
                changes[key] = Change(old is not None, new)
