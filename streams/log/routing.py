"""From events to log records: where each one goes."""

import logging
from collections.abc import Iterator, Sequence
from typing import Final

from msgspec.structs import replace

from resledger.schemas import avro
from resledger.schemas.bulk_encode import encode_many
from resledger.schemas.errors import InvalidEvent
from resledger.schemas.events import (
    TYPE_NAMES,
    Event,
    Resync,
    Round,
    Rusage,
    is_of_worker,
)
from resledger.schemas.partitioning import partition_of
from resledger.schemas.position import TOPOLOGY
from resledger.streams.log.protocol import Message

logger = logging.getLogger(__name__)

EVENTS_AT_A_TIME: Final = 1000


def to_messages(event: Event, partitions: int) -> list[Message]:
    """Check an event and address it. A round, or a very long push or tick, is several messages."""
    return _addressed(event, avro.encode(event), partitions)


def each_to_messages(events: Sequence[Event], partitions: int) -> Iterator[list[Message]]:
    """`to_messages` of each in turn, and quicker for many."""
    for start in range(0, len(events), EVENTS_AT_A_TIME):
        some = events[start : start + EVENTS_AT_A_TIME]
        for event, value in zip(some, encode_many(some)):
            yield _addressed(event, value or avro.encode(event), partitions)


def _addressed(event: Event, value: bytes, partitions: int) -> list[Message]:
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
    if is_of_worker(event):
        return [(partition_of(event.worker, partitions), event.worker.encode(), value)]
    if type(event) is Round:
        return [(partition, None, value) for partition in range(partitions)]
    return [(TOPOLOGY, None, value)]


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
