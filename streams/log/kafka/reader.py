"""Reading partitions of any topic, in no consumer group."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Final

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import OffsetOutOfRangeError

from resledger.schemas.errors import LedgerError, Unreachable
from resledger.schemas.position import Position
from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka.client import (
    DEADLINE_SECONDS,
    client_options,
    plain_errors,
    with_deadline,
)
from resledger.streams.log.protocol import RecordBatch

_BATCH_RECORDS: Final = 2000


class NoTopic(LedgerError):
    pass


class KafkaReader:
    """`places` maps our numbers for partitions to Kafka's topic and partition."""

    def __init__(self, address: Kafka) -> None:
        self._address = address

    async def ends(self, places: Mapping[int, Any]) -> Position:
        async with self._consumer() as consumer, with_deadline(self._address):
            topics = await consumer.topics()
            if missing := {place.topic for place in places.values()} - topics:
                raise NoTopic(f"{missing.pop()} does not exist")
            ends = await consumer.end_offsets(list(places.values()))
        return Position({partition: ends[place] for partition, place in places.items()})

    async def read(
        self, places: Mapping[int, Any], start: Mapping[int, int], end: Mapping[int, int] | None
    ) -> AsyncGenerator[RecordBatch, None]:
        reached = {p: offset for p, offset in start.items() if end is None or offset < end[p]}
        if not reached:
            return
        async with self._consumer() as consumer:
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

    @asynccontextmanager
    async def _consumer(self) -> AsyncIterator[Any]:
        # In no group, and an offset that is gone is an error rather than a silent jump.
        consumer = AIOKafkaConsumer(
            **client_options(self._address),
            auto_offset_reset="none",
            enable_auto_commit=False,
            isolation_level="read_committed",
        )
        with plain_errors(self._address):
            try:
                await consumer.start()
                yield consumer
            finally:
                await consumer.stop()

    async def _fetch(self, consumer: Any) -> Any:
        try:
            return await consumer.getmany(timeout_ms=500, max_records=_BATCH_RECORDS)
        except OffsetOutOfRangeError as error:
            (place, offset), *_ = error.args[0].items()
            raise LedgerError(
                f"{place.topic} no longer has offset {offset} of partition {place.partition}: "
                "records were deleted or expired, or the topic was created again. "
                "No right answer can be derived without them: restore the log from a backup"
            ) from None
