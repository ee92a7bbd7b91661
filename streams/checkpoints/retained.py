"""Milestones: checkpoints kept from all along a partition, for questions about the past.

No worker restores from one, so their chunks have a topic of their own that no restart reads.
Their manifests lie among the checkpoints, and say where in that topic the chunks are.
"""

import asyncio
from collections.abc import Mapping
from typing import Final

from resledger.streams.checkpoints import codec
from resledger.streams.checkpoints.codec import Checkpoint, Manifest
from resledger.streams.checkpoints.store import CheckpointStore
from resledger.streams.log.protocol import OutputStore

_PER_LOG: Final = 50  # So a query folds about a fiftieth of the log. Up to 100 are kept.
_LEAST_RECORDS: Final = 30_000  # Fewer are folded before a milestone could be fetched.
_RECORDS_PER_JOB: Final = 2  # So that taking them costs little beside the fold.


class Milestones:
    """One partition's, as its owner knows them."""

    def __init__(self, partition: int) -> None:
        self._partition = partition
        self._kept: dict[int, Manifest] = {}
        self._unwritten: list[tuple[Manifest, dict[bytes, bytes]]] = []
        self._gap = _LEAST_RECORDS
        self._latest = 0

    def find(self, stored: Mapping[bytes, bytes]) -> set[bytes]:
        """Take over those among a partition's checkpoint records, and return their keys."""
        found = [one for one in codec.manifests(self._partition, stored) if one.is_milestone]
        self._kept.update({one.offset: one for one in found})
        self._latest = max([self._latest, *self._kept])
        return {codec.manifest_key(self._partition, one) for one in found}

    async def take_if_due(self, present: Checkpoint, log_end: int) -> None:
        """The fold must stand still meanwhile."""
        shard = present.shard
        if shard.offset < self._latest + self._gap:
            return
        # A worker takes about as long to save as four jobs.
        size = sum(4 + len(pool.worker.jobs) for pool in shard.pools.values())
        self._gap = max(_LEAST_RECORDS, log_end // _PER_LOG, size * _RECORDS_PER_JOB)
        self._gap += self._gap * (self._partition % 16) // 100  # Or all would fall due at once.
        if shard.offset >= self._latest + self._gap:
            self._unwritten.append(await asyncio.to_thread(codec.pack, present))
            self._latest = shard.offset

    async def write(self, outputs: OutputStore, store: CheckpointStore) -> None:
        """Write the new ones, and delete those that have come to lie too close together."""
        partition = self._partition
        while self._unwritten:
            manifest, chunks = self._unwritten[0]
            crowded = self._crowded()
            gone = [key for one in crowded for key in codec.chunk_keys(partition, one)]
            records = {**dict.fromkeys(gone), **chunks}
            ends = await outputs.emit("milestones", [(partition, *one) for one in records.items()])
            manifest.stored_until = ends.get(partition, 0)
            forgotten = dict.fromkeys(codec.manifest_key(partition, one) for one in crowded)
            await store.put(partition, forgotten | codec.manifest_record(partition, manifest))
            for one in crowded:
                del self._kept[one.offset]
            self._kept[manifest.offset] = manifest
            del self._unwritten[0]

    def _crowded(self) -> list[Manifest]:
        crowded, previous = [], 0
        for offset, manifest in sorted(self._kept.items()):
            if offset - previous < self._latest // (2 * _PER_LOG):
                crowded.append(manifest)
            else:
                previous = offset
        return crowded
