"""The embedded log: the records that Kafka would hold, in one SQLite file with one partition."""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final, NamedTuple, TypeVar

from resledger.projections.ledger import TOPOLOGY
from resledger.schemas.errors import BadInput, LedgerError
from resledger.schemas.position import Position
from resledger.streams.log.address import Embedded, LogAddress
from resledger.streams.log.protocol import Message, Output, RecordBatch

T = TypeVar("T")

FORMAT: Final = 1
_APPLICATION_ID: Final = int.from_bytes(b"rLdg")
_BATCH_RECORDS: Final = 2000
_BATCH_BYTES: Final = 8 << 20
_POLL_SECONDS: Final = 0.02
_LOCK_SECONDS: Final = 60

_LAYOUT: Final = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE events (offset INTEGER PRIMARY KEY, appended_ms INTEGER NOT NULL, key BLOB, value BLOB);
CREATE TABLE topology (offset INTEGER PRIMARY KEY, appended_ms INTEGER NOT NULL, key BLOB, value BLOB);
CREATE TABLE outputs (output TEXT, key BLOB, value BLOB NOT NULL, PRIMARY KEY (output, key));
PRAGMA journal_mode = WAL;
"""  # noqa: E501
_TABLES: Final = {0: "events", TOPOLOGY: "topology"}


class _Record(NamedTuple):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None


class EmbeddedLog:
    partitions = 1

    def __init__(self, address: Embedded) -> None:
        self.address: LogAddress = address
        self._path = address.path
        self._db: sqlite3.Connection
        self._opened: os.stat_result
        # One thread owns the connection: waiting for the disk must not stall the event loop.
        self._thread = ThreadPoolExecutor(1)

    async def open(self, write: bool) -> None:
        await self._call(lambda: self._open(write))

    def close(self) -> None:
        if hasattr(self, "_db"):
            self._thread.submit(self._db.close)
        self._thread.shutdown()

    async def ends(self) -> Position:
        return await self._call(lambda: Position({part: self._end(part) for part in _TABLES}))

    async def read(
        self, start: Mapping[int, int], end: Mapping[int, int] | None = None
    ) -> AsyncGenerator[RecordBatch, None]:
        reached = dict(start)
        while batches := await self._next_batches(reached, end):
            for batch in batches:
                reached[batch.partition] = batch.end
                yield batch

    async def append(self, messages: Sequence[Message]) -> Position:
        return await self._call(lambda: self._append(messages))

    async def emit(self, output: Output, messages: Sequence[Message]) -> Position:
        await self._call(lambda: self._emit(output, messages))
        return Position()  # Here an output's records are found by key alone.

    async def claim(self, partition: int) -> None:
        """There is one partition, and it never changes hands."""

    async def emit_claimed(
        self, partition: int, outputs: Mapping[Output, Sequence[Message]]
    ) -> bool:
        for output, messages in outputs.items():
            if messages:
                await self.emit(output, messages)
        return True

    async def read_output(
        self, output: Output, partitions: Iterable[int] | None = None
    ) -> dict[bytes, bytes]:
        query = "SELECT key, value FROM outputs WHERE output = ?"
        return await self._call(lambda: dict(self._db.execute(query, [output])))

    async def look_up(
        self, output: Output, wanted: Mapping[int, tuple[Sequence[bytes], int]]
    ) -> dict[bytes, bytes]:
        query = "SELECT key, value FROM outputs WHERE (output, key) = (?, ?)"
        rows = (row for key in wanted[0][0] for row in self._db.execute(query, [output, key]))
        return await self._call(lambda: dict(rows))

    async def discard(self, outputs: Sequence[Output]) -> None:
        with worker_lock(self._path, fcntl.LOCK_EX):
            query, rows = "DELETE FROM outputs WHERE output = ?", [[output] for output in outputs]
            await self._call(lambda: self._db.executemany(query, rows))

    async def _call(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise BadInput(f"{self._path} is not a resledger log") from None
            raise LedgerError(f"{self._path}: {error}") from None

    def _open(self, write: bool) -> None:
        if not self._path.parent.is_dir() or not (write or self._path.exists()):
            missing = self._path.parent if write else self._path
            raise BadInput(f"{missing} does not exist")
        # In this order, because a racing creator makes the database first.
        if Path(f"{self._path}-wal").exists() and not self._path.exists():
            raise BadInput(
                f"{self._path}-wal is left from an earlier log and would corrupt a new one: "
                "put it back beside that log, or delete it and the -shm file"
            )
        if not self._path.exists():
            _create(self._path)
        uri = f"{self._path.absolute().as_uri()}?mode=rw"
        self._db = sqlite3.connect(uri, _LOCK_SECONDS, uri=True, isolation_level=None)
        self._opened = self._path.stat()
        if write and not self._path.stat().st_size:  # As left by mktemp or touch.
            self._db.executescript(_LAYOUT)
        self._db.execute("PRAGMA synchronous = FULL" if write else "PRAGMA query_only = ON")
        if self._db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise BadInput(f"{self._path} is not a resledger log")
        if (found := self._db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise BadInput(f"{self._path} has format {found}: upgrade resledger to read it")

    def _end(self, partition: int) -> int:
        # SQLite would go on reading and writing a file that has no name any more.
        if not (self._path.exists() and os.path.samestat(self._opened, self._path.stat())):
            raise LedgerError(f"{self._path} was deleted or replaced while it was open")
        query = f"SELECT coalesce(max(offset) + 1, 0) FROM {_TABLES[partition]}"
        return int(self._db.execute(query).fetchone()[0])

    async def _next_batches(
        self, start: Mapping[int, int], end: Mapping[int, int] | None
    ) -> list[RecordBatch]:
        def fetch() -> list[RecordBatch]:
            stops = end or {partition: self._end(partition) for partition in start}
            return [self._fetch(p, start[p], stops[p]) for p in start if start[p] < stops[p]]

        while not (batches := await self._call(fetch)) and end is None:
            await asyncio.sleep(_POLL_SECONDS)
        return batches

    def _fetch(self, partition: int, start: int, end: int) -> RecordBatch:
        query = f"SELECT * FROM {_TABLES[partition]} WHERE offset >= ? AND offset < ? ORDER BY 1"
        records: list[_Record] = []
        size = 0
        with closing(self._db.execute(query, [start, min(end, start + _BATCH_RECORDS)])) as rows:
            for row in rows:
                records.append(_Record._make(row))
                size += len(row[3] or b"")
                if size > _BATCH_BYTES:
                    break
        if not records or records[-1].offset != start + len(records) - 1:
            raise LedgerError(
                f"{self._path} has lost records from offset {start} on: restore it from a backup"
            )
        return RecordBatch(partition, records, start + len(records))

    def _append(self, messages: Sequence[Message]) -> Position:
        position = Position()
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            now_ms = time.time_ns() // 1_000_000
            for partition, table in _TABLES.items():
                if mine := [message for message in messages if message[0] == partition]:
                    first = self._end(partition)
                    rows = (
                        (n, now_ms, key, value) for n, (_, key, value) in enumerate(mine, first)
                    )
                    self._db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?)", rows)
                    position[partition] = first + len(mine)
        return position

    def _emit(self, output: Output, messages: Sequence[Message]) -> None:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            for _, key, value in messages:
                if value is None:
                    self._db.execute(
                        "DELETE FROM outputs WHERE (output, key) = (?, ?)", [output, key]
                    )
                else:
                    self._db.execute("REPLACE INTO outputs VALUES (?, ?, ?)", [output, key, value])


@contextmanager
def worker_lock(path: Path, mode: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Workers share this lock, and discarding their outputs needs it alone."""
    with Path(f"{path.resolve()}-lock").open("a") as lock:
        try:
            fcntl.flock(lock, mode | fcntl.LOCK_NB * (mode == fcntl.LOCK_EX))
        except BlockingIOError:
            raise LedgerError(f"{path} has running workers: stop them first") from None
        yield


def _create(path: Path) -> None:
    """Build the file aside and link it in, so that no racing process sees half of it."""
    with TemporaryDirectory(dir=path.parent, prefix=".resledger-") as folder:
        draft = Path(folder, "log.db")
        with closing(sqlite3.connect(draft)) as db:
            db.executescript(_LAYOUT)
        with suppress(FileExistsError):
            os.link(draft, path)


@asynccontextmanager
async def open_embedded(address: Embedded, write: bool) -> AsyncIterator[EmbeddedLog]:
    with closing(EmbeddedLog(address)) as log:
        await log.open(write)
        yield log
