"""Writing to Kafka: in order, acknowledged, and for a partition's rows by one owner only."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaProducer

from resledger.schemas.position import Position
from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka.client import client_options, stop_client, with_deadline
from resledger.streams.log.kafka.topics import MAX_OUTPUT_BYTES
from resledger.streams.log.protocol import Message


class KafkaWriter:
    """An idempotent producer. With a `claim`, starting it fences any earlier one of that name."""

    def __init__(self, address: Kafka, claim: str | None = None) -> None:
        self._address = address
        self._sending = asyncio.Lock()  # Keeps concurrent callers' messages in call order.
        self._producer = AIOKafkaProducer(
            **client_options(address),
            enable_idempotence=True,
            transactional_id=claim,
            compression_type="lz4",
            max_batch_size=256 << 10,
            max_request_size=MAX_OUTPUT_BYTES,
        )

    async def start(self) -> None:
        try:
            async with with_deadline(self._address):
                await self._producer.start()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        await stop_client(self._producer)  # Callers have awaited their writes.

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        """After a failure the writer is of no more use. The next claim aborts what it began."""
        async with with_deadline(self._address):
            await self._producer.begin_transaction()
            yield
            await self._producer.commit_transaction()

    async def send(self, places: Mapping[int, Any], messages: Sequence[Message]) -> Position:
        by_partition = defaultdict(list)
        for message in messages:
            by_partition[message[0]].append(message)
        async with with_deadline(self._address, "A write may or may not have been stored"):
            async with self._sending:
                receipts = {
                    partition: await self._enqueue(places[partition], some)
                    for partition, some in by_partition.items()
                }
            await asyncio.gather(*(one for some in receipts.values() for one in some))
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
