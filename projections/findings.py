"""The findings table. All but the rebuild's corrections are read off the present state, so each
is gone as soon as it no longer holds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from resledger.projections.facts import Place, Worker
from resledger.projections.pool import Pool
from resledger.projections.query import Query, Table
from resledger.projections.shard import JOBS_PER_FINDING, Shard
from resledger.projections.topology import Definitions, Topology, admits
from resledger.schemas.rows import FindingRow
from resledger.schemas.times import END_OF_TIME, SECOND, as_datetime, rfc3339
from resledger.schemas.units import amount

LONG_FREEZE: Final = 600 * SECOND
_DETAILS_PER_FINDING: Final = 10


class _Fault(NamedTuple):
    kind: str
    since: Place
    jobs: Iterable[str]
    detail: str
    begins: int = 0  # It holds while the log's latest time is from this until before `ends`.
    ends: int = END_OF_TIME


class Candidate(Struct, tag=True):
    row: FindingRow
    begins: int = 0
    ends: int = END_OF_TIME


class Clock(Struct, tag=True):
    latest_at: int


def _scan(
    shard: Shard, query: Query[FindingRow], topology: Topology
) -> Iterator[Candidate | Clock]:
    yield Clock(max(topology.clock, shard.latest_at))
    yield from map(Candidate, shard.findings)
    for name, pool in query.pools(shard):
        for kind, since, jobs, detail, begins, ends in chain(
            _devices(pool.worker),
            _overloads(pool, shard.overloads.get(name, {})),
            _trespasses(name, pool.worker, topology.defined),
            _resyncs(pool.worker),
            _freeze(pool.worker),
        ):
            some = tuple(sorted(jobs)[:JOBS_PER_FINDING])
            row = FindingRow(
                name, kind, shard.partition, since.offset, as_datetime(since.at), some, detail
            )
            yield Candidate(row, begins, ends)


def _add_up(
    shares: list[Candidate | Clock], shards: int, topology: Topology
) -> Iterator[FindingRow]:
    """One row for each kind of fault that one event brought."""
    now = max(share.latest_at for share in shares if isinstance(share, Clock))
    by_key = defaultdict(list)
    for share in shares:
        if isinstance(share, Candidate) and share.begins <= max(now, 0) < share.ends:
            by_key[FINDINGS.key_of(share.row)].append(share.row)
    for alike in by_key.values():
        jobs = sorted({job for row in alike for job in row.jobs})[:JOBS_PER_FINDING]
        details = sorted({row.detail for row in alike})[:_DETAILS_PER_FINDING]
        yield replace(alike[0], jobs=tuple(jobs), detail="; ".join(details))


def _devices(worker: Worker) -> Iterator[_Fault]:
    holders: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, job in worker.jobs.items():
        for resource, devices in (job.devices or {}).items():
            for device in set(devices):
                holders[resource, device].append(name)
    declared = {(resource, one) for resource, devices in worker.devices.items() for one in devices}
    for (resource, device), jobs in holders.items():
        places = sorted(worker.jobs[job].placed for job in jobs)
        if len(jobs) > 1:
            yield _Fault(
                "device-shared", places[1], jobs, f"{len(jobs)} jobs hold {resource} {device}"
            )
        if worker.declared and (resource, device) not in declared:
            since = max(places[0], worker.declared)
            yield _Fault("device-undeclared", since, jobs, f"{resource} {device} is not declared")


def _overloads(pool: Pool, overloads: Mapping[str, Place]) -> Iterator[_Fault]:
    for resource, since in overloads.items():
        used, capacity = pool.in_use.get(resource, 0), pool.worker.capacity.get(resource, 0)
        jobs = [name for name, job in pool.worker.jobs.items() if job.charge().get(resource)]
        detail = f"{resource} in use is {amount(resource, used)} of {amount(resource, capacity)}"
        yield _Fault("over-capacity", since, jobs, detail)


def _trespasses(name: str, worker: Worker, defined: Definitions) -> Iterator[_Fault]:
    for job_id, job in worker.jobs.items():
        if job.account is None:
            continue
        partition = defined.partitions.get(job.partition or "")
        if partition and not admits(partition, job.account):
            detail = f"partition {job.partition} does not admit account {job.account}"
            yield _Fault("account-not-admitted", job.placed, [job_id], detail)
        for reservation in defined.shutting_out(job.account, name):
            taken = [
                f"{resource} {device}"
                for resource, devices in (reservation.devices or {}).items()
                for device in devices
                if device in (job.devices or {}).get(resource, ())
            ]
            if taken or reservation.devices is None:
                held = ", ".join(taken) or "the worker"
                detail = (
                    f"reservation {reservation.reservation} holds {held}, not for {job.account}"
                )
                yield _Fault(
                    "reserved-for-others",
                    job.placed,
                    [job_id],
                    detail,
                    reservation.start,
                    reservation.end,
                )


def _resyncs(worker: Worker) -> Iterator[_Fault]:
    for job, loss in worker.lost.items():
        detail = f"{job} is gone without finishing, last seen {rfc3339(loss.seen_at)}"
        yield _Fault("jobs-lost", loss.place, [job], detail)
    for job, since in worker.adopted.items():
        yield _Fault(
            "jobs-adopted", since, [job], "the worker has them, and none was seen to start"
        )


def _freeze(worker: Worker) -> Iterator[_Fault]:
    if since := worker.frozen_since:
        detail = f"frozen for over {LONG_FREEZE // SECOND // 60} minutes, and now {worker.status}"
        yield _Fault("long-freeze", since, worker.jobs, detail, since.at + LONG_FREEZE + 1)


FINDINGS: Final[Table[FindingRow]] = Table(
    "findings",
    FindingRow,
    ("worker", "kind", "offset"),
    _scan,
    _add_up,
    Candidate | Clock,
    joins_topology=True,
)
