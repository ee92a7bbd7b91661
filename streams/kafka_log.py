"""The log on Kafka: the topics NAMESPACE.events and NAMESPACE.topology."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, Final

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from resledger.projections.ledger import TOPOLOGY
from resledger.schemas.errors import LedgerError
from resledger.streams import kafka_topics
from resledger.streams.address import Kafka, LogAddress
from resledger.streams.kafka_client import client_options, plain_errors
from resledger.streams.log import Batch, Message, Output
from resledger.streams.position import Position

_BATCH_RECORDS: Final = 2000
_PATIENCE_SECONDS: Final = 60  # aiokafka retries for ever, and someone should hear of that.


class KafkaLog:
    def __init__(self, address: Kafka, partitions: int, producer: Any) -> None:
        self.address: LogAddress = address
        self.partitions = partitions
        self._kafka = address
        self._producer = producer
        self._sending = asyncio.Lock()  # Keeps concurrent callers' messages in call order.

    async def ends(self) -> Position:
        return await self._ends(self._places([*range(self.partitions), TOPOLOGY]))

    def read(
        self, start: Mapping[int, int], end: Mapping[int, int] | None = None
    ) -> AsyncGenerator[Batch, None]:
        return self._read(self._places(start), start, end)

    async def append(self, messages: Sequence[Message]) -> Position:
        return await self._send(self._places({message[0] for message in messages}), messages)

    async def emit(self, output: Output, messages: Sequence[Message]) -> None:
        await self._send(self._output_places(output), messages)

    async def read_output(self, output: Output) -> dict[bytes, bytes]:
        places = self._output_places(output)
        ends = await self._ends(places)
        latest = {}
        async with aclosing(self._read(places, dict.fromkeys(places, 0), ends)) as batches:
            async for batch in batches:
                latest.update({record.key: record.value for record in batch.records})
        return {key: value for key, value in latest.items() if key and value}

    async def discard(self, outputs: Sequence[Output]) -> None:
        await kafka_topics.recreate(self._kafka, outputs)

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
        async with self._consumer() as consumer:
            await consumer.topics()
            ends = await consumer.end_offsets(list(places.values()))
        return Position({partition: ends[place] for partition, place in places.items()})

    async def _read(
        self, places: Mapping[int, Any], start: Mapping[int, int], end: Mapping[int, int] | None
    ) -> AsyncGenerator[Batch, None]:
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
                    yield Batch(partition, records, offset)
                    progressed_at = clock()
                if end is not None and clock() - progressed_at > _PATIENCE_SECONDS:
                    raise LedgerError(f"{self._kafka} sent nothing for {_PATIENCE_SECONDS} s")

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

    async def _send(self, places: Mapping[int, Any], messages: Sequence[Message]) -> Position:
        by_partition = defaultdict(list)
        for message in messages:
            by_partition[message[0]].append(message)
        try:
            with plain_errors(self._kafka):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    async with self._sending:
                        receipts = {
                            partition: await self._enqueue(places[partition], some)
                            for partition, some in by_partition.items()
                        }
                    await asyncio.gather(*(one for some in receipts.values() for one in some))
        except TimeoutError:
            raise LedgerError(
                f"{self._kafka} did not acknowledge a write within {_PATIENCE_SECONDS} s. "
                "It may or may not have been stored"
            ) from None
        return Position({p: some[-1].result().offset + 1 for p, some in receipts.items()})

    async def _enqueue(self, place: Any, messages: Sequence[Message]) -> list[asyncio.Future[Any]]:
        """Hand messages to the producer, and return a receipt for each Kafka batch."""
        receipts = []
        batch = self._producer.create_batch()
        for _, key, value in messages[:-1]:
            if batch.append(key=key, value=value, timestamp=None) is None:
                receipts.append(await self._send_batch(batch, place))
                batch = self._producer.create_batch()
                batch.append(key=key, value=value, timestamp=None)
        if batch.record_count():
            receipts.append(await self._send_batch(batch, place))
        # The last goes singly, because its receipt then has its own offset, and because
        # concurrent callers with one event each can then share a batch.
        _, key, value = messages[-1]
        receipts.append(await self._producer.send(place.topic, value, key, place.partition))
        return receipts

    async def _send_batch(self, batch: Any, place: Any) -> Any:
        return await self._producer.send_batch(batch, place.topic, partition=place.partition)


@asynccontextmanager
async def open_kafka(
    address: Kafka, write: bool, partitions: int | None
) -> AsyncIterator[KafkaLog]:
    with plain_errors(address):
        if not write:
            yield KafkaLog(address, await kafka_topics.count_partitions(address), None)
            return
        count = await kafka_topics.prepare(address, partitions)
        producer = AIOKafkaProducer(
            **client_options(address),
            enable_idempotence=True,
            compression_type="lz4",
            max_batch_size=256 << 10,
            max_request_size=kafka_topics.MAX_OUTPUT_BYTES,
        )
        try:
            await producer.start()
            yield KafkaLog(address, count, producer)
        finally:
            # Callers have awaited their writes, so this waits only if the broker is gone.
            with suppress(TimeoutError):
                await asyncio.wait_for(producer.stop(), 5)
