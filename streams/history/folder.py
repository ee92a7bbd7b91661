"""One partition's files in a history folder.

    TABLE/PARTITION-FIRST-END.parquet   the rows that those offsets of the log gave
    .heads/PARTITION                    which files count, and the state to go on from
    .drafts/                            files that no head lists yet
    .retired/                           files that a merge has replaced, for readers to finish with

Writing the head is the commit. A kill before that leaves files that no head lists, which readers
pass over and the next commit removes. A writer commits only over the head that it last saw, so
several may share a folder.
"""

import fcntl
import logging
import os
import shutil
import stat
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir, mkdtemp
from typing import Final

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from resledger.projections.history.schema import HISTORY_TABLES
from resledger.schemas.errors import LedgerError
from resledger.schemas.position import Position
from resledger.streams.checkpoints import codec
from resledger.streams.log.address import Embedded, LogAddress
from resledger.streams.log.protocol import Log
from resledger.streams.util.disk import sync

logger = logging.getLogger(__name__)

# Raise the second when a table changes, or when the same log would now give other rows.
FORMAT: Final = codec.FORMAT, 2
_RETIRED_SECONDS: Final = 600


class File(Struct, frozen=True, array_like=True):
    table: str
    start: int  # The offsets that it covers.
    end: int
    earliest: int  # The times that its rows touch.
    latest: int
    rows: int = 0
    size: int = 0
    checksum: int = 0


class Head(Struct):
    format: tuple[int, int]
    partitions: int
    offset: int
    last: codec.RecordFingerprint
    files: list[File]
    checkpoint: dict[bytes, bytes]  # Of the shard at that offset.
    recorder: bytes


class Superseded(LedgerError):
    """Someone else has written the partition's history, or is writing it."""


class DamagedFile(LedgerError):
    """One that a head lists is missing, or is not as it was written."""


def history_root(address: LogAddress, writing: bool = False) -> Path:
    """The usual folder, or for a user who cannot write there, one among the temporary files."""
    usual = usual_root(address)
    if _can_write(usual) or (not writing and os.access(usual / ".heads", os.R_OK)):
        return usual
    with suppress(OSError):
        (private := Path(gettempdir(), f"resledger-{os.getuid()}")).mkdir(0o700, exist_ok=True)
        status = private.lstat()  # Anyone could have made it first.
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid():
            private.chmod(0o700)
            return private / f"{zlib.crc32(bytes(usual)):08x}-{usual.name}"
    return usual


def _can_write(folder: Path) -> bool:
    """Or make it. A user with no home has a folder that begins with a bare `~`."""
    nearest = next(filter(os.path.lexists, (folder, *folder.parents)), folder)
    return folder.is_absolute() and os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()


def usual_root(address: LogAddress) -> Path:
    if isinstance(address, Embedded):
        return Path(f"{address.path.resolve()}-history")
    from platformdirs import user_state_path

    name = f"{address.namespace}@{min(address.servers).lower()}"
    try:
        state = user_state_path("resledger")
    except RuntimeError:  # The user has no home.
        state = Path("~/.local/state/resledger")
    return state / "history" / name.translate(str.maketrans(":", "_", "[]"))


def has_history(address: LogAddress) -> bool:
    return os.access(history_root(address) / ".heads", os.R_OK)


def discard_history(address: LogAddress) -> None:
    """The heads first, so that a kill leaves nothing that counts. A link or a mount stays."""
    for root in history_root(address, writing=True), history_root(address):
        for name in ".heads", ".drafts", ".retired", *HISTORY_TABLES:
            with suppress(FileNotFoundError):
                shutil.rmtree(root / name)
        with suppress(OSError):
            root.rmdir()


