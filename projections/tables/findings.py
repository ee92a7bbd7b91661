"""The findings table. All but the rebuild's corrections are read off the present state, so each
is gone as soon as it no longer holds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from resledger.projections.fold.clock import cluster_time, latest_two
from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.log_point import LogPoint
from resledger.projections.fold.topology import Topology
from resledger.projections.shard.shard import JOBS_PER_FINDING, Shard
from resledger.projections.tables.admission import admission
from resledger.projections.tables.finding_checks import Condition, conditions
from resledger.projections.tables.memo import Memo
from resledger.projections.tables.query import Query, Table
from resledger.schemas.rows import FindingRow, ResolvedFindingRow
from resledger.schemas.times import END_OF_TIME, as_datetime, micros

LASTING_KINDS: Final = (
    *("device-shared", "device-undeclared", "over-capacity", "reserved-for-others"),
    *("account-not-admitted", "reservation-hazard", "jobs-lost", "jobs-adopted", "long-freeze"),
)
KINDS: Final = (*LASTING_KINDS, "pool-corrected", "job-corrected", "worker-corrected")
_DETAILS_PER_FINDING: Final = 10


class Candidate(Struct, tag=True):
    row: FindingRow
    begins: int = 0
    ends: int = END_OF_TIME
    worker_time: int = 0  # Of the worker's own latest event.


class Clock(Struct, tag=True):
    scheduler_time: int
    worker_times: list[int]


def clock_of(shard: Shard, topology: Topology) -> Clock:
    round_at = micros(max(shard.rounds)[0]) if shard.rounds else NEVER
    workers = [pool.worker.latest_at for pool in shard.pools.values()]
    return Clock(max(topology.clock, round_at), latest_two(workers))


def time_of(clocks: Sequence[Clock]) -> int:
    return cluster_time(
        max((one.scheduler_time for one in clocks), default=NEVER),
        (at for one in clocks for at in one.worker_times),
    )


def check_workers(shard: Shard, topology: Topology, most: int | None = None) -> bool:
    """Check those that have changed, and return whether `most` were all of them."""
    memo: Memo[Candidate] = shard.memos.setdefault(FINDINGS.name, Memo())
    return memo.refresh(shard, partial(_candidates, shard, topology), topology.defined, most)


def _candidates(shard: Shard, topology: Topology, name: str) -> list[Candidate]:
    pool, allowed, candidates = shard.pools[name], admission(topology.defined), []
    found = conditions(name, pool, shard.overloads.get(name, {}), allowed, topology.reorderings)
    for (kind, since, begins, ends), alike in _grouped(found).items():
        jobs = tuple(sorted({job for one in alike for job in one.jobs})[:JOBS_PER_FINDING])
        at = as_datetime(since.at)
        for detail in sorted({one.detail for one in alike})[:_DETAILS_PER_FINDING]:
            row = FindingRow(name, kind, shard.partition, since.offset, at, jobs, detail)
            candidates.append(Candidate(row, begins, ends, pool.worker.latest_at))
    return candidates


def _of_workers(shard: Shard, topology: Topology, names: Iterable[str] | None) -> list[Candidate]:
    if names is not None:
        known = (name for name in names if name in shard.pools)
        return [one for name in known for one in _candidates(shard, topology, name)]
    check_workers(shard, topology)
    return [one for some in shard.memos[FINDINGS.name].values.values() for one in some]


def open_findings(shard: Shard, topology: Topology, now: int) -> list[FindingRow]:
    """Those that hold at that cluster's time. A correction is over as soon as it is made."""
    return list(_holding(_of_workers(shard, topology, None), now))


def _scan(
    shard: Shard, query: Query[FindingRow], topology: Topology
) -> Iterator[Candidate | Clock]:
    yield clock_of(shard, topology)
    yield from map(Candidate, shard.findings)
    yield from _of_workers(shard, topology, query.allowed("worker"))


def _grouped(found: list[Condition]) -> dict[tuple[str, LogPoint, int, int], list[Condition]]:
    """Those that will be one row, of which only what that row can show need leave the shard."""
    groups = defaultdict(list)
    for one in found:
        groups[one.kind, one.since, one.begins, one.ends].append(one)
    return groups


def _merge(
    partials: list[Candidate | Clock], shards: int, topology: Topology
) -> Iterator[FindingRow]:
    now = time_of([one for one in partials if isinstance(one, Clock)])
    return _holding((one for one in partials if isinstance(one, Candidate)), now)


def _holding(candidates: Iterable[Candidate], now: int) -> Iterator[FindingRow]:
    """One row for each kind of finding that one event brought."""
    by_key = defaultdict(list)
    for one in candidates:
        if one.begins <= max(now, one.worker_time) < one.ends:
            by_key[FINDINGS.key_of(one.row)].append(one.row)
    for alike in by_key.values():
        jobs = sorted({job for row in alike for job in row.jobs})[:JOBS_PER_FINDING]
        details = sorted({row.detail for row in alike})[:_DETAILS_PER_FINDING]
        yield replace(alike[0], jobs=tuple(jobs), detail="; ".join(details))


FINDINGS: Final[Table[FindingRow]] = Table(
    "findings",
    FindingRow,
    ("worker", "kind", "offset"),
    _scan,
    _merge,
    Candidate | Clock,
    joins_topology=True,
)
RESOLVED_FINDINGS: Final[Table[ResolvedFindingRow]] = Table(
    "resolved_findings",
    ResolvedFindingRow,
    FINDINGS.key,
    lambda shard, query, topology: sorted(shard.resolved_findings, key=query.table.key_of),
)
