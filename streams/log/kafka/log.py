"""The log on Kafka: the topics NAMESPACE.events and NAMESPACE.topology."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, Final

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from resledger.projections.ledger import TOPOLOGY
from resledger.schemas.errors import LedgerError, Unreachable
from resledger.schemas.events import MAX_LONG
from resledger.schemas.position import Position
from resledger.streams.log.address import Kafka, LogAddress
from resledger.streams.log.kafka import topics
from resledger.streams.log.kafka.client import (
    DEADLINE_SECONDS,
    client_options,
    plain_errors,
    with_deadline,
)
from resledger.streams.log.kafka.writer import KafkaWriter
from resledger.streams.log.protocol import Message, Output, RecordBatch

logger = logging.getLogger(__name__)

_BATCH_RECORDS: Final = 2000


class _NoTopic(LedgerError):
    pass


class KafkaLog:
    def __init__(self, address: Kafka, partitions: int) -> None:
        self.address: LogAddress = address
        self.partitions = partitions
        self._kafka = address
        self._writer: KafkaWriter
        self._claims: dict[int, KafkaWriter] = {}

    async def start_writing(self) -> None:
        self._writer = KafkaWriter(self._kafka)
        await self._writer.start()

    async def close(self) -> None:
        await self.drop_claims()
        if hasattr(self, "_writer"):
            await self._writer.stop()

    async def drop_claims(self) -> None:
        claims, self._claims = self._claims, {}
        await asyncio.gather(*(writer.stop() for writer in claims.values()))

    async def ends(self) -> Position:
        return await self._ends(self._places([*range(self.partitions), TOPOLOGY]))

    def read(
        self, start: Mapping[int, int], end: Mapping[int, int] | None = None
    ) -> AsyncGenerator[RecordBatch, None]:
        return self._read(self._places(start), start, end)

    async def append(self, messages: Sequence[Message]) -> Position:
        return await self._writer.send(self._places({message[0] for message in messages}), messages)

    async def emit(self, output: Output, messages: Sequence[Message]) -> Position:
        return await self._writer.send(self._output_places(output), messages)

    async def claim(self, partition: int) -> None:
        if partition not in self._claims:
            writer = KafkaWriter(self._kafka, self._kafka.topic(f"owner-{partition}"))
            await writer.start()
            self._claims[partition] = writer

    async def emit_claimed(
        self, partition: int, outputs: Mapping[Output, Sequence[Message]]
    ) -> bool:
        writer = self._claims.pop(partition)
        try:
            async with writer.transaction():
                for output, messages in outputs.items():
                    await writer.send(self._output_places(output), messages)
            self._claims[partition] = writer
        except LedgerError as error:
            logger.warning("The rows of partition %d were not published: %s.", partition, error)
        finally:
            if partition not in self._claims:
                await writer.stop()
        return partition in self._claims

    async def read_output(
        self, output: Output, partitions: Iterable[int] | None = None
    ) -> dict[bytes, bytes]:
        everything = dict.fromkeys(partitions or range(self.partitions), range(MAX_LONG))
        return await self._latest_values(output, everything)

    async def look_up(
        self, output: Output, wanted: Mapping[int, tuple[Sequence[bytes], int]]
    ) -> dict[bytes, bytes]:
        spans = {p: range(max(0, end - len(keys)), end) for p, (keys, end) in wanted.items()}
        return await self._latest_values(output, spans)

    async def discard(self, outputs: Sequence[Output]) -> None:
        async with with_deadline(self._kafka):
            await topics.recreate(self._kafka, outputs)

    async def _latest_values(
        self, output: Output, spans: Mapping[int, range]
    ) -> dict[bytes, bytes]:
        places = {p: place for p, place in self._output_places(output).items() if p in spans}
        try:
            ends = await self._ends(places)
        except _NoTopic:  # No worker has run yet.
            return {}
        start = {partition: span.start for partition, span in spans.items()}
        end = {partition: min(span.stop, ends[partition]) for partition, span in spans.items()}
        latest = {}
        async with aclosing(self._read(places, start, end)) as batches:
            async for batch in batches:
                latest.update({record.key: record.value for record in batch.records})
        return {key: value for key, value in latest.items() if key and value}

    def _places(self, partitions: Iterable[int]) -> dict[int, Any]:
        events, topology = self._kafka.topic("events"), self._kafka.topic("topology")
        return {
            p: TopicPartition(topology, 0) if p == TOPOLOGY else TopicPartition(events, p)
            for p in partitions
        }

    def _output_places(self, output: Output) -> dict[int, Any]:
        return {p: TopicPartition(self._kafka.topic(output), p) for p in range(self.partitions)}

    @asynccontextmanager
    async def _consumer(self) -> AsyncIterator[Any]:
        # In no group, and an offset that is gone is an error rather than a silent jump.
        consumer = AIOKafkaConsumer(
            **client_options(self._kafka),
            auto_offset_reset="none",
            enable_auto_commit=False,
            isolation_level="read_committed",
        )
        with plain_errors(self._kafka):
            try:
                await consumer.start()
                yield consumer
            finally:
                await consumer.stop()

    async def _ends(self, places: Mapping[int, Any]) -> Position:
        async with self._consumer() as consumer, with_deadline(self._kafka):
            topics = await consumer.topics()
            if missing := {place.topic for place in places.values()} - topics:
                raise _NoTopic(f"{missing.pop()} does not exist")
            ends = await consumer.end_offsets(list(places.values()))
        return Position({partition: ends[place] for partition, place in places.items()})

    async def _read(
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
                    raise Unreachable(f"{self._kafka} sent nothing for {DEADLINE_SECONDS} s")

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


@asynccontextmanager
async def open_kafka(
    address: Kafka, write: bool, partitions: int | None
) -> AsyncIterator[KafkaLog]:
    async with with_deadline(address):
        if write:
            count = await topics.prepare(address, partitions)
        else:
            count = await topics.count_partitions(address)
    log = KafkaLog(address, count)
    try:
        if write:
            await log.start_writing()
        yield log
    finally:
        await log.close()
