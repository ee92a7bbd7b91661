"""Opening a Kafka namespace."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from resledger.streams.log.address import Kafka
from resledger.streams.log.archive.log import WholeLog
from resledger.streams.log.kafka import topics
from resledger.streams.log.kafka.client import with_deadline
from resledger.streams.log.kafka.log import KafkaLog
from resledger.streams.log.kafka.outputs import KafkaOutputs
from resledger.streams.log.kafka.writer import KafkaWriter
from resledger.streams.log.protocol import Storage


@asynccontextmanager
async def open_kafka(address: Kafka, write: bool, partitions: int | None) -> AsyncIterator[Storage]:
    async with with_deadline(address):
        if write:
            count = await topics.prepare(address, partitions)
        else:
            count = await topics.count_partitions(address)
    writer = KafkaWriter(address)
    outputs = KafkaOutputs(address, count, writer)
    try:
        if write:
            await writer.start()
        yield Storage(WholeLog(KafkaLog(address, count, writer)), outputs)
    finally:
        await outputs.drop_claims()
        await writer.stop()
