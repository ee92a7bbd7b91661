"""What a stream worker can say of its shards without reading a table: what changed, and when."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from msgspec import Struct

from resledger.projections.drift.silence import SILENCE, is_reported
from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.topology import Topology
from resledger.projections.shard.shard import Shard
from resledger.projections.tables.findings import Clock, clock_of
from resledger.schemas.position import TOPOLOGY
from resledger.schemas.times import now
from resledger.streams.worker.owned_shards import OwnedShards


class Activity(Struct):
    """Only workers' events count. Rounds go on when a scheduler has gone silent."""

    latest_at: int = NEVER
    silent_workers: int = 0
    by_partition: dict[str, int] = {}  # The latest event of each one's reported workers.
    clocks: list[Clock] = []

    @classmethod
    def of(cls, shards: Iterable[Shard], topology: Topology) -> Self:
        activity, partitions_of, long_ago = cls(), topology.defined.partitions_of, now() - SILENCE
        times: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for shard in shards:
            clock, watches = clock_of(shard, topology), shard.drift.watches
            activity.add(cls(max(clock.worker_times, default=NEVER), clocks=[clock]))
            for name, pool in shard.pools.items():
                if is_reported(pool.worker, watches.get(name)):
                    times[partitions_of.get(name, ())].append(pool.worker.latest_at)
        for partitions, some in times.items():
            silent = sum(at < long_ago for at in some)
            activity.add(cls(NEVER, silent, dict.fromkeys(partitions, max(some))))
        return activity

    def add(self, other: "Activity") -> None:
        self.latest_at = max(self.latest_at, other.latest_at)
        self.silent_workers += other.silent_workers
        for name, at in other.by_partition.items():
            self.by_partition[name] = max(at, self.by_partition.get(name, NEVER))
        self.clocks += other.clocks


class PulseRequest(Struct):
    wanted: dict[int, int]  # The partitions to look at, and the offset that each must have reached.
    since: dict[int, int] | None  # To have the workers that changed from that position on.
    with_activity: bool


class Pulse(Struct):
    position: dict[int, int]
    changed: set[str] | None  # None if any worker may have.
    resolved: int  # It changes whenever the resolved findings do, which no position shows.
    paused: str | None
    activity: Activity

    @classmethod
    def of(cls, owned: OwnedShards, asked: PulseRequest) -> Self:
        held = [owned.held[partition] for partition in asked.wanted.keys() - {TOPOLOGY}]
        shards, position = [one.shard for one in held], owned.position
        return cls(
            {partition: position[partition] for partition in asked.wanted},
            None if asked.since is None else _changed(shards, asked.since),
            sum(one.notices.version for one in held),
            owned.paused,
            Activity.of(shards if asked.with_activity else (), owned.topology),
        )

    def add(self, other: "Pulse") -> None:
        """The topology's offset becomes the one that both have reached."""
        topology = min(self.position[TOPOLOGY], other.position[TOPOLOGY])
        self.position |= other.position | {TOPOLOGY: topology}
        self.changed = either(self.changed, other.changed)
        self.resolved += other.resolved
        self.paused = self.paused or other.paused
        self.activity.add(other.activity)


def either(changed: set[str] | None, more: set[str] | None) -> set[str] | None:
    """The first set is added to."""
    if changed is None or more is None:
        return None
    changed |= more
    return changed


def _changed(shards: Sequence[Shard], since: Mapping[int, int]) -> set[str] | None:
    changed: set[str] | None = set()
    for shard in shards:
        changed = either(changed, shard.changed_since(since.get(shard.partition, 0)))
    return changed
