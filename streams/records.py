"""Between events and log records: where an event goes, and which records are rejected."""

import logging
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from resledger.projections.ledger import TOPOLOGY
from resledger.schemas import avro
from resledger.schemas.errors import InvalidEvent
from resledger.schemas.events import (
    TYPE_NAMES,
    Event,
    Resync,
    Round,
    TopologyEvent,
    check_date,
)
from resledger.schemas.rows import Rejected
from resledger.schemas.times import as_datetime
from resledger.streams.log import Batch, Message, Record

logger = logging.getLogger(__name__)


class Decoded(NamedTuple):
    """A stretch of one partition: its events with their offsets, and what was not an event."""

    partition: int
    events: list[tuple[int, Event]]
    rejected: list[Rejected]
    end: int


@lru_cache(maxsize=1 << 18)
def partition_of(worker: str, partitions: int) -> int:
    """Where Java's default partitioner puts this key."""
    if partitions == 1:
        return 0
    from aiokafka.partitioner import murmur2

    return int(murmur2(worker.encode()) & 0x7FFFFFFF) % partitions


def to_messages(event: Event, partitions: int) -> list[Message]:
    """Check an event and address it: one message, or more for a round or a very long push."""
    value = avro.encode(event)
    if len(value) > avro.MAX_RECORD_BYTES:
        if not isinstance(event, Resync) or len(event.jobs) < 2:
            raise InvalidEvent(_too_large(event, len(value)), "too-large")
        logger.warning(
            "The resync of %r lists %d jobs, too many for one record. It goes as several "
            "incomplete pushes, which release nothing.",
            event.worker,
            len(event.jobs),
        )
        key, partition = event.worker.encode(), partition_of(event.worker, partitions)
        return [(partition, key, push) for push in _incomplete_pushes(event)]
    if isinstance(event, Round):
        return [(partition, None, value) for partition in range(partitions)]
    if isinstance(event, TopologyEvent):
        return [(TOPOLOGY, None, value)]
    return [(partition_of(event.worker, partitions), event.worker.encode(), value)]


def _incomplete_pushes(resync: Resync) -> Iterator[bytes]:
    half = len(resync.jobs) // 2
    for jobs in resync.jobs[:half], resync.jobs[half:]:
        push = replace(resync, complete=False, jobs=jobs)
        value = avro.encode(push)
        if len(value) <= avro.MAX_RECORD_BYTES:
            yield value
        elif len(jobs) > 1:
            yield from _incomplete_pushes(push)
        else:
            raise InvalidEvent(_too_large(push, len(value)), "too-large")


def _too_large(event: Event, size: int) -> str:
    return (
        f"the {TYPE_NAMES[type(event)]} event takes {size:,} bytes, "
        f"and a record holds at most {avro.MAX_RECORD_BYTES:,}"
    )


def decode_batch(batch: Batch, partitions: int, keys: Collection[bytes] | None = None) -> Decoded:
    """Decode a batch. With `keys`, other workers' records are passed over unread."""
    events, rejected = [], []
    for record in batch.records:
        if keys is not None and record.key not in keys and not _is_for_all(record, batch):
            continue
        try:
            event = avro.decode(record.value)
            check_date(event, record.timestamp * 1000)
            _check_place(event, record.key, batch.partition, partitions)
        except InvalidEvent as error:
            rejected.append(_rejection(record, batch.partition, error))
        else:
            events.append((record.offset, event))
    return Decoded(batch.partition, events, rejected, batch.end)


def _is_for_all(record: Record, batch: Batch) -> bool:
    return (
        record.key is None
        or batch.partition == TOPOLOGY
        or (record.value or b"").startswith(avro.headers_of("round"))
    )


def _check_place(event: Event, key: bytes | None, partition: int, partitions: int) -> None:
    worker: str | None = getattr(event, "worker", None)
    if (worker is None and type(event) is not Round) != (partition == TOPOLOGY):
        topic = "events" if partition == TOPOLOGY else "topology"
        raise InvalidEvent(f"{TYPE_NAMES[type(event)]} belongs on the {topic} topic", "wrong-topic")
    if worker is None:
        return
    if key != worker.encode():
        raise InvalidEvent(f"the key is {key!r:.60}, not the worker {worker!r}", "wrong-key")
    if partition != partition_of(worker, partitions):
        raise InvalidEvent(
            f"{worker!r} belongs on partition {partition_of(worker, partitions)}: partition by "
            "Java's murmur2 (for librdkafka, set partitioner=murmur2_random)",
            "wrong-partition",
        )


def _rejection(record: Record, partition: int, error: InvalidEvent) -> Rejected:
    return Rejected(
        "topology" if partition == TOPOLOGY else "events",
        max(partition, 0),
        record.offset,
        error.reason,
        str(error),
        as_datetime(record.timestamp * 1000),
        record.key,
        record.value,
    )
