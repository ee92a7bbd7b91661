"""Replaying a large source on all cores.

Each process takes some of a log's partitions. Where there is only one, as in an embedded log or a
file, each reads all of it and folds some of the workers, with every round and definition.
"""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Final, TypeVar, cast

from resledger.schemas.errors import BadInput, LedgerError
from resledger.schemas.partitioning import partition_of
from resledger.schemas.position import TOPOLOGY, Position
from resledger.streams.log.address import Embedded, EventsFile, LogAddress
from resledger.streams.log.open import open_storage
from resledger.streams.log.sqlite.files import is_closed_in_wal_mode
from resledger.streams.replay.reader import FileSource, KeyShare, LogSource, Source, open_source
from resledger.streams.util.process import tune_gc

T = TypeVar("T")
Outcome = tuple[T, dict[int, int]]  # With the count of rejected records in each partition.
_Work = Callable[[Source], Awaitable[T]]
_Opener = Callable[[], AbstractAsyncContextManager[Source]]  # Of a share, in another process.
_Job = tuple[_Opener, _Work[T]]

_RECORDS_PER_PROCESS: Final = 50_000  # Fewer are folded before another process has started.
_BYTES_PER_PROCESS: Final = 6 << 20  # The same, for JSON Lines.
# Each process reads all the records, so more would gain little and cost memory.
_MOST_FOR_A_PARTITION: Final = 8
_EXIT_SECONDS: Final = 5  # From closing its pipe until a child's own status is known.


async def run_in_parallel(
    source: Source, work: _Work[Outcome[T]], worker: str | None = None, divisible: bool = True
) -> tuple[list[T], int]:
    """What `work` gives for each share of the source, and how many records were rejected.

    Every share includes the topology. With `worker`, the one share is that worker's partition.
    Unless `divisible`, no share holds only a part of a partition.
    """
    if isinstance(source, LogSource) and worker is not None:
        outcomes = [await work(source.only([TOPOLOGY, partition_of(worker, source.partitions)]))]
    elif isinstance(source, LogSource):
        outcomes = await _share_log(source, work, divisible)
    elif isinstance(source, FileSource) and divisible and worker is None:
        outcomes = await _share_file(source, work)
    else:
        outcomes = [await work(source)]
    rejected = sum((Counter(some) for _, some in outcomes), Counter[int]())
    rejected[TOPOLOGY] = outcomes[0][1].get(TOPOLOGY, 0)
    return [result for result, _ in outcomes], rejected.total()


def _cores() -> int:
    try:
        os.chdir(Path.cwd())  # A child would, and would fail if it is gone or closed to this user.
    except OSError:
        return 1
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


async def _share_log(source: LogSource, work: _Work[T], divisible: bool) -> list[T]:
    address, by_key = source.log.address, divisible and source.partitions == 1
    most = _MOST_FOR_A_PARTITION if by_key else source.partitions
    count = min(_cores(), most, sum(source.ends.values()) // _RECORDS_PER_PROCESS)
    # Such a log is read from a copy, and each process would make its own.
    if count < 2 or (isinstance(address, Embedded) and is_closed_in_wal_mode(address.path)):
        return [await work(source)]
    (partitions, keys), *others = [
        ([TOPOLOGY, 0], KeyShare(number, count))
        if by_key
        else ([TOPOLOGY, *range(number, source.partitions, count)], None)
        for number in range(count)
    ]
    openers = [partial(_reopen_log, address, source.ends, *one) for one in others]
    return await _together(work, source.only(partitions).of_keys(keys), openers)


async def _share_file(source: FileSource, work: _Work[T]) -> list[T]:
    path, status = source.address.path, source.status
    count = min(_cores(), _MOST_FOR_A_PARTITION, source.size // _BYTES_PER_PROCESS)
    found = EventsFile(path and path.resolve())  # /dev/stdin is another file to another process.
    # A pipe was copied to a file with no name, and Avro's records cannot be passed over unread.
    if count < 2 or not (path and status.st_nlink) or source.address.is_avro or found.is_avro:
        return [await work(source)]
    mine, *others = [KeyShare(number, count) for number in range(count)]
    openers = [partial(_reopen_file, found, status, source.size, one) for one in others]
    try:
        return await _together(work, source.of_keys(mine), openers)
    except BadInput:
        deque(source.numbered(), 0)  # To name the first bad line, whichever share has it.
        raise


@asynccontextmanager
async def _reopen_log(
    address: LogAddress, ends: Position, partitions: list[int], keys: KeyShare | None
) -> AsyncIterator[Source]:
    async with open_storage(address) as storage:
        yield LogSource(storage, ends).only(partitions).of_keys(keys)


@asynccontextmanager
async def _reopen_file(
    address: EventsFile, status: os.stat_result, size: int, keys: KeyShare
) -> AsyncIterator[Source]:
    async with open_source(address) as source:
        if not isinstance(source, FileSource) or not os.path.samestat(source.status, status):
            raise LedgerError(f"{address} was replaced while it was being read")
        source.size = size  # It may have grown.
        yield source.of_keys(keys)


async def _together(work: _Work[T], mine: Source, openers: Sequence[_Opener]) -> list[T]:
    shares = *(_in_child((opener, work)) for opener in openers), work(mine)
    tasks = [asyncio.ensure_future(one) for one in shares]
    try:
        *others, own = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return [own, *others]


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
    opener, work = job
    try:
        async with opener() as source:
            return await work(source)
    except (LedgerError, OSError) as error:
        return error
