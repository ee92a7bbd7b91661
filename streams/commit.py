"""The order of a commit: outputs first, then the checkpoint.

A checkpoint is taken only when no ended episode awaits publishing, and it lists the workers whose
rows do. So a crash at any point repeats output and never loses it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Final

from resledger.streams import checkpoints
from resledger.streams.checkpoints import Shelf
from resledger.streams.log import Message, Output
from resledger.streams.node import Holding, Node
from resledger.streams.outputs import episode_message, pool_message

_PUBLISH_SECONDS: Final = 0.5
# Publishing and saving each wait this many times the CPU time that they last took, so that however
# large the state grows they leave most of the time to the fold.
_REST: Final = 10


class Committer:
    def __init__(self, node: Node, shelf: Shelf) -> None:
        self._node = node
        self._shelf = shelf

    async def run(self, checkpoint_seconds: float) -> None:
        """One loop, so that a checkpoint is never taken while rows are on their way out."""
        publish_at, save_at = 0.0, time.monotonic() + checkpoint_seconds
        while True:
            await asyncio.sleep(min(_PUBLISH_SECONDS, checkpoint_seconds))
            if time.monotonic() >= publish_at:
                publish_at = await self._for_each(self._publish, 0)
            await self._for_each(self._write_milestones, 0)
            if time.monotonic() >= save_at:
                save_at = await self._for_each(self._save, checkpoint_seconds)

    async def commit(self) -> None:
        await self._for_each(self._publish, 0)
        await self._for_each(self._write_milestones, 0)
        await self._for_each(self._save, 0)

    async def _for_each(self, step: Callable[[Holding], Awaitable[float]], seconds: float) -> float:
        """Take a step for each shard, and return when to do so next."""
        took = sum([await step(held) for held in list(self._node.held.values())])
        return time.monotonic() + max(seconds, _REST * took)

    async def _publish(self, held: Holding) -> float:
        node, shard = self._node, held.shard
        ended = shard.drift.unpublished or []
        # While a shard is being restored its rows are older than those already published.
        # An episode that has ended is final, so that may go at any time.
        restored = not node.obstacle({shard.partition: 0})
        if not node.owns(shard.partition) or not (ended or (restored and shard.touched)):
            return 0
        # Claiming shuts out earlier owners. If this worker is one, it finds that out just after.
        await node.log.claim(shard.partition)
        if not node.owns(shard.partition):
            return 0
        began = time.process_time()
        names, count = set(shard.touched) if restored else set(), len(ended)
        episodes = [*ended, *(one for name in names for one in shard.drift.open_episodes(name))]
        outputs: dict[Output, list[Message]] = {
            "pools": [pool_message(shard, name) for name in names],
            "drift": [episode_message(shard.partition, episode) for episode in episodes],
        }
        took = time.process_time() - began
        shard.touched -= names  # Now, because the fold goes on and may touch them again.
        try:
            if await node.log.emit_claimed(shard.partition, outputs):
                names = set()
                del ended[:count]
        finally:
            shard.touched |= names
        return took

    async def _write_milestones(self, held: Holding) -> float:
        if self._node.owns(held.shard.partition):
            await held.milestones.write(self._node.log, self._shelf)
        return 0

    async def _save(self, held: Holding) -> float:
        node, shard = self._node, held.shard
        async with node.busy:
            offset, checkpoint = shard.offset, node.checkpoint(held)
            if checkpoint is None or offset == held.saved_offset:
                held.saved_at = time.monotonic()
                return 0
            if shard.drift.unpublished:
                await self._publish(held)
            if shard.drift.unpublished or not node.owns(shard.partition):
                return 0
            began = time.process_time()
            # In a thread, so that queries are answered meanwhile. The lock holds off the fold.
            records = await asyncio.to_thread(checkpoints.save, checkpoint)
            took = time.process_time() - began
        # The previous checkpoint stays, in case this one is never finished.
        previous = checkpoints.prefix(shard.partition, held.saved_offset)
        outdated = {key for key in held.shelved - records.keys() if not key.startswith(previous)}
        held.shelved.update(records)
        # Deletions first: Faust's recovery can hang on a changelog that ends in one.
        await self._shelf.put(shard.partition, {**dict.fromkeys(outdated), **records})
        held.shelved -= outdated
        held.saved_offset, held.saved_at = offset, time.monotonic()
        return took
