"""Writing to Kafka: in order, acknowledged, and for a partition's rows by one owner only."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, Final

from aiokafka import AIOKafkaProducer
from aiokafka.errors import (
    KafkaError,
    MessageSizeTooLargeError,
    OutOfOrderSequenceNumber,
    RecordListTooLargeError,
)

from resledger.schemas.errors import LedgerError, Unreachable
from resledger.schemas.position import Position
from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka.client import (
    DEADLINE_SECONDS,
    ignore_failure,
    new_client,
    plain_errors,
    retrying,
    with_deadline,
)
from resledger.streams.log.kafka.errors import NoTopic, Refused, TooLarge
from resledger.streams.log.kafka.settings import MAX_OUTPUT_BYTES
from resledger.streams.log.protocol import Message

_BATCH_BYTES: Final = 256 << 10

_Receipt = tuple[asyncio.Future[Any], int]  # For a batch's first record, and how many it has.


class _Write:
    """One call's messages, and how far they have got."""

    def __init__(self, places: Mapping[int, Any], messages: Sequence[Message]) -> None:
        self.request = places, list(messages)
        self.places = places
        self.unstored: dict[int, list[Message]] = defaultdict(list)
        self.position = Position()
        self.task: asyncio.Task[None] | None = None
        for message in messages:
            self.unstored[message[0]].append(message)


