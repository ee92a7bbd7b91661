"""One stream worker's share of the ledger: which shards it holds, and when it may answer."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Mapping,
)
from contextlib import AsyncExitStack, asynccontextmanager
from copy import copy
from typing import Final

from msgspec.structs import replace

from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.topology import Topology
from resledger.projections.history.changes import TopologyChanges
from resledger.projections.shard.shard import Shard, fold_batch
from resledger.schemas import bulk_decode
from resledger.schemas.batch import EventBatch
from resledger.schemas.errors import LedgerError, Unavailable
from resledger.schemas.position import TOPOLOGY, Position
from resledger.streams.checkpoints import codec
from resledger.streams.checkpoints.codec import Checkpoint, RecordFingerprint
from resledger.streams.checkpoints.retained import Milestones
from resledger.streams.checkpoints.store import CheckpointStore
from resledger.streams.log import schema_registry
from resledger.streams.log.decode import decode
from resledger.streams.log.kafka.errors import TooLarge
from resledger.streams.log.protocol import RecordBatch, Storage
from resledger.streams.outputs import rejection_message
from resledger.streams.worker.backlog import Backlog
from resledger.streams.worker.owned_shard import OwnedShard

logger = logging.getLogger(__name__)

_TURNS_PER_REQUEST: Final = 4  # Of the event loop, from a request's arrival to its answer.
_LOOK_SECONDS: Final = 0.002  # For a shard that stands still.
_KEPT_IF_TOO_LARGE: Final = 16 << 10  # Of a rejected record's key, and of its value.

# Where a log's stored records end, and where those that can be read yet do.
Extent = Callable[[], Awaitable[tuple[Position, Position]]]


class OwnedShards:
    """Faust and the embedded worker both drive one of these."""

    def __init__(self, storage: Storage, extent: Extent | None = None) -> None:
        self.log, self.outputs = storage
        self.extent = extent or self._plain_extent
        self.topology = Topology()
        self.topology_changes = TopologyChanges()
        self.held: dict[int, OwnedShard] = {}
        self.owners: Mapping[int, str] = {}  # The addresses of other workers, by partition.
        self.outcomes: Counter[str] = Counter()  # Of what this process has folded.
        self.awaited: Counter[int] = Counter()  # How many queries wait for each partition.
        self.paused: str | None = None  # Why, while the fold waits for a Schema Registry.
        self.gathered_time = NEVER  # The cluster's, as lately asked of all stream workers.
        # By partition. Held by the fold, and by whatever needs that partition to stand still.
        self.busy = {p: asyncio.Lock() for p in (TOPOLOGY, *range(self.log.partitions))}
        self.querying = asyncio.Lock()  # Held to read or move history's files. Before `busy`.
        self._restored_at = Position()  # A partition is served once it has been folded this far.
        self._lease_ends = math.inf
        self._advanced = asyncio.Event()
        bulk_decode.load()  # Now, while no query can be kept waiting.

    @property
    def position(self) -> Position:
        reached = {partition: held.shard.offset for partition, held in self.held.items()}
        return Position({**reached, TOPOLOGY: self.topology.offset})

    @property
    def served(self) -> list[OwnedShard]:
        """Those that it can answer for, which no other stream worker then does."""
        return [held for p, held in self.held.items() if not self.obstacle({p: 0, TOPOLOGY: 0})]

    def settled_topology(self) -> Topology:
        """A copy whose definitions another thread may read while the fold goes on."""
        _ = self.topology.defined
        settled = copy(self.topology)
        settled.counts = self.topology.counts.copy()
        return settled

    def owns(self, partition: int) -> bool:
        return partition in self._restored_at and time.monotonic() < self._lease_ends

    def lease(self, until: float) -> None:
        """Past this monotonic time, assume that the partitions have gone to another worker."""
        self._lease_ends = until
        self._announce()

    async def lapsed(self) -> None:
        """Returns once the lease has run out."""
        while (left := self._lease_ends - time.monotonic()) > 0:
            await asyncio.sleep(left)

    def suspend(self) -> None:
        """Own nothing until the next `adopt`. Shards are kept, as they may well come back."""
        self._restored_at, self.owners = Position(), {}
        self._announce()

    @asynccontextmanager
    async def standing_still(self, partitions: Iterable[int]) -> AsyncIterator[None]:
        """The fold goes on with the others."""
        async with AsyncExitStack() as locks:
            for partition in sorted(self.busy.keys() & partitions):
                await locks.enter_async_context(self.busy[partition])
            yield

    async def adopt(self, partitions: Collection[int], store: CheckpointStore) -> None:
        _, ends = await self.extent()
        async with self.standing_still(self.busy):
            self.held = {p: held for p, held in self.held.items() if p in partitions}
            for partition in sorted(partitions):
                stored = await store.get(partition)
                if partition not in self.held:
                    self.held[partition] = await self._restore(partition, stored)
                held = self.held[partition]
                kept = {held.notices.key, *held.milestones.find(stored)}
                held.stored_keys.update(stored.keys() - kept)
                store.release(partition)
                # Another owner may have published meanwhile, and ours must be the last word.
                held.shard.outbox.add_all(held.shard.pools)
            await self.check_log(ends)
        self._restored_at = Position({p: ends[p] for p in (*partitions, TOPOLOGY)})
        logger.info("Serving partitions %s once they have caught up.", sorted(partitions))
        self._announce()

    async def check_log(self, ends: Position | None = None) -> None:
        """Stop unless the log still holds the last record that each shard folded."""
        marks = {partition: held.last for partition, held in self.held.items() if held.last}
        if differing := await codec.foreign(self.log, marks, ends or (await self.extent())[1]):
            raise LedgerError(
                f"the state of partition {differing[0]} was made from records that "
                f"{self.log.address} does not hold: the log was created again or cut short. "
                "Restore it, or run `resledger reset` to derive everything from what it holds now"
            )

    def batches(self) -> AsyncGenerator[RecordBatch, None]:
        return self.log.read(self.position)

    def checkpoint(self, held: OwnedShard) -> Checkpoint | None:
        """None until it has folded a record."""
        return held.last and Checkpoint(held.shard, self.log.partitions, held.last, held.time_index)

    async def fold(self, backlog: Backlog) -> None:
        """Until the backlog is empty."""
        while backlog.filled.is_set():
            standing = [partition for partition, lock in self.busy.items() if lock.locked()]
            # With a full backlog it would never rest, and a thread that saves would get no turn.
            batch = None if standing and backlog.is_full else backlog.take(self.awaited, standing)
            if batch is None:
                await asyncio.sleep(_LOOK_SECONDS)
                continue
            await self.fold_one(batch)
            for _ in range(_TURNS_PER_REQUEST):  # Or one would wait for several shards' rounds.
                await asyncio.sleep(0)

    async def fold_one(self, batch: RecordBatch) -> None:
        for piece in batch.pieces():
            await self._decode_and_fold(piece)
        await self._take_milestone(batch.partition)

    async def _take_milestone(self, partition: int) -> None:
        async with self.busy[partition]:
            if (held := self.held.get(partition)) and (present := self.checkpoint(held)):
                log_end = max(held.shard.offset, self._restored_at.get(partition, 0))
                await held.milestones.take_if_due(present, log_end)

    async def _decode_and_fold(self, batch: RecordBatch) -> None:
        while True:
            try:
                decoded = await decode(batch, self.log, bulk=True)
                break
            except schema_registry.SchemaNeeded as needed:
                batch = await self._pause(batch, needed)
        if self.paused:
            logger.info("The fold goes on.")
            self.paused = None
        await self._fold(batch, decoded)

    async def _pause(self, batch: RecordBatch, needed: schema_registry.SchemaNeeded) -> RecordBatch:
        """Fold up to the record that needs the registry, wait a while, and return the rest."""
        ids = [schema_registry.schema_id(record) for record in batch.records]
        first = ids.index(needed.schema_id)
        before = RecordBatch(batch.partition, batch.records[:first], batch.records[first].offset)
        await self._fold(before, await decode(before, self.log))
        reason = f"paused at offset {before.end} of partition {batch.partition}: {needed}"
        if reason != self.paused:
            logger.error("The fold is %s.", reason)
        self.paused = reason
        await asyncio.sleep(1)
        return batch._replace(records=batch.records[first:])

    async def _fold(self, batch: RecordBatch, decoded: EventBatch) -> None:
        # Before the state passes them, so that no checkpoint can. Every worker folds the
        # topology, and the holder of partition 0 reports on it.
        if decoded.rejected and max(batch.partition, 0) in self.held:
            await self._reject(decoded)
        async with self.busy[batch.partition]:
            part = self._part(batch.partition)
            start, counts = part.offset, dict(part.counts)
            try:
                applied = fold_batch(part, decoded)
            except Exception:
                self.suspend()  # Half a batch must never be served or saved.
                raise
            if held := self.held.get(batch.partition):
                held.time_index.note(start, decoded)
                held.last = RecordFingerprint.of(batch.records[-1]) if batch.records else held.last
            self.outcomes["applied"] += applied
            for outcome, count in part.counts.items() - counts.items():
                self.outcomes[outcome] += count - counts.get(outcome, 0)
            if held:
                await held.record(decoded)
            else:
                self.topology_changes.apply(decoded)
        self._announce()
        await asyncio.sleep(0)  # Lets queries in while there is a backlog.

    async def reach(self, wanted: Mapping[int, int], seconds: float) -> None:
        """Wait until each of these partitions is restored, and folded up to its offset."""
        if obstacle := self.obstacle(wanted):
            behind = Counter(p for p, offset in wanted.items() if self.obstacle({p: offset}))
            self.awaited += behind
            try:
                async with asyncio.timeout(seconds):
                    while obstacle := self.obstacle(wanted):
                        await self._advanced.wait()
            except TimeoutError:
                raise Unavailable(obstacle) from None
            finally:
                self.awaited -= behind

    def obstacle(self, wanted: Mapping[int, int]) -> str | None:
        """Why this worker cannot answer for these partitions up to these offsets, if it cannot."""
        for partition, offset in wanted.items():
            name = "the topology" if partition == TOPOLOGY else f"partition {partition}"
            if not self.owns(partition):
                return f"{name} has no owner while the workers start, rebalance or look for Kafka"
            reached = self._part(partition).offset
            if self.paused and reached < max(offset, self._restored_at[partition]):
                return f"the fold is {self.paused}"
            if reached < self._restored_at[partition]:
                return f"{name} is still being restored"
            if reached < offset:
                return f"{name} is folded up to offset {reached}, not yet {offset}"
        return None

    async def _plain_extent(self) -> tuple[Position, Position]:
        ends = await self.log.ends()
        return ends, ends

    def _part(self, partition: int) -> Shard | Topology:
        return self.topology if partition == TOPOLOGY else self.held[partition].shard

    def _announce(self) -> None:
        self._advanced.set()
        self._advanced = asyncio.Event()

    async def _reject(self, decoded: EventBatch) -> None:
        try:
            await self.outputs.emit("rejected", [*map(rejection_message, decoded.rejected)])
        except TooLarge:  # The topic has its broker's limit. The log still has the whole record.
            for bad in decoded.rejected:
                key, value = (part and part[:_KEPT_IF_TOO_LARGE] for part in (bad.key, bad.value))
                cut = replace(bad, key=key, value=value)
                await self.outputs.emit("rejected", [rejection_message(cut)])
        first = decoded.rejected[0]
        logger.warning(
            "Rejected %d of the %s records, first at partition %s, offset %d: %s.",
            *(len(decoded.rejected), first.source, first.log_partition, first.offset, first.detail),
        )

    async def _restore(self, partition: int, stored: Mapping[bytes, bytes]) -> OwnedShard:
        checkpoint = await asyncio.to_thread(codec.load, partition, stored)
        if checkpoint is None:
            logger.info("Partition %d has no checkpoint: folding it from offset 0.", partition)
            held = OwnedShard(Shard(partition), Milestones(partition))
        elif checkpoint.partitions != self.log.partitions:
            raise LedgerError(
                f"the partition count has changed from {checkpoint.partitions} to "
                f"{self.log.partitions}, so a worker's events are no longer in one order. "
                "Publish to a new namespace"
            )
        else:
            shard, _, last, time_index = checkpoint
            held = OwnedShard(shard, Milestones(partition), time_index, last, shard.offset)
            logger.info("Partition %d is restored at offset %d.", partition, held.saved_offset)
        held.shard.changed.known_from = held.shard.offset
        held.notices.restore(stored)
        held.shard.drift.observers.append(held.shard.outbox)
        await asyncio.to_thread(held.open_history, self.log)
        return held
