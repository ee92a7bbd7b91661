"""The file behind an embedded log: its layout, its connection and its lock."""

import asyncio
import fcntl
import os
import sqlite3
from collections.abc import (
    Callable,
    Iterator,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final, TypeVar

from resledger.schemas.errors import BadInput, LedgerError

T = TypeVar("T")
FORMAT: Final = 1
_APPLICATION_ID: Final = int.from_bytes(b"rLdg")
_LOCK_SECONDS: Final = 60
_LAYOUT: Final = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE events (offset INTEGER PRIMARY KEY, appended_ms INTEGER NOT NULL, key BLOB, value BLOB);
CREATE TABLE topology (offset INTEGER PRIMARY KEY, appended_ms INTEGER NOT NULL, key BLOB, value BLOB);
CREATE TABLE outputs (output TEXT, key BLOB, value BLOB NOT NULL, PRIMARY KEY (output, key));
PRAGMA journal_mode = WAL;
"""  # noqa: E501


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.connection: sqlite3.Connection
        self._opened: os.stat_result
        # One thread owns the connection: waiting for the disk must not stall the event loop.
        self._thread = ThreadPoolExecutor(1)

    async def open(self, write: bool) -> None:
        await self.call(lambda: self._open(write))

    def close(self) -> None:
        if hasattr(self, "connection"):
            self._thread.submit(self.connection.close)
        self._thread.shutdown()

    async def call(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise BadInput(f"{self.path} is not a resledger log") from None
            raise LedgerError(f"{self.path}: {error}") from None

    def check_still_there(self) -> None:
        """SQLite would go on reading and writing a file that has no name any more."""
        if not (self.path.exists() and os.path.samestat(self._opened, self.path.stat())):
            raise LedgerError(f"{self.path} was deleted or replaced while it was open")

    def _open(self, write: bool) -> None:
        if not self.path.parent.is_dir() or not (write or self.path.exists()):
            missing = self.path.parent if write else self.path
            raise BadInput(f"{missing} does not exist")
        # In this order, because a racing creator makes the database first.
        if Path(f"{self.path}-wal").exists() and not self.path.exists():
            raise BadInput(
                f"{self.path}-wal is left from an earlier log and would corrupt a new one: "
                "put it back beside that log, or delete it and the -shm file"
            )
        if not self.path.exists():
            _create(self.path)
        uri = f"{self.path.absolute().as_uri()}?mode=rw"
        self.connection = sqlite3.connect(uri, _LOCK_SECONDS, uri=True, isolation_level=None)
        self._opened = self.path.stat()
        if write and not self.path.stat().st_size:  # As left by mktemp or touch.
            self.connection.executescript(_LAYOUT)
        self.connection.execute("PRAGMA synchronous = FULL" if write else "PRAGMA query_only = ON")
        if self.connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise BadInput(f"{self.path} is not a resledger log")
        if (found := self.connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise BadInput(f"{self.path} has format {found}: upgrade resledger to read it")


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
