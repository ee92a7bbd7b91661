"""The log on Kafka: the topics NAMESPACE.events and NAMESPACE.topology."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any, Final

from aiokafka import TopicPartition

from resledger.schemas.errors import BadInput, Unavailable
from resledger.schemas.position import TOPOLOGY, Position
from resledger.streams.log.address import Kafka, LogAddress
from resledger.streams.log.kafka.admin import admin_client, delete_records
from resledger.streams.log.kafka.client import with_deadline
from resledger.streams.log.kafka.reader import KafkaReader
from resledger.streams.log.kafka.security import setting
from resledger.streams.log.kafka.writer import KafkaWriter
from resledger.streams.log.protocol import Message, RecordBatch

_TRANSACTION_SECONDS: Final = 10


class KafkaLog:
    def __init__(self, address: Kafka, partitions: int, writer: KafkaWriter) -> None:
        self.address: LogAddress = address
        self.partitions = partitions
        self._kafka = address
        self._reader = KafkaReader(address)
        self._writer = writer

    async def ends(self) -> Position:
        """Fails if an open transaction hides records, as an answer would silently lack them."""
        seconds, began = _transaction_seconds(), time.monotonic()
        stored, readable = await self.extent()
        while held := [
            partition for partition in stored if readable[partition] < stored[partition]
        ]:
            if time.monotonic() - began >= seconds:
                topic, number = self._places(held)[held[0]]
                count = sum(stored[p] - readable[p] for p in held)
                raise Unavailable(
                    f"an open transaction holds back {count:,} "
                    f"of the log's records, from offset {readable[held[0]]} of partition {number} "
                    f"of {topic}, and did not end in {seconds} s. Try again once its producer "
                    "commits or times out, or find it with kafka-transactions.sh"
                )
            await asyncio.sleep(0.25)
            _, readable = await self.extent()
        return readable

    async def extent(self) -> tuple[Position, Position]:
        places = self._places([*range(self.partitions), TOPOLOGY])
        stored, readable = await self._reader.bounds(places, "stored", "committed")
        return stored, readable

    async def starts(self) -> Position:
        (first,) = await self._reader.bounds(
            self._places([*range(self.partitions), TOPOLOGY]), "first"
        )
        return first

    async def trim(self, partition: int, offset: int) -> None:
        async with with_deadline(self._kafka, "Delete"), admin_client(self._kafka) as admin:
            await delete_records(admin, self._places([partition])[partition], offset)

    async def shrink(self) -> None:
        """The brokers delete the segments that trimming has emptied."""

    async def appended_since(self, partitions: Iterable[int], ms: int) -> Position:
        (found,) = await self._reader.bounds(self._places(partitions), ms)
        return Position({partition: offset for partition, offset in found.items() if offset >= 0})

    def read(
        self, start: Mapping[int, int], end: Mapping[int, int] | None = None
    ) -> AsyncGenerator[RecordBatch, None]:
        return self._reader.read(self._places(start), start, end)

    async def append(self, messages: Sequence[Message]) -> Position:
        return await self._writer.send(self._places({message[0] for message in messages}), messages)

    def _places(self, partitions: Iterable[int]) -> dict[int, Any]:
        events, topology = self._kafka.topic("events"), self._kafka.topic("topology")
        return {
            p: TopicPartition(topology, 0) if p == TOPOLOGY else TopicPartition(events, p)
            for p in partitions
        }


def _transaction_seconds() -> int:
    text = setting("TRANSACTION_WAIT") or str(_TRANSACTION_SECONDS)
    if not text.isdecimal() or len(text) > 9:
        raise BadInput("RESLEDGER_KAFKA_TRANSACTION_WAIT must be a whole number of seconds")
    return int(text)
