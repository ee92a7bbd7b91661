"""One stream worker's share of the ledger: its shards, and the order in which it commits.

Faust and the embedded worker both drive a `Node`. Rejections are written before the state that
has passed them is saved, and a checkpoint lists the pools that it has not yet published. So a
crash at any point repeats output and never loses it.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Final, Protocol

from resledger.projections.ledger import TOPOLOGY
from resledger.projections.shard import Shard
from resledger.projections.topology import Topology
from resledger.schemas.errors import LedgerError, Unavailable
from resledger.streams import checkpoints
from resledger.streams.checkpoints import Checkpoint, Mark
from resledger.streams.log import Batch, Log
from resledger.streams.outputs import episode_message, pool_message, rejection_message
from resledger.streams.position import Position
from resledger.streams.records import decode_batch
from resledger.streams.replay import fold_batch

logger = logging.getLogger(__name__)

_PUBLISH_SECONDS: Final = 0.5
# Publishing and saving each wait this many times as long as they last took, so that however
# large the state grows they leave most of the time to the fold.
_REST: Final = 10


class Shelf(Protocol):
    """Where checkpoints are kept."""

    async def take(self, partition: int) -> dict[bytes, bytes]: ...

    async def put(self, partition: int, records: Mapping[bytes, bytes | None]) -> None: ...


@dataclass
class _Holding:
    shard: Shard
    last: Mark | None = None
    saved_at: int = 0  # The offset of the latest checkpoint.
    shelved: set[bytes] = field(default_factory=set)


class Node:
    def __init__(self, log: Log, checkpoint_seconds: float) -> None:
        self.log = log
        self.topology = Topology()
        self.owners: Mapping[int, str] = {}  # The addresses of other workers, by partition.
        self._checkpoint_seconds = checkpoint_seconds
        self._held: dict[int, _Holding] = {}
        self._restored_at = Position()  # A partition is served once it has been folded this far.
        self._shelf: Shelf
        self._busy = asyncio.Lock()
        self._advanced = asyncio.Event()

    @property
    def position(self) -> Position:
        reached = {partition: held.shard.offset for partition, held in self._held.items()}
        return Position({**reached, TOPOLOGY: self.topology.offset})

    def owns(self, partition: int) -> bool:
        return partition in self._restored_at

    def shard(self, partition: int) -> Shard:
        return self._held[partition].shard

    def suspend(self) -> None:
        """Own nothing until the next `adopt`. Shards are kept, as they may well come back."""
        self._restored_at, self.owners = Position(), {}
        self._announce()

    async def adopt(self, partitions: Collection[int], shelf: Shelf) -> None:
        self._shelf = shelf
        ends = await self.log.ends()
        async with self._busy:
            self._held = {p: held for p, held in self._held.items() if p in partitions}
            for partition in sorted(partitions):
                stored = await shelf.take(partition)
                if partition not in self._held:
                    self._held[partition] = await self._restore(partition, stored, ends[partition])
                    self.shard(partition).drift.unpublished = []
                self._held[partition].shelved.update(stored)
        self._restored_at = Position({p: ends[p] for p in (*partitions, TOPOLOGY)})
        logger.info("Serving partitions %s once they have caught up.", sorted(partitions))
        self._announce()

    def batches(self) -> AsyncGenerator[Batch, None]:
        return self.log.read(self.position)

    async def fold(self, batch: Batch) -> None:
        decoded = decode_batch(batch, self.log.partitions)
        # Every worker folds the topology, and one is enough to report on it.
        if decoded.rejected and self.owns(max(batch.partition, 0)):
            await self.log.emit("rejected", [rejection_message(bad) for bad in decoded.rejected])
            first = decoded.rejected[0]
            logger.warning(
                "Rejected %d of the %s records, first at partition %s, offset %d: %s.",
                *(len(decoded.rejected), first.source, first.log_partition, first.offset),
                first.detail,
            )
        async with self._busy:
            if batch.partition == TOPOLOGY:
                fold_batch(self.topology, decoded)
            else:
                held = self._held[batch.partition]
                fold_batch(held.shard, decoded)
                held.last = Mark.of(batch.records[-1]) if batch.records else held.last
                await self._publish_ended(held.shard)
        self._announce()
        await asyncio.sleep(0)  # Lets queries in while there is a backlog.

    async def reach(self, wanted: Mapping[int, int], seconds: float) -> None:
        """Wait until each of these partitions is restored, and folded up to its offset."""
        try:
            async with asyncio.timeout(seconds):
                while obstacle := self._obstacle(wanted):
                    await self._advanced.wait()
        except TimeoutError:
            raise Unavailable(obstacle) from None

    async def commit_for_ever(self) -> None:
        publish_at, save_at = 0.0, time.monotonic() + self._checkpoint_seconds
        while True:
            await asyncio.sleep(min(_PUBLISH_SECONDS, self._checkpoint_seconds))
            if (began := time.monotonic()) >= publish_at:
                await self._publish_pools()
                publish_at = began + _REST * (time.monotonic() - began)
            if (began := time.monotonic()) >= save_at:
                await self._save()
                save_at = began + max(self._checkpoint_seconds, _REST * (time.monotonic() - began))

    async def commit(self) -> None:
        await self._publish_pools()
        await self._save()

    def _announce(self) -> None:
        self._advanced.set()
        self._advanced = asyncio.Event()

    def _obstacle(self, wanted: Mapping[int, int]) -> str | None:
        position = self.position
        for partition, offset in wanted.items():
            name = "the topology" if partition == TOPOLOGY else f"partition {partition}"
            if not self.owns(partition):
                return f"{name} has no owner while the workers start or rebalance"
            if position[partition] < self._restored_at[partition]:
                return f"{name} is still being restored"
            if position[partition] < offset:
                return f"{name} is folded up to offset {position[partition]}, not yet {offset}"
        return None

    async def _restore(self, partition: int, stored: Mapping[bytes, bytes], end: int) -> _Holding:
        checkpoint = await asyncio.to_thread(checkpoints.load, partition, stored)
        if checkpoint is None:
            logger.info("Partition %d has no checkpoint: folding it from offset 0.", partition)
            return _Holding(Shard(partition))
        shard, partitions, last = checkpoint
        if partitions != self.log.partitions:
            raise LedgerError(
                f"the partition count of {self.log.address} has changed from {partitions} to "
                f"{self.log.partitions}, so a worker's events are no longer in one order. "
                "Publish to a new namespace"
            )
        if shard.offset > end or await self._mark_at(partition, last.offset) != last:
            raise LedgerError(
                f"the checkpoint of partition {partition} was made from records that "
                f"{self.log.address} does not hold: the log was created again or cut short. "
                "Restore it, or run `resledger reset` to derive everything from what it holds now"
            )
        logger.info("Partition %d is restored at offset %d of %d.", partition, shard.offset, end)
        shard.touched.update(shard.pools)  # Whatever the last owner published, ours is newer.
        return _Holding(shard, last, shard.offset)

    async def _mark_at(self, partition: int, offset: int) -> Mark | None:
        async with aclosing(self.log.read({partition: offset}, {partition: offset + 1})) as batches:
            marks = [Mark.of(record) async for batch in batches for record in batch.records]
        return marks[0] if marks else None

    async def _publish_pools(self) -> None:
        async with self._busy:
            # While a shard is being restored, its rows are older than those already published.
            shards = [held.shard for p, held in self._held.items() if not self._obstacle({p: 0})]
            messages = [pool_message(shard, name) for shard in shards for name in shard.touched]
            if messages:
                await self.log.emit("pools", messages)
            episodes = [
                episode_message(shard.partition, episode)
                for shard in shards
                for name in shard.touched
                for episode in shard.drift.open_episodes(name)
            ]
            if episodes:
                await self.log.emit("drift", episodes)
            for shard in shards:
                shard.touched.clear()

    async def _publish_ended(self, shard: Shard) -> None:
        """An episode that has ended is final, so even a restore may publish it."""
        if ended := shard.drift.unpublished:
            await self.log.emit("drift", [episode_message(shard.partition, one) for one in ended])
            ended.clear()

    async def _save(self) -> None:
        for partition, held in list(self._held.items()):
            async with self._busy:
                offset = held.shard.offset
                if held.last is None or offset == held.saved_at or not self.owns(partition):
                    continue
                await self._publish_ended(held.shard)  # A rebalance may have cut that short.
                # In a thread, so that queries are answered meanwhile. The lock holds off the fold.
                checkpoint = Checkpoint(held.shard, self.log.partitions, held.last)
                records = await asyncio.to_thread(checkpoints.save, checkpoint)
            # The previous checkpoint stays, in case this one is never finished.
            previous = checkpoints.prefix(partition, held.saved_at)
            outdated = {
                key for key in held.shelved - records.keys() if not key.startswith(previous)
            }
            held.shelved.update(records)
            # Faust's recovery can hang on a changelog that ends in a deletion.
            await self._shelf.put(partition, {**dict.fromkeys(outdated), **records})
            held.shelved -= outdated
            held.saved_at = offset
