"""The findings table. All but the rebuild's corrections are read off the present state, so each
is gone as soon as it no longer holds.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from resledger.projections.fold.clock import cluster_time, latest_two
from resledger.projections.fold.log_point import LogPoint
from resledger.projections.fold.topology import Topology
from resledger.projections.shard.shard import JOBS_PER_FINDING, Shard
from resledger.projections.tables.admission import admission
from resledger.projections.tables.finding_checks import Condition, conditions
from resledger.projections.tables.query import Query, Table
from resledger.schemas.rows import FindingRow
from resledger.schemas.times import END_OF_TIME, as_datetime, micros

KINDS: Final = (
    *("device-shared", "device-undeclared", "over-capacity", "reserved-for-others"),
    *("account-not-admitted", "reservation-hazard", "jobs-lost", "jobs-adopted", "long-freeze"),
    *("pool-corrected", "job-corrected", "worker-corrected"),
)
_DETAILS_PER_FINDING: Final = 10


class Candidate(Struct, tag=True):
    row: FindingRow
    begins: int = 0
    ends: int = END_OF_TIME
    worker_time: int = 0  # Of the worker's own latest event.


class Clock(Struct, tag=True):
    scheduler_time: int
    worker_times: list[int]


def _scan(
    shard: Shard, query: Query[FindingRow], topology: Topology
) -> Iterator[Candidate | Clock]:
    rounds = (micros(at) for at, _ in shard.rounds)
    workers = (pool.worker.latest_at for pool in shard.pools.values())
    yield Clock(max([topology.clock, *rounds]), latest_two(workers))
    yield from map(Candidate, shard.findings)
    allowed = admission(topology.defined)
    for name, pool in query.pools(shard):
        found = conditions(name, pool, shard.overloads.get(name, {}), allowed, topology.reorderings)
        for (kind, since, begins, ends), alike in _grouped(found).items():
            jobs = tuple(sorted({job for one in alike for job in one.jobs})[:JOBS_PER_FINDING])
            at = as_datetime(since.at)
            for detail in sorted({one.detail for one in alike})[:_DETAILS_PER_FINDING]:
                row = FindingRow(name, kind, shard.partition, since.offset, at, jobs, detail)
                yield Candidate(row, begins, ends, pool.worker.latest_at)


def _grouped(found: list[Condition]) -> dict[tuple[str, LogPoint, int, int], list[Condition]]:
    """Those that will be one row, of which only what that row can show need leave the shard."""
    groups = defaultdict(list)
    for one in found:
        groups[one.kind, one.since, one.begins, one.ends].append(one)
    return groups


def _merge(
    partials: list[Candidate | Clock], shards: int, topology: Topology
) -> Iterator[FindingRow]:
    """One row for each kind of finding that one event brought."""
    clocks = [one for one in partials if isinstance(one, Clock)]
    now = cluster_time(
        max(one.scheduler_time for one in clocks), (at for one in clocks for at in one.worker_times)
    )
    by_key = defaultdict(list)
    for one in partials:
        if isinstance(one, Candidate) and one.begins <= max(now, one.worker_time) < one.ends:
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
