"""Writing a file so that it changes all at once, or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from resledger.schemas.errors import LedgerError


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Gives a draft that begins as a copy of the file, and takes its place if the block ends well.

    The draft has a fixed name, so that the next run clears up after one that was killed.
    """
    path = path.resolve()
    draft = path.with_name(f"{path.name}.partial")
    with os.fdopen(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "rb") as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(held.fileno()), draft.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise LedgerError(f"another process is writing {path}")
        try:
            before = _version(path)
            os.truncate(draft, 0)
            if before:
                path.open("ab").close()  # A rename would replace even a read-only file.
                shutil.copymode(path, draft)
                shutil.copyfile(path, draft)
            yield draft
            os.fsync(held)
            if _version(path) != before:
                raise LedgerError(f"{path} was changed by another process, so nothing was written")
            draft.replace(path)
        except BaseException as error:
            draft.unlink(missing_ok=True)
            if isinstance(error, OSError) and str(error.filename) == str(draft):
                error.filename = path
            raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None
