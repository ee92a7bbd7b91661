"""What a stream worker has read and not yet folded."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from resledger.streams import Producer
from resledger.streams.checkpoints.store import OutputCheckpointStore
from resledger.streams.log.address import parse_log
from resledger.streams.log.open import open_storage
from resledger.streams.log.protocol import RecordBatch
from resledger.streams.worker.backlog import Backlog
from resledger.streams.worker.owned_shards import OwnedShards

from support import event


async def test_an_awaited_partition_goes_first_and_each_keeps_its_order():
    backlog = Backlog()
    for end in 1, 2:
        for partition in range(3):
            await backlog.put(RecordBatch(partition, [None] * 1000, end))
    taken = [(one.partition, one.end) for one in iter(lambda: backlog.take({2}), None)]
    assert taken == [(2, 1), (2, 2), (0, 1), (1, 1), (0, 2), (1, 2)]
    assert not backlog.filled.is_set()


async def test_short_batches_of_a_partition_leave_as_one():
    backlog = Backlog()
    for batch in (0, ["a"], 1), (1, ["x"], 1), (0, ["b", "c"], 3), (0, [], 4):
        await backlog.put(RecordBatch(*batch))
    assert list(iter(lambda: backlog.take(()), None)) == [(0, ["a", "b", "c"], 4), (1, ["x"], 1)]


@asynccontextmanager
async def behind(log):
    """A stream worker that has read two partitions and folded neither."""
    events = [event("job_started", 1, f"n{n}", job="a", reserved={}) for n in range(1000)]
    async with Producer(log, partitions=2) as producer:
        ends = await producer.publish(*events)
    async with open_storage(parse_log(log)) as storage:
        owned, backlog = OwnedShards(storage), Backlog()
        await owned.adopt([0, 1], OutputCheckpointStore(storage.outputs))
        for partition in 0, 1:
            async for batch in storage.log.read({partition: 0}, ends):
                for piece in batch.pieces():
                    await backlog.put(piece)
        yield owned, backlog, ends


async def test_a_query_does_not_wait_for_the_backlog_of_another_partition(kafka_log):
    async with behind(kafka_log) as (owned, backlog, ends):

        async def folded_of_the_other():
            await owned.reach({1: ends[1]}, 60)
            return owned.position[0]

        folded, _ = await asyncio.gather(folded_of_the_other(), owned.fold(backlog))
    assert folded < ends[0] == owned.position[0]
    assert not owned.awaited


async def test_a_partition_that_stands_still_holds_up_no_other(kafka_log):
    async with behind(kafka_log) as (owned, backlog, ends):
        async with owned.standing_still([0]):
            folding = asyncio.create_task(owned.fold(backlog))
            await owned.reach({1: ends[1]}, 60)
            assert (owned.position[0], folding.done()) == (0, False)
        await folding
    assert owned.position[0] == ends[0]


@pytest.mark.parametrize(("records", "room"), [(2000, 5), (1, 100)])
async def test_the_reader_waits_while_it_is_full(records, room):
    backlog, read = Backlog(), []

    async def reader():
        for end in range(1000):
            read.append(end)
            await backlog.put(RecordBatch(end, [None] * records, end))

    reading = asyncio.create_task(reader())
    await asyncio.sleep(0)
    assert len(read) == room
    backlog.take(())
    await asyncio.sleep(0)
    assert len(read) == room + 1
    reading.cancel()