class Folder:
    """With `scratch`, it only reads the history folder, if any, and keeps its drafts there."""

    def __init__(self, address: LogAddress | None, partition: int, scratch: Path | None) -> None:
        self.partition = partition
        self._address = address
        self._root = history_root(address, writing=not scratch) if address else scratch or Path()
        self._head = self._root / ".heads" / str(partition)
        self._drafts, self._is_scratch = scratch, scratch is not None
        self._abandon: Callable[[], object] = bool
        self._drafted: set[str] = set()
        self._checked: dict[File, int] = {}  # With when each was last changed.
        self._seen = self._version()

    @property
    def is_current(self) -> bool:
        return self._version() == self._seen

    def read_head(self) -> Head | None:
        """None unless it is whole, of this release, and has all its files."""
        try:
            stored = self._head.read_bytes()
            if stored[:4] != _checksum(stored[4:]):
                raise ValueError("its head is damaged")
            head = msgspec.msgpack.decode(stored[4:], type=Head)
            if head.format != FORMAT:
                raise ValueError("it has another format")
            for file in head.files:
                if not (path := self.path(file)).exists() or path.stat().st_size != file.size:
                    raise ValueError(f"{self._name(file)} is missing or damaged")
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        except (OSError, ValueError) as error:
            logger.warning("Passing over the history of partition %d: %s.", self.partition, error)
            return None
        return head

    def path(self, file: File) -> Path:
        name = self._name(file)
        if self._drafts and name in self._drafted:
            return self._drafts / name.replace("/", "-")
        return placed if (placed := self._root / name).exists() else self._retired(name)

    def checked(self, file: File) -> Path:
        """Its path, for reading. A writer deletes a damaged one, so that it is derived again."""
        with suppress(FileNotFoundError):
            changed_at = (path := self.path(file)).stat().st_mtime_ns
            if self._checked.get(file) == changed_at or _file_checksum(path) == file.checksum:
                self._checked[file] = changed_at
                return path
            if not self._is_scratch and self.is_current:
                path.unlink()
        advice = ": `resledger reset` has it derived again" * self._is_scratch
        raise DamagedFile(f"{self._name(file)} of history is missing or damaged{advice}")

    def measured(self, file: File) -> File:
        """Once its draft is written."""
        path = self.path(file)
        self._share(path)
        return replace(file, size=path.stat().st_size, checksum=_file_checksum(path))

    def draft(self, file: File) -> Path:
        """Where to write a new file."""
        if not self._is_scratch:
            self._check_current()  # Another writer's commit sweeps our drafts away.
        if self._drafts is None:
            self._drafts = Path(mkdtemp(prefix=f"{self.partition}-", dir=self._made(".drafts")))
            self._abandon = weakref.finalize(self, shutil.rmtree, self._drafts, ignore_errors=True)
        self._drafted.add(self._name(file))
        return self.path(file)

    def drop(self, file: File) -> None:
        """It is merged. One that a head lists stays until the next commit."""
        if self._name(file) in self._drafted:
            self.path(file).unlink()
            self._drafted.remove(self._name(file))

    def commit(self, head: Head) -> None:
        with self._lock():
            # 1. Old files go first, so that no other tool finds a row in two of them.
            names = {self._name(file) for file in head.files}
            drafts = [one for one in head.files if self.path(one) != self._root / self._name(one)]
            for file in drafts:
                sync(self.path(file))
            for table in HISTORY_TABLES:
                for path in (self._root / table).glob(f"{self.partition}-*.parquet"):
                    if (name := f"{table}/{path.name}") not in names:
                        self._made(".retired")
                        os.utime(path.replace(self._retired(name)))
            # 2. The new files, and any that a commit retired before it was killed.
            for file in drafts:
                self._made(file.table)
                self.path(file).replace(self._root / self._name(file))
            for table in {file.table for file in drafts}:
                sync(self._root / table)
            self._drafted.clear()
            self._checked = {one: self._checked[one] for one in head.files if one in self._checked}
            # 3. The head.
            body, draft = msgspec.msgpack.encode(head), self._head.with_suffix(".draft")
            draft.write_bytes(_checksum(body) + body)
            self._share(draft)
            sync(draft)
            draft.replace(self._head)
            self._seen = self._version()
            self._sweep()

    def _sweep(self) -> None:
        self._abandon()
        for drafts in (self._root / ".drafts").glob(f"{self.partition}-*"):
            shutil.rmtree(drafts, ignore_errors=True)
        self._drafts = None
        for path in (self._root / ".retired").glob(f"*-{self.partition}-*-*.parquet"):
            if path.stat().st_mtime < time.time() - _RETIRED_SECONDS:
                path.unlink()

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with (self._made(".heads") / f"{self.partition}.lock").open("a+") as lock:
            self._share(Path(lock.name))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Superseded(f"another process is writing {self._root}") from None
            self._check_current()
            yield

    def _check_current(self) -> None:
        if not self.is_current:
            raise Superseded(f"another process has changed {self._root}")

    def _made(self, name: str) -> Path:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        (self._root / name).mkdir(exist_ok=True)
        self._share(self._root)
        self._share(self._root / name)
        return self._root / name

    def _share(self, path: Path) -> None:
        """With those who may use the embedded log now and no others, even if root writes it."""
        if not isinstance(self._address, Embedded) or self._is_scratch or path.is_symlink():
            return
        log = self._address.path.stat()
        for owner in log.st_uid, -1:  # Only root may give a file away.
            with suppress(OSError):
                os.chown(path, owner, log.st_gid, follow_symlinks=False)
        mode = 0o600 | log.st_mode & (0o066 if path.stat().st_gid == log.st_gid else 0o006)
        with suppress(PermissionError):  # It is another's, or its mount fixes the mode.
            path.chmod(mode | (mode & 0o444) >> 2 if path.is_dir() else mode)

    def _name(self, file: File) -> str:
        return f"{file.table}/{self.partition}-{file.start:012}-{file.end:012}.parquet"

    def _retired(self, name: str) -> Path:
        return self._root / ".retired" / name.replace("/", "-")

    def _version(self) -> tuple[int, int] | None:
        try:
            status = self._head.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns


async def usable_heads(log: Log, folders: list[Folder]) -> tuple[dict[int, Head], Position]:
    """Those that are of this log, and then its end, which none of them is past."""
    found = {one.partition: head for one in folders if (head := one.read_head())}
    ends = await log.ends()
    heads = {
        partition: head
        for partition, head in found.items()
        if head.partitions == log.partitions and head.offset <= ends[partition]
    }
    marks = {partition: head.last for partition, head in heads.items()}
    foreign = await codec.foreign(log, marks, ends) if marks else []
    return {partition: head for partition, head in heads.items() if partition not in foreign}, ends


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4)
