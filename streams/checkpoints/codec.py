"""Checkpoints: a shard's state and the offset that it covers, as one value.

Only the rebuild projector's facts are saved, and a restore builds the live fold from them, so
a fault in the live fold cannot outlast a restart. A checkpoint is chunks and then a manifest,
all keyed by offset: one that is half written is passed over, and a paused former owner cannot
overwrite a newer one.
"""

import hashlib
import logging
import zlib
from collections.abc import Iterator, Mapping
from contextlib import aclosing, suppress
from typing import Final, NamedTuple

import msgspec
from msgspec.structs import asdict

from resledger.projections.shard.shard import Shard
from resledger.projections.shard.state import restore_shard, save_shard
from resledger.schemas import avro
from resledger.schemas.errors import InvalidEvent
from resledger.streams.checkpoints.lines import compress_lines, read_lines
from resledger.streams.checkpoints.time_index import IndexBlock, TimeIndex
from resledger.streams.log.protocol import Log, Record

logger = logging.getLogger(__name__)

# Raise it when the layout changes, or when the same log would now fold to another state.
FORMAT: Final = 4
_CHUNK_BYTES: Final = 900_000
_MOST_CHUNKS: Final = 100_000
_MANIFESTS: Final = (b"manifest", b"milestone")


class RecordFingerprint(NamedTuple):
    """Identifies a record, and so the log that holds it."""

    offset: int
    checksum: int

    @classmethod
    def of(cls, record: Record) -> "RecordFingerprint":
        return cls(record.offset, zlib.crc32(b"%d %b" % (record.timestamp, record.value or b"")))


class Checkpoint(NamedTuple):
    shard: Shard
    partitions: int
    last: RecordFingerprint
    time_index: TimeIndex


class Manifest(msgspec.Struct):
    """Its schema says what the fields mean."""

    format: int
    partitions: int
    offset: int
    latest_at: int
    last_offset: int
    last_mark: int
    chunks: int
    sha256: bytes
    stored_until: int | None = None
    stretch_size: int = 0
    stretches: list[IndexBlock] = []

    @property
    def is_milestone(self) -> bool:
        return self.stored_until is not None

    @property
    def last(self) -> RecordFingerprint:
        return RecordFingerprint(self.last_offset, self.last_mark)

    @property
    def time_index(self) -> TimeIndex:
        return TimeIndex(self.stretch_size, self.stretches)


def prefix(partition: int, offset: int | None = None) -> bytes:
    """How the keys of a partition's checkpoints begin, or of the one at `offset`."""
    return b"%d/" % partition if offset is None else b"%d/%019d/" % (partition, offset)


def chunk_keys(partition: int, manifest: Manifest) -> list[bytes]:
    start = prefix(partition, manifest.offset)
    return [start + b"%d" % number for number in range(manifest.chunks)]


def manifest_key(partition: int, manifest: Manifest) -> bytes:
    return prefix(partition, manifest.offset) + _MANIFESTS[manifest.is_milestone]


def manifest_record(partition: int, manifest: Manifest) -> dict[bytes, bytes]:
    return {manifest_key(partition, manifest): _sealed(manifest)}


def _sealed(manifest: Manifest) -> bytes:
    """With a checksum, because queries trust its times and index without reading the chunks."""
    fields = asdict(manifest)
    checksum = zlib.crc32(avro.pack("checkpoint_manifest", fields))
    return avro.pack("checkpoint_manifest", {**fields, "checksum": checksum})


def save(checkpoint: Checkpoint) -> dict[bytes, bytes]:
    """The records to write, in order."""
    manifest, chunks = pack(checkpoint)
    manifest.stretch_size = checkpoint.time_index.size
    manifest.stretches = checkpoint.time_index.blocks
    return chunks | manifest_record(checkpoint.shard.partition, manifest)


def pack(checkpoint: Checkpoint) -> tuple[Manifest, dict[bytes, bytes]]:
    shard = checkpoint.shard
    whole = compress_lines(save_shard(shard))
    chunks = [whole[at : at + _CHUNK_BYTES] for at in range(0, len(whole), _CHUNK_BYTES)]
    manifest = Manifest(
        FORMAT,
        checkpoint.partitions,
        shard.offset,
        shard.latest_at,
        *checkpoint.last,
        len(chunks),
        hashlib.sha256(whole).digest(),
    )
    return manifest, dict(zip(chunk_keys(shard.partition, manifest), chunks))


def load(partition: int, records: Mapping[bytes, bytes]) -> Checkpoint | None:
    """The partition's latest checkpoint that is whole."""
    for manifest in manifests(partition, records):
        if not manifest.is_milestone and (shard := unpack(partition, manifest, records)):
            return Checkpoint(shard, manifest.partitions, manifest.last, manifest.time_index)
    return None


def manifests(partition: int, records: Mapping[bytes, bytes]) -> Iterator[Manifest]:
    """Those of a partition that are in this format, latest first."""
    mine = (key for key in records if key.startswith(prefix(partition)))
    for key in sorted((key for key in mine if key.endswith(_MANIFESTS)), reverse=True):
        try:
            manifest = msgspec.convert(avro.unpack(records[key])[1], Manifest)
        except (InvalidEvent, msgspec.ValidationError):
            manifest = None
        if manifest and manifest.format != FORMAT:
            _pass_over(key, "has another format")
        elif manifest and manifest.chunks <= _MOST_CHUNKS and _sealed(manifest) == records[key]:
            yield manifest
        else:
            _pass_over(key, "is damaged, or from a later release")


def unpack(partition: int, manifest: Manifest, chunks: Mapping[bytes, bytes]) -> Shard | None:
    whole = b"".join(chunks.get(key, b"") for key in chunk_keys(partition, manifest))
    if hashlib.sha256(whole).digest() == manifest.sha256:
        with suppress(msgspec.DecodeError):
            shard = restore_shard(partition, read_lines(whole))
            shard.offset, shard.latest_at = manifest.offset, manifest.latest_at
            return shard
    _pass_over(manifest_key(partition, manifest), "is damaged")
    return None


def _pass_over(key: bytes, why: str) -> None:
    logger.warning("Passing over checkpoint %s: it %s.", key.decode(errors="replace"), why)


async def foreign(
    log: Log, marks: Mapping[int, RecordFingerprint], ends: Mapping[int, int]
) -> list[int]:
    """The partitions in which the log does not hold the marked record."""
    start = {
        partition: mark.offset for partition, mark in marks.items() if mark.offset < ends[partition]
    }
    stop = {partition: offset + 1 for partition, offset in start.items()}
    async with aclosing(log.read(start, stop)) as batches:
        found = {
            one.partition: RecordFingerprint.of(one.records[0])
            async for one in batches
            if one.records
        }
    return [partition for partition, mark in marks.items() if found.get(partition) != mark]
