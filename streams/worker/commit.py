"""The order of a commit: outputs first, then history, then the checkpoint.

A checkpoint is taken only when no ended episode awaits publishing, and it lists the workers whose
rows do. So a crash at any point repeats output and never loses it.
"""

import asyncio
import time
from contextlib import nullcontext
from typing import Final

from resledger.streams.checkpoints import codec
from resledger.streams.checkpoints.store import CheckpointStore
from resledger.streams.log.protocol import Message, Output
from resledger.streams.outputs import episode_message, pool_message
from resledger.streams.worker.owned_shard import OwnedShard
from resledger.streams.worker.owned_shards import OwnedShards

_PUBLISH_SECONDS: Final = 1
_ROWS_AT_A_TIME: Final = 25
# Publishing and saving each wait this many times the CPU time that they last took, so that however
# large the state grows they leave most of the time to the fold.
_REST: Final = 10
_NEARLY_FULL: Final = 0.8  # Once it is full the fold writes it, and every partition waits.
_HISTORY_PATIENCE: Final = 300  # For so many seconds, saving history gives way to queries.


class Committer:
    def __init__(self, owned: OwnedShards, store: CheckpointStore) -> None:
        self._owned = owned
        self._store = store

    async def run(self, checkpoint_seconds: float) -> None:
        """One loop, so that a checkpoint is never taken while rows are on their way out."""
        shards = list(self._owned.held.values())
        # One shard at a time, because all at once would hold up the queries of that moment.
        pause = min(_PUBLISH_SECONDS, checkpoint_seconds) / max(1, len(shards))
        save_at = time.monotonic() + checkpoint_seconds
        while shards:
            for held in shards:
                await asyncio.sleep(max(pause, _REST * await self._publish(held)))
                await self._write_milestones(held)
                async with self._owned.busy[held.shard.partition]:
                    await held.write_history(if_fuller_than=_NEARLY_FULL)
            if time.monotonic() >= save_at:
                took = sum([await self._save(held) for held in shards])
                save_at = time.monotonic() + max(checkpoint_seconds, _REST * took)
        await asyncio.Event().wait()

    async def commit(self) -> None:
        for held in list(self._owned.held.values()):
            await self._publish(held)
            await self._save(held)
        for held in list(self._owned.held.values()):  # Last, as they can be done without.
            await self._write_milestones(held)

    async def _publish(self, held: OwnedShard) -> float:
        owned, shard = self._owned, held.shard
        outbox = shard.outbox
        # While a shard is being restored its rows are older than those already published.
        # An episode that has ended is final, so that may go at any time.
        restored = not owned.obstacle({shard.partition: 0})
        if not owned.owns(shard.partition) or not (
            outbox.episodes or (restored and outbox.workers)
        ):
            return 0
        # Claiming shuts out earlier owners. If this worker is one, it finds that out just after.
        await owned.outputs.claim(shard.partition)
        if not owned.owns(shard.partition):
            return 0
        names = outbox.take_workers() if restored else []  # Now, as the fold may add them again.
        count, took = len(outbox.episodes), 0.0
        pools: list[Message] = []
        drift = [episode_message(shard.partition, episode) for episode in outbox.episodes]
        try:
            for start in range(0, len(names), _ROWS_AT_A_TIME):
                began = time.process_time()
                for name in names[start : start + _ROWS_AT_A_TIME]:
                    pools.append(pool_message(shard, name))
                    still_open = shard.drift.open_episodes(name)
                    drift += [episode_message(shard.partition, one) for one in still_open]
                took += time.process_time() - began
                await asyncio.sleep(0)
            outputs: dict[Output, list[Message]] = {"pools": pools, "drift": drift}
            if owned.owns(shard.partition) and await owned.outputs.emit_claimed(
                shard.partition, outputs
            ):
                names = []
                outbox.drop_episodes(count)
        finally:
            outbox.add_all(names)
        return took

    async def _write_milestones(self, held: OwnedShard) -> None:
        if self._owned.owns(held.shard.partition):
            await held.milestones.write(self._owned.outputs, self._store)

    async def _save_notices(self, held: OwnedShard) -> None:
        notices = held.notices
        if notices.saved_version != notices.version and self._owned.owns(held.shard.partition):
            version, records = notices.version, notices.save()
            await self._store.put(held.shard.partition, records)
            notices.saved_version = version

    async def _save(self, held: OwnedShard) -> float:
        await self._save_notices(held)
        owned, shard = self._owned, held.shard
        overdue = time.monotonic() > held.history_saved_at + _HISTORY_PATIENCE
        with_history = overdue or not owned.querying.locked()
        async with owned.querying if with_history else nullcontext(), owned.busy[shard.partition]:
            offset, checkpoint = shard.offset, owned.checkpoint(held)
            if checkpoint is None or offset == held.saved_offset:
                held.saved_at = time.monotonic()
                return 0
            if shard.outbox.episodes:
                await self._publish(held)
            if shard.outbox.episodes or not owned.owns(shard.partition):
                return 0
            began = time.process_time()
            # In a thread, so that queries are answered meanwhile. The lock holds off the fold.
            records = await asyncio.to_thread(codec.save, checkpoint)
            if with_history:
                await held.commit_history(records)
            took = time.process_time() - began
        # The previous checkpoint stays, in case this one is never finished.
        previous = codec.prefix(shard.partition, held.saved_offset)
        outdated = {
            key for key in held.stored_keys - records.keys() if not key.startswith(previous)
        }
        held.stored_keys.update(records)
        # Deletions first: Faust's recovery can hang on a changelog that ends in one.
        await self._store.put(shard.partition, {**dict.fromkeys(outdated), **records})
        held.stored_keys -= outdated
        held.saved_offset, held.saved_at = offset, time.monotonic()
        return took
