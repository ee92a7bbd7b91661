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
    Rusage,
    TopologyEvent,
    check_date,
)
from resledger.schemas.rows import Rejected
from resledger.schemas.times import as_datetime
from resledger.streams import registry
from resledger.streams.log import Batch, Message, Record

logger = logging.getLogger(__name__)


class Decoded(NamedTuple):
    """A stretch of one partition: its events with their offsets, and what was not an event."""

    partition: int
    events: list[tuple[int, Event]]
    rejected: list[Rejected]
    end: int


@lru_cache(maxsize=1 << 17)
def partition_of(worker: str, partitions: int) -> int:
    """Where Java's default partitioner puts this key."""
    if partitions == 1:
        return 0
    from aiokafka.partitioner import murmur2

    return int(murmur2(worker.encode()) & 0x7FFFFFFF) % partitions


def to_messages(event: Event, partitions: int) -> list[Message]:
    """Check an event and address it. A round, or a very long push or tick, is several messages."""
    value = avro.encode(event)
    if len(value) > avro.MAX_RECORD_BYTES:
        if not isinstance(event, Resync | Rusage):
            raise _too_large(event, len(value))
        key, partition = event.worker.encode(), partition_of(event.worker, partitions)
        messages: list[Message] = [(partition, key, part) for part in _in_parts(event)]
        if isinstance(event, Resync):
            logger.warning(
                "The resync of %r lists %d jobs, too many for one record. It goes as several "
                "incomplete pushes, which release nothing.",
                *(event.worker, len(event.jobs)),
            )
        return messages
    if isinstance(event, Round):
        return [(partition, None, value) for partition in range(partitions)]
    if isinstance(event, TopologyEvent):
        return [(TOPOLOGY, None, value)]
    return [(partition_of(event.worker, partitions), event.worker.encode(), value)]


def _in_parts(event: Resync | Rusage) -> Iterator[bytes]:
    if len(value := avro.encode(event)) <= avro.MAX_RECORD_BYTES:
        yield value
    elif isinstance(event, Resync) and (half := len(event.jobs) // 2):
        for jobs in event.jobs[:half], event.jobs[half:]:
            yield from _in_parts(replace(event, complete=False, jobs=jobs))
    elif isinstance(event, Rusage):
        for resource, samples in event.usage.items():
            pairs = list(samples.items())
            for some in pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]:
                yield from _in_parts(replace(event, usage={resource: dict(some)}))
    else:
        raise _too_large(event, len(value))


def _too_large(event: Event, size: int) -> InvalidEvent:
    return InvalidEvent(
        f"the {TYPE_NAMES[type(event)]} event takes {size:,} bytes, "
        f"and a record holds at most {avro.MAX_RECORD_BYTES:,}",
        "too-large",
    )


async def decode(batch: Batch, partitions: int, keys: Collection[bytes] | None = None) -> Decoded:
    """Decode a batch, asking the Schema Registry for whatever it needs."""
    while True:
        try:
            return decode_batch(batch, partitions, keys)
        except registry.SchemaNeeded as needed:
            await registry.look_up(needed.schema_id)


def decode_batch(batch: Batch, partitions: int, keys: Collection[bytes] | None = None) -> Decoded:
    """With `keys`, other workers' records are passed over unread."""
    events, rejected = [], []
    partition, rounds = batch.partition, avro.headers_of("round")
    for record in batch.records:
        key, value = record.key, record.value
        try:
            if value and value[0] == 0:
                value = registry.unframed(value)
            others = keys is not None and key is not None and key not in keys
            if others and partition != TOPOLOGY and not (value and value.startswith(rounds)):
                continue
            event = avro.decode(value)
            check_date(event, record.timestamp * 1000)
            _check_place(event, key, partition, partitions)
        except InvalidEvent as error:
            rejected.append(_rejection(record, partition, error))
        else:
            events.append((record.offset, event))
    return Decoded(partition, events, rejected, batch.end)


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
