"""Replaying a large Kafka log on all cores, each process taking some of its partitions."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Final, TypeVar, cast

from resledger.schemas.errors import LedgerError
from resledger.schemas.partitioning import partition_of
from resledger.schemas.position import TOPOLOGY, Position
from resledger.streams.log.address import LogAddress
from resledger.streams.log.open import open_storage
from resledger.streams.replay.reader import LogSource, Source
from resledger.streams.util.process import tune_gc

T = TypeVar("T")
Outcome = tuple[T, dict[int, int]]  # With the count of rejected records in each partition.
_Job = tuple[LogAddress, Position, list[int], Callable[[Source], Awaitable[T]]]

_RECORDS_PER_PROCESS: Final = 50_000  # Fewer are folded before another process has started.
_EXIT_SECONDS: Final = 5  # From closing its pipe until a child's own status is known.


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
    tasks = [
        asyncio.ensure_future(one) for one in (*map(_in_child, jobs), work(source.only(shares[0])))
    ]
    try:
        *others, mine = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return [mine, *others]


async def _in_child(job: _Job[T]) -> T:
    """Not in a `multiprocessing.Pool`, which waits for ever for a child that has died."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve_parent, args=[theirs], daemon=True)
    with theirs:  # Then only the child holds that end, and its death closes the pipe.
        child.start()

    def exchange() -> T | Exception | None:
        with ours, suppress(EOFError, OSError):
            ours.send(job)
            return cast("T | Exception", ours.recv())
        return None

    with ThreadPoolExecutor(1) as thread:  # The loop's own pool may have fewer threads than cores.
        try:
            outcome = await asyncio.get_running_loop().run_in_executor(thread, exchange)
            if outcome is None:
                child.join(_EXIT_SECONDS)
        finally:
            child.kill()
            child.join()
    if isinstance(outcome, Exception):
        raise outcome
    if outcome is None:
        raise LedgerError(f"a process of the replay {_fate(child.exitcode or 0)}")
    return outcome


def _fate(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"failed with status {status}"


def _serve_parent(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    tune_gc()
    with suppress(EOFError, ConnectionError):  # The parent is gone.
        pipe.send(asyncio.run(_work_apart(pipe.recv())))


def _exit_with_parent() -> None:
    """A parent that is killed cannot end its children."""
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)


async def _work_apart(job: _Job[T]) -> T | Exception:
    address, ends, share, work = job
    try:
        async with open_storage(address) as storage:
            return await work(LogSource(storage, ends).only(share))
    except (LedgerError, OSError) as error:
        return error
