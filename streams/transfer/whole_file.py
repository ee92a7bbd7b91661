"""Writing a new file so that it appears whole, or not at all."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from resledger.schemas.errors import LedgerError
from resledger.streams.util.disk import sync


def is_new(path: Path) -> bool:
    """An empty file counts, as mktemp leaves one."""
    return not path.exists() or (path.is_file() and not path.stat().st_size)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Gives an empty draft, which takes the file's name if the block ends well.

    The draft has a fixed name, so that the next run clears up after one that was killed.
    """
    path = path.resolve()
    draft = path.with_name(f"{path.name}.resledger-draft")
    try:
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except OSError as error:
        raise LedgerError(f"cannot make a file in {path.parent}: {error.strerror}") from None
    with os.fdopen(descriptor, "rb") as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(descriptor), draft.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise LedgerError(f"another process is writing {path}")
        try:
            os.truncate(descriptor, 0)
            if path.exists():
                _copy_access(path.stat(), descriptor)
            yield draft
            os.fsync(descriptor)
            if not is_new(path):
                raise LedgerError(f"another process has written {path}, so this one has not")
            draft.replace(path)
        except BaseException as error:
            draft.unlink(missing_ok=True)
            if isinstance(error, OSError) and str(error.filename) == str(draft):
                error.filename = path
            raise
    sync(path.parent)


def _copy_access(original: os.stat_result, descriptor: int) -> None:
    os.fchmod(descriptor, original.st_mode)
    with suppress(PermissionError):  # Only root may give a file away.
        os.fchown(descriptor, original.st_uid, original.st_gid)
