"""Reading partitions of any topic, in no consumer group."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Final

from aiokafka.consumer.fetcher import FetchResult
from aiokafka.errors import OffsetOutOfRangeError

from resledger.schemas.errors import Unreachable
from resledger.schemas.position import Position
from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka.admin import Bound, admin_client, offsets
from resledger.streams.log.kafka.client import (
    DEADLINE_SECONDS,
    connections,
    open_consumer,
    plain_errors,
    with_deadline,
)
from resledger.streams.log.protocol import RecordBatch, RecordsGone

_BATCH_RECORDS: Final = 2000


class _Fetched(OrderedDict[Any, Any]):
    """Makes one consumer give its parser's own records.

    aiokafka would copy each into a ConsumerRecord, which takes longer than parsing it. This
    replaces private parts of aiokafka, whose minor version is pinned.
    """

    def __setitem__(self, place: Any, fetched: Any) -> None:
        if isinstance(fetched, FetchResult):
            fetched._partition_records._consumer_record = lambda _, record: record
        super().__setitem__(place, fetched)


class KafkaReader:
    """`places` maps our numbers for partitions to Kafka's topic and partition."""

    def __init__(self, address: Kafka) -> None:
        self._address = address

    async def bounds(self, places: Mapping[int, Any], *wanted: Bound | int) -> list[Position]:
        """Asked for in this order. "committed" stops at the first open transaction."""
        async with with_deadline(self._address), admin_client(self._address) as admin:
            return [Position(await offsets(admin, places, bound)) for bound in wanted]

    async def read(
        self, places: Mapping[int, Any], start: Mapping[int, int], end: Mapping[int, int] | None
    ) -> AsyncGenerator[RecordBatch, None]:
        reached = {p: offset for p, offset in start.items() if end is None or offset < end[p]}
        if not reached:
            return
        # An offset that is gone is an error, rather than a silent jump.
        options = {"auto_offset_reset": "none", "isolation_level": "read_committed"}
        async with open_consumer(self._address, **options) as consumer:
            consumer._fetcher._records = _Fetched()
            consumer.assign([places[partition] for partition in reached])
            for partition, offset in reached.items():
                consumer.seek(places[partition], offset)
            clock = asyncio.get_running_loop().time
            progressed_at = clock()
            while reached:
                fetched = await self._fetch(consumer)
                for partition in list(reached):
                    place = places[partition]
                    records, offset = fetched.get(place, []), await consumer.position(place)
                    if offset == reached[partition]:
                        continue
                    reached[partition] = offset
                    if end is not None and offset >= end[partition]:
                        offset = end[partition]
                        records = [record for record in records if record.offset < offset]
                        consumer.pause(place)
                        del reached[partition]
                    yield RecordBatch(partition, records, offset)
                    progressed_at = clock()
                if end is not None and clock() - progressed_at > DEADLINE_SECONDS:
                    raise Unreachable(f"{self._address} sent nothing for {DEADLINE_SECONDS} s")

    async def _fetch(self, consumer: Any) -> Any:
        with plain_errors(self._address, "Read"):
            try:
                return await consumer.getmany(timeout_ms=500, max_records=_BATCH_RECORDS)
            except OffsetOutOfRangeError as error:
                (place, offset), *_ = error.args[0].items()
        # A broker that wakes from a pause says the same of all that was written meanwhile.
        first, end = await self.bounds({0: place}, "first", "stored")
        if first[0] <= offset <= end[0]:
            await connections(consumer).force_metadata_update()
            return {}
        raise RecordsGone(
            f"{place.topic} no longer has offset {offset} of partition {place.partition}: "
            "records were deleted or expired, or the topic was created again. "
            "No right answer can be derived without them: restore the log from a backup"
        )
