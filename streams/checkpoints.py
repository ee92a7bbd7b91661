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
from contextlib import aclosing
from datetime import datetime
from io import BytesIO
from typing import Any, Final, NamedTuple

import fastavro
import msgspec
from msgspec.structs import asdict

from resledger.projections.clues import Trail
from resledger.projections.drift import Watch
from resledger.projections.facts import Place, Worker
from resledger.projections.pool import Pool
from resledger.projections.rebuild import Derived
from resledger.projections.shard import Shard
from resledger.schemas import avro
from resledger.schemas.errors import InvalidEvent
from resledger.schemas.rows import Episode, FindingRow, RoundRow
from resledger.streams.log import Log, Record

logger = logging.getLogger(__name__)

# Raise it when the layout changes, or when the same log would now fold to another state.
FORMAT: Final = 1
_CHUNK_BYTES: Final = 900_000


class Mark(NamedTuple):
    """Identifies a record, and so the log that holds it."""

    offset: int
    checksum: int

    @classmethod
    def of(cls, record: Record) -> "Mark":
        return cls(record.offset, zlib.crc32(b"%d %b" % (record.timestamp, record.value or b"")))


class Checkpoint(NamedTuple):
    shard: Shard
    partitions: int
    last: Mark


def prefix(partition: int, offset: int | None = None) -> bytes:
    """How the keys of a partition's checkpoints begin, or of the one at `offset`."""
    return b"%d/" % partition if offset is None else b"%d/%019d/" % (partition, offset)


def save(checkpoint: Checkpoint) -> dict[bytes, bytes]:
    """The records to write, in order."""
    shard, partitions, last = checkpoint
    buffer = BytesIO()
    schema = [avro.newest(name).definition for name in ("checkpoint_shard", "checkpoint_worker")]
    fastavro.writer(buffer, schema, _state(shard), "deflate", 1 << 20, codec_compression_level=1)
    whole = buffer.getvalue()
    start = prefix(shard.partition, shard.offset)
    records = {
        start + b"%d" % number: whole[at : at + _CHUNK_BYTES]
        for number, at in enumerate(range(0, len(whole), _CHUNK_BYTES))
    }
    manifest = {
        "format": FORMAT,
        "partitions": partitions,
        "offset": shard.offset,
        "latest_at": shard.latest_at,
        "last_offset": last.offset,
        "last_mark": last.checksum,
        "chunks": len(records),
        "sha256": hashlib.sha256(whole).digest(),
    }
    return records | {start + b"manifest": avro.pack("checkpoint_manifest", manifest)}


def load(
    partition: int, records: Mapping[bytes, bytes], end: int | None = None, at: int | None = None
) -> Checkpoint | None:
    """The partition's latest checkpoint that is whole, and within that offset and time."""
    mine = (key for key in records if key.startswith(prefix(partition)))
    for key in sorted((key for key in mine if key.endswith(b"/manifest")), reverse=True):
        try:
            name, manifest = avro.unpack(records[key])
        except InvalidEvent:
            name, manifest = None, {}
        if name != "checkpoint_manifest" or manifest["format"] != FORMAT:
            logger.warning("Passing over checkpoint %s: it has another format.", key.decode())
            continue
        if (end is not None and manifest["offset"] > end) or (
            at is not None and manifest["latest_at"] > at
        ):
            continue
        start = prefix(partition, manifest["offset"])
        numbers = range(min(manifest["chunks"], len(records)))
        whole = b"".join(records.get(start + b"%d" % number, b"") for number in numbers)
        if hashlib.sha256(whole).digest() != manifest["sha256"]:
            logger.warning("Passing over checkpoint %s: it is damaged.", key.decode())
            continue
        shard = _restore(partition, fastavro.reader(BytesIO(whole)))
        shard.offset = manifest["offset"]
        last = Mark(manifest["last_offset"], manifest["last_mark"])
        return Checkpoint(shard, manifest["partitions"], last)
    return None


async def foreign(log: Log, marks: Mapping[int, Mark], ends: Mapping[int, int]) -> list[int]:
    """The partitions in which the log does not hold the marked record."""
    start = {
        partition: mark.offset for partition, mark in marks.items() if mark.offset < ends[partition]
    }
    stop = {partition: offset + 1 for partition, offset in start.items()}
    async with aclosing(log.read(start, stop)) as batches:
        found = {one.partition: Mark.of(one.records[0]) async for one in batches if one.records}
    return [partition for partition, mark in marks.items() if found.get(partition) != mark]


def _state(shard: Shard) -> Iterator[tuple[str, dict[str, Any]]]:
    header = {
        "counts": shard.counts,
        "rounds": [asdict(row) for row in shard.rounds.values()],
        "findings": [asdict(row) for row in shard.findings],
        "episodes": msgspec.to_builtins(list(shard.drift.ended), builtin_types=[datetime]),
        "unpublished": sorted(shard.touched),
    }
    yield "resledger.CheckpointShard", header
    for name, derived in shard.rebuild.workers.items():
        fields = {
            "name": name,
            "worker": msgspec.to_builtins(derived.worker),
            "frozen_pool": derived.in_use if derived.worker.frozen else {},
            "overloads": msgspec.to_builtins(shard.overloads.get(name, {})),
            "watch": msgspec.to_builtins(shard.drift.watches.get(name) or Watch(Trail())),
        }
        yield "resledger.CheckpointWorker", fields


def _restore(partition: int, records: Iterator[Any]) -> Shard:
    shard = Shard(partition)
    header = next(records)
    shard.counts.update(header["counts"])
    rounds = msgspec.convert(header["rounds"], list[RoundRow])
    shard.rounds.update({(row.at, row.round): row for row in rounds})
    shard.findings.extend(msgspec.convert(header["findings"], list[FindingRow]))
    shard.drift.ended.extend(msgspec.convert(header["episodes"], list[Episode]))
    shard.touched.update(header["unpublished"])
    for record in records:
        rebuilt, live = (msgspec.convert(record["worker"], Worker) for _ in range(2))
        in_use = record["frozen_pool"] if live.frozen else live.sum_charges()
        shard.rebuild.add(record["name"], Derived(rebuilt, in_use))
        shard.pools[record["name"]] = Pool(live, in_use, shard.counts)
        shard.drift.watches[record["name"]] = msgspec.convert(record["watch"], Watch)
        if record["overloads"]:
            shard.overloads[record["name"]] = msgspec.convert(record["overloads"], dict[str, Place])
    return shard
