"""The embedded log: the records that Kafka would hold, in one SQLite file with one partition."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import (
    AsyncGenerator,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import closing
from itertools import starmap
from sqlite3 import Connection
from typing import Final

from msgspec import Struct

from resledger.schemas.position import TOPOLOGY, Position
from resledger.streams.log.address import Embedded, LogAddress
from resledger.streams.log.protocol import Message, RecordBatch, RecordsGone
from resledger.streams.log.sqlite.database import FORMAT, Database

_BATCH_RECORDS: Final = 2000
_BATCH_BYTES: Final = 8 << 20
_POLL_SECONDS: Final = 0.02

_TABLES: Final = {0: "events", TOPOLOGY: "topology"}


class _Record(Struct, frozen=True, gc=False):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None


class EmbeddedLog:
    partitions = 1

    def __init__(self, database: Database) -> None:
        self.address: LogAddress = Embedded(database.path)
        self._database = database

    async def ends(self) -> Position:
        return await self._database.read(
            lambda db: Position({part: _end(db, part) for part in _TABLES})
        )

    async def extent(self) -> tuple[Position, Position]:
        ends = await self.ends()
        return ends, ends

    async def starts(self) -> Position:
        return await self._database.read(
            lambda db: Position({part: _start(db, part) for part in _TABLES})
        )

    async def trim(self, partition: int, offset: int) -> None:
        def delete(db: Connection) -> None:
            db.execute(f"PRAGMA user_version = {FORMAT}")
            db.execute(f"DELETE FROM {_TABLES[partition]} WHERE offset < ?", [offset])

        await self._database.write(delete)

    async def shrink(self) -> None:
        await self._database.shrink()

    async def appended_since(self, partitions: Iterable[int], ms: int) -> Position:
        def find(db: Connection) -> Position:
            firsts = {partition: _first_since(db, partition, ms) for partition in partitions}
            return Position({p: first for p, first in firsts.items() if first < _end(db, p)})

        return await self._database.read(find)

    async def read(
        self, start: Mapping[int, int], end: Mapping[int, int] | None = None
    ) -> AsyncGenerator[RecordBatch, None]:
        reached = dict(start)
        while batches := await self._next_batches(reached, end):
            for batch in batches:
                reached[batch.partition] = batch.end
                yield batch

    async def append(self, messages: Sequence[Message]) -> Position:
        return await self._database.write(lambda db: _append(db, messages))

    async def _next_batches(
        self, start: Mapping[int, int], end: Mapping[int, int] | None
    ) -> list[RecordBatch]:
        def fetch(db: Connection) -> list[RecordBatch]:
            stops = end or {partition: _end(db, partition) for partition in start}
            return [self._fetch(db, p, start[p], stops[p]) for p in start if start[p] < stops[p]]

        while not (batches := await self._database.read(fetch)) and end is None:
            await asyncio.sleep(_POLL_SECONDS)
        return batches

    def _fetch(self, db: Connection, partition: int, start: int, end: int) -> RecordBatch:
        query = f"SELECT * FROM {_TABLES[partition]} WHERE offset >= ? AND offset < ? ORDER BY 1"
        records: list[_Record] = []
        size = 0
        with closing(db.execute(query, [start, min(end, start + _BATCH_RECORDS)])) as rows:
            for record in starmap(_Record, rows):
                records.append(record)
                size += len(record.value or b"")
                if size > _BATCH_BYTES:
                    break
        if not records or records[-1].offset != start + len(records) - 1:
            raise RecordsGone(
                f"{self.address} has lost records from offset {start} on: restore it from a backup"
            )
        return RecordBatch(partition, records, start + len(records))


def _start(db: Connection, partition: int) -> int:
    query = f"SELECT coalesce(min(offset), 0) FROM {_TABLES[partition]}"
    return int(db.execute(query).fetchone()[0])


def _end(db: Connection, partition: int) -> int:
    query = f"SELECT coalesce(max(offset) + 1, 0) FROM {_TABLES[partition]}"
    return int(db.execute(query).fetchone()[0])


def _first_since(db: Connection, partition: int, ms: int) -> int:
    query = f"SELECT appended_ms FROM {_TABLES[partition]} WHERE offset >= ? LIMIT 1"
    offsets = range(_end(db, partition))
    return bisect_left(
        offsets, ms, _start(db, partition), key=lambda at: db.execute(query, [at]).fetchone()[0]
    )


def _append(db: Connection, messages: Sequence[Message]) -> Position:
    position, now_ms = Position(), time.time_ns() // 1_000_000
    for partition, table in _TABLES.items():
        if mine := [message for message in messages if message[0] == partition]:
            first = _end(db, partition)
            rows = ((n, now_ms, key, value) for n, (_, key, value) in enumerate(mine, first))
            db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?)", rows)
            position[partition] = first + len(mine)
    return position
