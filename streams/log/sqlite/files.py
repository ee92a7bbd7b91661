"""An embedded log as the file system sees it: its permissions, its lock file and copies of it."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from resledger.schemas.errors import BadInput, LedgerError

_COPY_TRIES: Final = 3
_WAL_VERSIONS: Final = b"\2\2"  # Bytes 18 and 19 of SQLite's header.


def check_access(path: Path, write: bool) -> None:
    if not path.parent.is_dir() or not (write or path.exists()):
        raise BadInput(f"{path.parent if write else path} does not exist")
    # In this order, because a racing creator makes the database first.
    if _beside(path, "-wal").exists() and not path.exists():
        raise BadInput(
            f"{path}-wal is left from an earlier log and would corrupt a new one: "
            "put it back beside that log, or delete it and the -shm file"
        )
    if path.is_dir():
        raise BadInput(f"{path} is a folder, not a resledger log")
    if path.exists() and not os.access(path, os.R_OK | os.W_OK * write):
        raise BadInput(f"you have no permission to {'write to' if write else 'read'} {path}")
    if write and not os.access(folder := path.resolve().parent, os.W_OK):
        raise BadInput(f"you have no permission to write in {folder}, which {path.name} needs")


def is_still_there(path: Path, opened: os.stat_result) -> bool:
    return path.exists() and os.path.samestat(opened, path.stat())


def is_closed_in_wal_mode(path: Path) -> bool:
    """Then SQLite reads it only by making files beside it, which can shut its owner out."""
    if _beside(path, "-wal").exists():
        return False
    # Closing drops all this process's locks on the file, so none of its threads may be writing.
    with path.open("rb") as file:
        return file.read(20)[18:] == _WAL_VERSIONS


@contextmanager
def private_copy(path: Path) -> Iterator[Path]:
    """The file and its journal, as they were at one moment."""
    for _ in range(_COPY_TRIES):
        with TemporaryDirectory(prefix="resledger-") as folder:
            copy, before = Path(folder, "log.db"), _version(path)
            for suffix in "-journal", "-wal", "":
                with suppress(FileNotFoundError):
                    shutil.copyfile(_beside(path, suffix), _beside(copy, suffix))
            if _version(path) == before:
                yield copy
                return
    raise LedgerError(f"{path} changed while it was being read: try again")


@contextmanager
def worker_lock(path: Path, mode: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Workers share this lock, and discarding their outputs needs it alone."""
    with _beside(path, "-lock").open("a+") as lock:  # NFS shares a lock only among readers.
        try:
            fcntl.flock(lock, mode | fcntl.LOCK_NB * (mode == fcntl.LOCK_EX))
        except BlockingIOError:
            raise LedgerError(f"{path} has running workers: stop them first") from None
        yield


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{path.resolve()}{suffix}")


def _version(path: Path) -> tuple[int, int]:
    with path.open("rb") as file:  # Opening makes NFS ask its server, and a plain stat does not.
        status = os.fstat(file.fileno())
    return status.st_mtime_ns, status.st_size
