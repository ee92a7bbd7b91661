"""What the tests of `resledger archive` share."""

from contextlib import aclosing

from resledger.schemas.position import TOPOLOGY
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.archive.places import parse_place
from resledger.streams.log.open import open_log
from resledger.streams.transfer.archive import archive

from support import event

FAR_FUTURE = 4_000_000_000


def starts(times, worker="n1"):
    return [event("job_started", at, worker, job=f"j{at}", reserved={"cpu": 1}) for at in times]


async def publish(log, events, partitions=1):
    async with Producer(log, partitions=partitions) as producer:
        return await producer.publish(*events)


async def append(log, *values):
    async with open_log(parse_log(log), write=True) as opened:
        return await opened.append([(0, b"n1", value) for value in values])


async def move(log, place, before=None, check=False):
    """What the command does, without the cost of a process. `before` is in seconds."""
    async with open_log(parse_log(log), write=True) as opened:
        return await archive(opened, parse_place(str(place)), before and before * 10**6, check)


def plain(record):
    headers = list(getattr(record, "headers", ()))
    return record.offset, record.timestamp, record.key, record.value, headers


async def read(opened, start, end):
    found, reached = {partition: [] for partition in start}, dict(start)
    async with aclosing(opened.read(start, end)) as batches:
        async for partition, some, batch_end in batches:
            assert all(reached[partition] <= record.offset < batch_end for record in some)
            found[partition] += map(plain, some)
            reached[partition] = batch_end
    assert reached == {partition: max(start[partition], end[partition]) for partition in start}
    return found


async def records(log):
    """Every record, by partition."""
    async with open_log(parse_log(log)) as opened:
        ends = await opened.ends()
        return await read(opened, dict.fromkeys(ends, 0), ends)


async def first_live(log):
    """Where each partition starts in Kafka or SQLite."""
    async with open_log(parse_log(log)) as opened:
        found = await opened.live.starts()
    assert found.pop(TOPOLOGY) == 0
    return [found[partition] for partition in sorted(found)]


def files(place):
    return sorted(path for path in place.rglob("*") if path.is_file())