class KafkaWriter:
    """An idempotent producer. With a `claim`, starting it fences any earlier one of that name."""

    def __init__(self, address: Kafka, claim: str | None = None) -> None:
        self._address = address
        self._claim = claim
        self._sending = asyncio.Lock()  # Keeps concurrent callers' messages in call order.
        self._producer: Any = None
        self._spoiled = False  # A refused batch leaves a gap in the producer's sequence numbers.
        self._tasks: set[asyncio.Task[None]] = set()
        self._failed: _Write | None = None

    async def start(self) -> None:
        async with with_deadline(self._address, "Write"):
            await self._start_producer()

    async def stop(self) -> None:
        """Give up whatever is unsent."""
        for task in self._tasks:
            task.cancel()
        await self._stop_producer()

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        """After a failure the writer is of no more use. The next claim aborts what it began."""
        async with with_deadline(self._address, "Write"):
            await self._producer.begin_transaction()
            yield
            await self._producer.commit_transaction()

    async def send(self, places: Mapping[int, Any], messages: Sequence[Message]) -> Position:
        """If this fails, the same call again finishes that write, and stores nothing twice."""
        write = _Write(places, messages)
        if self._failed and self._failed.request == write.request:
            write, self._failed = self._failed, None
        if not write.task or write.task.done():
            write.task = asyncio.create_task(self._store(write))
            self._tasks.add(write.task)
            write.task.add_done_callback(self._tasks.discard)
            write.task.add_done_callback(ignore_failure)
        try:
            await asyncio.wait([write.task], timeout=DEADLINE_SECONDS)
            if not write.task.done() or write.task.cancelled():
                raise await self._overdue(write)
            write.task.result()
        except BaseException:
            self._failed = write
            raise
        return write.position

    async def _overdue(self, write: _Write) -> LedgerError:
        topics = {write.places[p].topic for p, some in write.unstored.items() if some}
        with suppress(KafkaError):
            reply = self._producer and await self._producer.client.describe(topics)
            for _, topic, *_, partitions in reply.topics if reply else ():
                if not partitions:
                    await self.stop()
                    return NoTopic(f"{topic} was deleted, or this user may no longer see it")
        return Unreachable(
            f"{self._address} did not acknowledge a write in {DEADLINE_SECONDS} s: check that "
            "enough of its brokers are running. The write may or may not have been stored"
        )

    async def _store(self, write: _Write) -> None:
        receipts: dict[int, _Receipt] = {}

        async def enqueue(partition: int) -> None:
            with self._noting_refusal(write.places[partition].topic):
                receipts[partition] = await self._enqueue(write, partition)

        async def confirm(partition: int) -> None:
            with self._noting_refusal(write.places[partition].topic):
                await _confirm(write, partition, receipts[partition])

        with plain_errors(self._address, "Write"):
            async with self._sending:
                if not self._claim and (self._spoiled or not self._producer):
                    await self._replace_producer()
                failures = await _failures(enqueue(p) for p, some in write.unstored.items() if some)
            if failures := failures + await _failures(map(confirm, receipts)):
                raise failures[0]

    async def _enqueue(self, write: _Write, partition: int) -> _Receipt:
        """Store a partition's batches but the last, and hand that one to the producer."""
        (topic, number), messages = write.places[partition], write.unstored[partition]
        if len(messages) == 1:  # Concurrent callers with one event each can then share a batch.
            _, key, value = messages[0]
            return await retrying(partial(self._producer.send, topic, value, key, number)), 1
        receipt = None
        for batch in self._batches(list(messages)):
            if receipt:  # First, or a refusal could leave a gap among this call's records.
                await _confirm(write, partition, receipt)
            count = batch.record_count()
            send = partial(self._producer.send_batch, batch, topic, partition=number)
            receipt = await retrying(send), count
        assert receipt
        return receipt

    def _batches(self, messages: Sequence[Message]) -> Iterator[Any]:
        batch = self._producer.create_batch()
        for _, key, value in messages:
            if batch.append(key=key, value=value, timestamp=None) is None:
                yield batch
                batch = self._producer.create_batch()
                batch.append(key=key, value=value, timestamp=None)
        yield batch

    @contextmanager
    def _noting_refusal(self, topic: str) -> Iterator[None]:
        try:
            yield
        except KafkaError as error:
            self._spoiled = True
            if isinstance(error, MessageSizeTooLargeError | RecordListTooLargeError):
                raise TooLarge(
                    f"{topic} refused a batch as too large: raise its max.message.bytes"
                ) from None
            if isinstance(error, OutOfOrderSequenceNumber):
                raise Refused(
                    f"{topic} refused a batch, having refused or lost the one before: send it again"
                ) from None
            raise

    async def _replace_producer(self) -> None:
        if self._producer:
            await self._producer.flush()  # So that no later write overtakes what it still holds.
            await self._stop_producer()
        await self._start_producer()

    async def _start_producer(self) -> None:
        self._spoiled = False
        self._producer = new_client(
            AIOKafkaProducer,
            self._address,
            enable_idempotence=True,
            transactional_id=self._claim,
            compression_type="lz4",
            max_batch_size=_BATCH_BYTES,
            max_request_size=MAX_OUTPUT_BYTES,
        )
        # aiokafka drops a batch that has long had no leader, though it may have been stored.
        self._producer._message_accumulator._batch_ttl = math.inf
        try:
            await self._producer.start()
        except BaseException:
            await self._stop_producer()
            raise

    async def _stop_producer(self) -> None:
        # aiokafka's own `stop` waits for the brokers, and goes on sending if that is cut short.
        producer, self._producer = self._producer, None
        if producer:
            producer._closed = True
            stopping = asyncio.gather(producer.client.close(), producer._sender.close())
            stopping.add_done_callback(ignore_failure)
            await asyncio.wait([stopping], timeout=1)


async def _confirm(write: _Write, partition: int, receipt: _Receipt) -> None:
    stored, count = receipt
    write.position[partition] = (await stored).offset + count
    del write.unstored[partition][:count]


async def _failures(steps: Iterable[Awaitable[None]]) -> list[BaseException]:
    """Let all of them end, so that it is known what each has stored."""
    if len(steps := list(steps)) != 1:
        return [error for error in await asyncio.gather(*steps, return_exceptions=True) if error]
    try:
        await steps[0]  # With no task, which would make a single event cost twice as much.
    except Exception as error:
        return [error]
    return []
