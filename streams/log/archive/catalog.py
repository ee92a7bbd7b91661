"""What a log knows of its archive: one note for each file, on its own topology topic.

That topic is never trimmed, is as durable as the events, and can be read by all who read them.
A note is written once its file has been read back, and before its records are trimmed.

Notes are only ever added, so they may overlap or be stale: a run was killed, two ran at once, or
the events topic was created again. A reader therefore trusts only a chain of them. Each note has
the digest of the file before it, and the fingerprint of the record after it. That record is still
in the log for the last note of the chain, which proves that the whole chain is of this log.

    the notes    A 0-100    B 0-150    C 100-200, after A
    the log      starts at 200, with the record that C names
    the chain    A, C

A file is named by its contents, so no run can replace one with another, and runs need no lock.
"""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Final

import msgspec

from resledger.schemas.position import TOPOLOGY
from resledger.streams.log.protocol import Message, Record

_KEY: Final = b"archive"


class ArchiveFile(msgspec.Struct, frozen=True):
    """The records of one partition from `start` up to `end`."""

    place: str  # An absolute path, or s3://BUCKET/PREFIX.
    folder: str  # Within the place. It is the log's name, for people.
    partition: int
    start: int
    end: int
    latest_ms: int  # When the last of its records was appended.
    size: int
    sha256: str
    previous: str | None  # The `sha256` of the file that ends at `start`.
    next_record: str  # The fingerprint of the record at `end`.

    @property
    def name(self) -> str:
        offsets = f"{self.start:012}-{self.end:012}"
        return f"{self.folder}/{self.partition}-{offsets}-{self.sha256[:16]}.parquet"

    def __str__(self) -> str:
        return f"{self.place}/{self.name}"


def note_of(file: ArchiveFile) -> Message:
    return TOPOLOGY, _KEY, msgspec.json.encode(file)


def file_in(record: Record) -> ArchiveFile | None:
    """None unless this record of the topology is a note."""
    if record.key == _KEY:
        with suppress(ValueError):
            return msgspec.json.decode(record.value or b"", type=ArchiveFile)
    return None


def as_bytes(record: Record) -> bytes:
    """All that the archive keeps of a record."""
    headers = getattr(record, "headers", ())
    return msgspec.msgpack.encode(
        (record.offset, record.timestamp, record.key, record.value, headers)
    )


def fingerprint(record: Record) -> str:
    return hashlib.sha256(as_bytes(record)).hexdigest()[:32]


class Catalog:
    def __init__(self) -> None:
        self.offset = 0  # How much of the topology it has read.
        self._files: dict[tuple[int, int, str | None], ArchiveFile] = {}

    def add(self, records: Iterable[Record]) -> None:
        """A later note of the same file says where it has moved."""
        for file in filter(None, map(file_in, records)):
            self._files[file.partition, file.end, file.sha256] = file

    def around(self, partition: int, offset: int) -> list[ArchiveFile]:
        """The files that could end the chain of a log that starts at `offset`, best first.

        A broker that crashes may bring trimmed records back, so a log can start within a file.
        """
        mine = (file for file in reversed(self._files.values()) if file.partition == partition)
        return sorted((one for one in mine if one.start < offset <= one.end), key=lambda f: f.end)

    def beyond(self, starts: Mapping[int, int]) -> list[ArchiveFile]:
        return [one for one in self._files.values() if one.start >= starts.get(one.partition, 0)]

    def chain(self, last: ArchiveFile) -> list[ArchiveFile]:
        """From offset 0 to the end of that file. Empty if a note is missing."""
        files = [last]
        while (file := files[-1]).start:
            before = self._files.get((file.partition, file.start, file.previous))
            if before is None or before.start >= file.start:
                return []
            files.append(before)
        return files[::-1]
