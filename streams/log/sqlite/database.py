"""The connection to an embedded log's file.

It uses SQLite's rollback journal, which needs only file locks. WAL mode needs memory that all
processes share, which a network file system cannot give, and files that a reader cannot make.
"""

import asyncio
import logging
import os
import random
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Final, TypeVar

from resledger.schemas.errors import BadInput, LedgerError
from resledger.streams.log.sqlite import files

logger = logging.getLogger(__name__)

T = TypeVar("T")
FORMAT: Final = 2  # That of a trimmed log. Others keep format 1, which release 0.1.0 can open.
_APPLICATION_ID: Final = int.from_bytes(b"rLdg")
_LOCK_SECONDS: Final = 60
_RETRY_SECONDS: Final = 0.002
_CONVERSION_TRIES: Final = 10
_REWRITE_BYTES: Final = 256 << 20  # Rewriting more could lock others out until they give up.
_REWRITE: Final = "PRAGMA auto_vacuum = FULL; VACUUM"
# Deleting the journal is what commits, and only EXTRA waits for that to reach the disk.
# With no spilling, a large write shuts readers out only while it commits.
_FOR_WRITING: Final = "PRAGMA synchronous = EXTRA; PRAGMA cache_spill = OFF"
_LAYOUT: Final = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
CREATE TABLE IF NOT EXISTS events
    (offset INTEGER PRIMARY KEY, appended_ms INTEGER NOT NULL, key BLOB, value BLOB);
CREATE TABLE IF NOT EXISTS topology
    (offset INTEGER PRIMARY KEY, appended_ms INTEGER NOT NULL, key BLOB, value BLOB);
CREATE TABLE IF NOT EXISTS outputs
    (output TEXT, key BLOB, value BLOB NOT NULL, PRIMARY KEY (output, key));
COMMIT;
"""


class Database:
    def __init__(self, path: Path, write: bool) -> None:
        self.path = path
        self._write = write
        self._connection: sqlite3.Connection | None = None
        self._opened: os.stat_result | None = None
        self._exits = ExitStack()
        # One thread owns the connection: waiting for the disk must not stall the event loop.
        self._thread = ThreadPoolExecutor(1)

    async def open(self) -> None:
        files.check_access(self.path, self._write)
        if not self._write:
            return await self.read(lambda _: None)
        for _ in range(_CONVERSION_TRIES):
            if await self.read(self._leave_wal_mode):
                return None
            await asyncio.sleep(random.uniform(0, 0.1))  # Two that try at once hinder each other.
        logger.warning(
            "%s stays in WAL mode, which is unsafe on a network file system, as another process "
            "has it open. To convert it, stop all that use it before you start one again.",
            self.path,
        )
        return await self.read(lambda _: None)

    def close(self) -> None:
        if self._opened:
            self._thread.submit(self._disconnect)
        self._thread.shutdown()

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work`, and run it again for as long as another process holds the file."""
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                return await asyncio.get_running_loop().run_in_executor(
                    self._thread, self._attempt, work
                )
            except sqlite3.Error as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._explain(error) from None
            # SQLite's own wait grows to 100 ms, and would miss the gaps between a writer's commits.
            await asyncio.sleep(_RETRY_SECONDS)

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """The same, in one transaction."""

        def in_transaction(db: sqlite3.Connection) -> T:
            db.execute("BEGIN IMMEDIATE")
            # Here SQLite must wait itself, since that keeps new readers out until the commit.
            db.execute("PRAGMA busy_timeout = 1000")
            try:
                with db:
                    return work(db)
            finally:
                db.execute("PRAGMA busy_timeout = 0")

        return await self.read(in_transaction)

    async def shrink(self) -> None:
        """A file that release 0.1.0 made keeps its free pages, until it has been rewritten once."""

        def rewrite(db: sqlite3.Connection) -> None:
            free = _pragma(db, "freelist_count")
            if _pragma(db, "auto_vacuum") or not free or _pragma(db, "user_version") < FORMAT:
                return
            if (_pragma(db, "page_count") - free) * _pragma(db, "page_size") > _REWRITE_BYTES:
                logger.warning(
                    "%s will reuse its free space, but is too large to shrink while in use. Once, "
                    "stop all that use it and run this on it in sqlite3: %s",
                    *(self.path, _REWRITE),
                )
                return
            try:
                db.executescript(f"PRAGMA busy_timeout = 1000; PRAGMA cache_spill = ON; {_REWRITE}")
            finally:
                db.executescript(f"PRAGMA busy_timeout = 0; {_FOR_WRITING}")

        await self.read(rewrite)

    def _attempt(self, work: Callable[[sqlite3.Connection], T]) -> T:
        # SQLite would go on with a file that has no name, and take its successor's journal.
        if self._opened and not files.is_still_there(self.path, self._opened):
            raise LedgerError(f"{self.path} was deleted or replaced while it was open")
        try:
            return work(self._connection or self._connect())
        except sqlite3.Error as error:
            if self._write or _code(error) not in (
                sqlite3.SQLITE_READONLY,
                sqlite3.SQLITE_CANTOPEN,
            ):
                raise
        # A killed writer left something to undo, which this user may do only in a copy.
        return work(self._connect(copy=True))

    def _connect(self, copy: bool = False) -> sqlite3.Connection:
        self._disconnect()
        with ExitStack() as exits:
            path = self.path
            if copy or (not self._write and files.is_closed_in_wal_mode(path)):
                path = exits.enter_context(files.private_copy(path))
            uri = f"{path.absolute().as_uri()}?mode={'rwc' if self._write else 'rw'}"
            db = exits.enter_context(
                closing(sqlite3.connect(uri, timeout=0, uri=True, isolation_level=None))
            )
            db.executescript(_FOR_WRITING if self._write else "PRAGMA query_only = ON")
            if self._write and not _pragma(db, "schema_version"):  # New, or left by mktemp.
                db.executescript(_LAYOUT)
            if _pragma(db, "application_id") != _APPLICATION_ID:
                raise BadInput(f"{self.path} is not a resledger log")
            if (found := _pragma(db, "user_version")) > FORMAT:
                raise BadInput(f"{self.path} has format {found}: upgrade resledger to read it")
            self._opened = self._opened or self.path.stat()
            self._connection, self._exits = db, exits.pop_all()
        return db

    def _disconnect(self) -> None:
        self._connection = None
        self._exits.close()

    def _leave_wal_mode(self, db: sqlite3.Connection) -> bool:
        """Release 0.1.0 made its logs in WAL mode. Leaving it takes the file's only connection."""
        if db.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
            try:
                db.execute("PRAGMA journal_mode = DELETE").fetchone()
            except sqlite3.Error as error:
                if _code(error) != sqlite3.SQLITE_BUSY:
                    raise
                self._disconnect()
        return self._connection is not None

    def _explain(self, error: sqlite3.Error) -> LedgerError:
        if _code(error) == sqlite3.SQLITE_NOTADB:
            return BadInput(f"{self.path} is not a resledger log")
        if _code(error) == sqlite3.SQLITE_BUSY:
            return LedgerError(
                f"{self.path} has been locked for {_LOCK_SECONDS} s by another process, "
                "which may be suspended or have a transaction open"
            )
        if getattr(error, "sqlite_errorname", "").endswith("LOCK"):
            return LedgerError(f"{self.path} cannot be locked: use a file system that has locks")
        return LedgerError(f"{self.path}: {error}")


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _code(error: sqlite3.Error) -> int:
    """The primary result code, which is the low byte of an extended one."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
