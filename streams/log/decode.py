"""The path of every record that is read: decoded or rejected, and then folded."""

from collections.abc import Container

from resledger.schemas import avro, bulk_decode
from resledger.schemas.batch import EventBatch
from resledger.schemas.errors import InvalidEvent
from resledger.schemas.events import (
    TYPE_NAMES,
    Event,
    Round,
    check_date,
)
from resledger.schemas.partitioning import partition_of
from resledger.schemas.position import TOPOLOGY
from resledger.schemas.rows import Rejected
from resledger.schemas.times import as_datetime
from resledger.streams.log import schema_registry
from resledger.streams.log.protocol import Log, Record, RecordBatch


async def decode(
    batch: RecordBatch, log: Log, keys: Container[bytes] | None = None, bulk: bool = False
) -> EventBatch:
    """Decode a batch, asking the Schema Registry for whatever it needs."""
    try:
        return decode_batch(batch, log.partitions, keys, bulk)
    except schema_registry.SchemaNeeded:
        known = await schema_registry.look_up(log, batch.records)
        return decode_batch(batch, log.partitions, keys, bulk, known)


def decode_batch(
    batch: RecordBatch,
    partitions: int,
    keys: Container[bytes] | None = None,
    bulk: bool = False,
    known: schema_registry.Known | None = None,
) -> EventBatch:
    """With `keys`, other workers' records are passed over unread. `bulk` changes only the speed."""
    partition, events, rejected, records = batch.partition, [], [], batch.records
    if partition == TOPOLOGY:
        records = [record for record in records if not schema_registry.is_mark(record)]
    elif keys is not None:
        records = _only(batch, keys, known)
    ready: list[Event | None] = [None] * len(records)
    if bulk:
        ready = bulk_decode.decode_many([_unframed(record, known) for record in records])
    for record, event in zip(records, ready):
        try:
            if event is None:
                event = avro.decode(schema_registry.unframed(record, known))
            if event.at // 1000 > record.timestamp:  # Seldom, and the call is dear.
                check_date(event, record.timestamp * 1000)
            _check_place(event, record.key, partition, partitions)
        except InvalidEvent as error:
            rejected.append(_rejection(record, partition, error))
        else:
            events.append((record.offset, event))
    return EventBatch(partition, events, rejected, batch.end)


def _only(
    batch: RecordBatch, keys: Container[bytes], known: schema_registry.Known | None
) -> list[Record]:
    rounds = avro.headers_of("round")
    return [
        record
        for record in batch.records
        if record.key is None or record.key in keys or _unframed(record, known).startswith(rounds)
    ]


def _unframed(record: Record, known: schema_registry.Known | None) -> bytes:
    """Empty if it cannot be an event."""
    value: bytes = record.value or b""
    if len(value) > 1 and value[0] == 0xC3 and value[1] == 1:  # Single-object encoding.
        return value
    try:
        return schema_registry.unframed(record, known)
    except InvalidEvent:
        return b""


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
