"""The log on Kafka: the topics NAMESPACE.events and NAMESPACE.topology."""

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any

from aiokafka import TopicPartition

from resledger.schemas.position import TOPOLOGY, Position
from resledger.streams.log.address import Kafka, LogAddress
from resledger.streams.log.kafka.reader import KafkaReader
from resledger.streams.log.kafka.writer import KafkaWriter
from resledger.streams.log.protocol import Message, RecordBatch


class KafkaLog:
    def __init__(self, address: Kafka, partitions: int, writer: KafkaWriter) -> None:
        self.address: LogAddress = address
        self.partitions = partitions
        self._kafka = address
        self._reader = KafkaReader(address)
        self._writer = writer

    async def ends(self) -> Position:
        return await self._reader.ends(self._places([*range(self.partitions), TOPOLOGY]))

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
