"""Bringing a partition's history up to some offset, with a shard of its own."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Final, Self, TypeVar

from resledger.projections.shard.shard import fold_batch
from resledger.streams.checkpoints import codec
from resledger.streams.checkpoints.codec import Checkpoint, RecordFingerprint
from resledger.streams.checkpoints.time_index import TimeIndex
from resledger.streams.history.folder import Folder, Head, usable_heads
from resledger.streams.history.partition import resume
from resledger.streams.log.decode import decode
from resledger.streams.log.protocol import Log

T = TypeVar("T")

_COMMIT_SECONDS: Final = 30


async def in_thread(work: Callable[..., T], *arguments: object) -> T:
    """If cancelled it still waits, so that no lock is let go while the thread needs it."""
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running])
        if running.exception() and (task := asyncio.current_task()):
            task.uncancel()
            task.cancel()  # Again, since the caller may deal with the failure and carry on.
            running.result()
        raise


class Follower:
    def __init__(self, log: Log, folder: Folder, head: Head | None) -> None:
        self.history, self._shard = resume(folder, log.partitions, head)
        self._log = log
        self._last = head.last if head and self.history.offset else None
        self._committed = self.history.offset

    @classmethod
    async def open(cls, log: Log, partition: int, afresh: bool = False) -> Self:
        folder = Folder(log.address, partition, None)
        heads, _ = await usable_heads(log, [] if afresh else [folder])
        return await asyncio.to_thread(cls, log, folder, heads.get(partition))

    async def advance(self, end: int, tell: Callable[[int], object] = bool) -> None:
        """It commits now and then on the way, and tells each offset that it reaches."""
        history, partition = self.history, self._shard.partition
        commit_at = time.monotonic() + _COMMIT_SECONDS
        if history.offset >= end:
            return
        batches = self._log.read({partition: history.offset}, {partition: end})
        async with aclosing(batches):
            async for batch in batches:
                for piece in batch.pieces():
                    decoded = await decode(piece, self._log, bulk=True)
                    fold_batch(self._shard, decoded)
                    history.record(decoded)
                    if piece.records:
                        self._last = RecordFingerprint.of(piece.records[-1])
                    await (in_thread(history.write) if history.is_full else asyncio.sleep(0))
                tell(history.offset)
                if time.monotonic() > commit_at:
                    await self.commit()
                    commit_at = time.monotonic() + _COMMIT_SECONDS

    async def commit(self) -> None:
        if self._last and self.history.offset != self._committed:
            self._shard.outbox.take_workers()  # Nobody publishes this shard's rows.
            checkpoint = Checkpoint(self._shard, self._log.partitions, self._last, TimeIndex())
            records = await in_thread(codec.save, checkpoint)
            await in_thread(self.history.commit, self._last, records)
            self._committed = self.history.offset
