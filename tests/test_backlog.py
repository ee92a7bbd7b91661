"""What a stream worker has read and not yet folded."""

import asyncio

import pytest

from resledger.streams.backlog import Backlog
from resledger.streams.log import Batch


async def test_an_awaited_partition_goes_first_and_each_keeps_its_order():
    backlog = Backlog()
    for end in 1, 2:
        for partition in range(3):
            await backlog.put(Batch(partition, [], end))
    taken = [(one.partition, one.end) for one in iter(lambda: backlog.take({2}), None)]
    assert taken == [(2, 1), (2, 2), (0, 1), (1, 1), (0, 2), (1, 2)]
    assert not backlog.filled.is_set()


@pytest.mark.parametrize(("records", "room"), [(2000, 5), (1, 100)])
async def test_the_reader_waits_while_it_is_full(records, room):
    backlog, read = Backlog(), []

    async def reader():
        for end in range(1000):
            read.append(end)
            await backlog.put(Batch(0, [None] * records, end))

    reading = asyncio.create_task(reader())
    await asyncio.sleep(0)
    assert len(read) == room
    backlog.take(())
    await asyncio.sleep(0)
    assert len(read) == room + 1
    reading.cancel()
