"""A shard's state as plain values, which is what a checkpoint holds."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from resledger.projections.drift.journal import Journal
from resledger.projections.drift.state import Comparison
from resledger.projections.drift.watch import Watch
from resledger.projections.fold import serialize
from resledger.projections.fold.arithmetic import sum_jobs
from resledger.projections.fold.log_point import LogPoint
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.rebuild import RebuiltWorker
from resledger.projections.fold.saved import SavedFacts
from resledger.projections.shard.shard import Shard
from resledger.schemas.rows import Episode, FindingRow, RemovedRow, RoundRow


class SavedWorker(Struct, gc=False, array_like=True):
    name: str
    facts: SavedFacts
    frozen_pool: dict[str, int]
    overloads: dict[str, LogPoint]
    journal: Journal
    comparison: Comparison


class SavedShard(Struct):
    counts: dict[str, int]
    rounds: list[RoundRow]
    findings: list[FindingRow]
    episodes: list[Episode]
    round_points: list[LogPoint]
    unpublished: list[str]  # The workers whose rows are.
    forgotten: list[RemovedRow] = []


def save_shard(shard: Shard) -> Iterator[SavedShard | SavedWorker]:
    """One value for the shard, and then one for each worker."""
    rounds, episodes = list(shard.rounds.values()), list(shard.drift.ended)
    yield SavedShard(
        shard.counts,
        rounds,
        list(shard.findings),
        episodes,
        list(shard.drift.rounds),
        sorted(shard.outbox.workers),
        list(shard.forgotten.values()),
    )
    for name, rebuilt in shard.rebuild.workers.items():
        watch = shard.drift.watches.get(name) or Watch(name, Journal(), Comparison())
        yield SavedWorker(
            name,
            serialize.save(rebuilt.worker),
            rebuilt.frozen_pool or {},
            shard.overloads.get(name, {}),
            watch.journal,
            watch.state,
        )


def restore_shard(partition: int, lines: Iterator[bytes]) -> Shard:
    shard, header = Shard(partition), msgspec.json.decode(next(lines), type=SavedShard)
    shard.counts.update(header.counts)
    shard.rounds.update({(row.at, row.round): row for row in header.rounds})
    shard.findings.extend(header.findings)
    shard.drift.ended.extend(header.episodes)
    shard.drift.rounds.extend(header.round_points)
    shard.outbox.add_all(header.unpublished)
    shard.forgotten.update({row.worker: row for row in header.forgotten})
    for saved in map(msgspec.json.Decoder(SavedWorker).decode, lines):
        rebuilt, live = serialize.restore(saved.facts), serialize.restore(saved.facts)
        in_use = saved.frozen_pool if live.frozen else sum_jobs(live).charged
        shard.rebuild.workers[saved.name] = RebuiltWorker(rebuilt, in_use if live.frozen else None)
        shard.pools[saved.name] = Pool(live, in_use, shard.counts)
        shard.drift.watches[saved.name] = Watch(saved.name, saved.journal, saved.comparison)
        if saved.overloads:
            shard.overloads[saved.name] = saved.overloads
    return shard
