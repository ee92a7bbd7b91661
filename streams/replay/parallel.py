"""Replaying a large Kafka log on all cores, each process taking some of its partitions."""

import asyncio
import multiprocessing
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from resledger.schemas.position import TOPOLOGY, Position
from resledger.streams.log.address import LogAddress
from resledger.streams.log.open import open_storage
from resledger.streams.log.routing import partition_of
from resledger.streams.replay.reader import LogSource, Source
from resledger.streams.util.process import tune_gc

T = TypeVar("T")
Outcome = tuple[T, dict[int, int]]  # With the count of rejected records in each partition.

_RECORDS_PER_PROCESS: Final = 50_000  # Fewer are folded before another process has started.


async def run_in_parallel(
    source: Source, work: Callable[[Source], Awaitable[Outcome[T]]], worker: str | None = None
) -> tuple[list[T], int]:
    """What `work` gives for each share of the source, and how many records were rejected.

    Every share includes the topology. With `worker`, the one share is that worker's partition.
    """
    if not isinstance(source, LogSource):
        outcomes = [await work(source)]
    elif worker is not None:
        outcomes = [await work(source.only([TOPOLOGY, partition_of(worker, source.partitions)]))]
    else:
        outcomes = await _on_all_cores(source, work)
    rejected = {partition: count for _, some in outcomes for partition, count in some.items()}
    return [result for result, _ in outcomes], sum(rejected.values())


async def _on_all_cores(source: LogSource, work: Callable[[Source], Awaitable[T]]) -> list[T]:
    records = sum(source.ends.values())
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = min(cores, source.partitions, records // _RECORDS_PER_PROCESS)
    if count < 2:
        return [await work(source)]
    shares = [[TOPOLOGY, *range(first, source.partitions, count)] for first in range(count)]
    jobs = [(source.log.address, source.ends, share, work) for share in shares[1:]]
    with multiprocessing.get_context("spawn").Pool(count - 1, _prepare) as pool:
        others = pool.starmap_async(_work_apart, jobs)
        mine = await work(source.only(shares[0]))
        while not others.ready():
            await asyncio.sleep(0.01)
        return [mine, *others.get()]


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    tune_gc()


def _work_apart(
    address: LogAddress, ends: Position, share: list[int], work: Callable[[Source], Awaitable[T]]
) -> T:
    async def run() -> T:
        async with open_storage(address) as storage:
            return await work(LogSource(storage, ends).only(share))

    return asyncio.run(run())
