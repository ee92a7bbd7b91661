"""The outputs on Kafka: a compacted topic for each."""

import asyncio
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from aiokafka import TopicPartition

from resledger.schemas.errors import LedgerError
from resledger.schemas.events import MAX_LONG
from resledger.schemas.position import Position
from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka import topics
from resledger.streams.log.kafka.client import with_deadline
from resledger.streams.log.kafka.errors import Denied, NoTopic
from resledger.streams.log.kafka.reader import KafkaReader
from resledger.streams.log.kafka.writer import KafkaWriter
from resledger.streams.log.protocol import Message, Output

logger = logging.getLogger(__name__)


class KafkaOutputs:
    def __init__(self, address: Kafka, partitions: int, writer: KafkaWriter) -> None:
        self._partitions = partitions
        self._kafka = address
        self._reader = KafkaReader(address)
        self._writer = writer
        self._claims: dict[int, KafkaWriter] = {}

    async def emit(self, output: Output, messages: Sequence[Message]) -> Position:
        return await self._writer.send(self._output_places(output), messages)

    async def claim(self, partition: int) -> None:
        if partition not in self._claims:
            writer = KafkaWriter(self._kafka, self._kafka.topic(f"owner-{partition}"))
            await writer.start()
            self._claims[partition] = writer

    async def drop_claims(self) -> None:
        claims, self._claims = self._claims, {}
        await asyncio.gather(*(writer.stop() for writer in claims.values()))

    async def emit_claimed(
        self, partition: int, outputs: Mapping[Output, Sequence[Message]]
    ) -> bool:
        writer = self._claims.pop(partition)
        try:
            async with writer.transaction():
                for output, messages in outputs.items():
                    await writer.send(self._output_places(output), messages)
            self._claims[partition] = writer
        except Denied:
            raise
        except LedgerError as error:
            logger.warning("The rows of partition %d were not published: %s.", partition, error)
        finally:
            if partition not in self._claims:
                await writer.stop()
        return partition in self._claims

    async def read_output(
        self, output: Output, partitions: Iterable[int] | None = None
    ) -> dict[bytes, bytes]:
        everything = dict.fromkeys(partitions or range(self._partitions), range(MAX_LONG))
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
        try:
            return await self._read_spans(output, spans)
        except NoTopic:  # No worker has run yet.
            return {}
        except Denied:
            if output not in ("checkpoints", "milestones"):  # Which only shorten a replay.
                raise
            return {}

    async def _read_spans(self, output: Output, spans: Mapping[int, range]) -> dict[bytes, bytes]:
        places = {p: place for p, place in self._output_places(output).items() if p in spans}
        (ends,) = await self._reader.bounds(places, "committed")
        start = {partition: span.start for partition, span in spans.items()}
        end = {partition: min(span.stop, ends[partition]) for partition, span in spans.items()}
        latest = {}
        async with aclosing(self._reader.read(places, start, end)) as batches:
            async for batch in batches:
                latest.update({record.key: record.value for record in batch.records})
        return {key: value for key, value in latest.items() if key and value}

    def _output_places(self, output: Output) -> dict[int, Any]:
        return {p: TopicPartition(self._kafka.topic(output), p) for p in range(self._partitions)}
