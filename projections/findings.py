"""The findings table. All but the rebuild's corrections are read off the present state, so each
is gone as soon as it no longer holds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Final, NamedTuple

from resledger.projections.facts import Place, Worker
from resledger.projections.pool import Pool
from resledger.projections.query import Query, Table
from resledger.projections.shard import JOBS_PER_FINDING, Shard
from resledger.projections.topology import Definitions, Topology, admits
from resledger.schemas.rows import FindingRow
from resledger.schemas.times import SECOND, as_datetime, rfc3339
from resledger.schemas.units import amount

LONG_FREEZE: Final = 600 * SECOND
_DETAILS_PER_FINDING: Final = 10


class _Fault(NamedTuple):
    kind: str
    since: Place
    jobs: Iterable[str]
    detail: str


def _scan(shard: Shard, query: Query[FindingRow], topology: Topology) -> Iterator[FindingRow]:
    corrections = defaultdict(list)
    for row in shard.findings:
        corrections[row.worker].append(row)
    # Only what every partition sees may move the clock, or the partition count would matter.
    clock = max(topology.clock, shard.latest_round_at)
    for name in query.workers(shard.pools.keys() | corrections.keys()):
        rows = list(corrections.get(name, ()))
        if pool := shard.pools.get(name):
            now = max(clock, pool.worker.latest_at)
            faults = [
                *_devices(pool.worker),
                *_overloads(pool, shard.overloads.get(name, {})),
                *_trespasses(name, pool.worker, topology.defined, now),
                *_resyncs(pool.worker),
                *_freeze(pool.worker, now),
            ]
            rows += _rows(name, shard.partition, faults)
        yield from sorted(rows, key=query.table.key_of)


def _rows(worker: str, partition: int, faults: list[_Fault]) -> Iterator[FindingRow]:
    """One row for each kind of fault that one event brought."""
    faults.sort(key=lambda fault: (fault.kind, fault.since.offset))
    for (kind, since), group in groupby(faults, key=lambda fault: fault[:2]):
        alike = list(group)
        jobs = sorted({job for fault in alike for job in fault.jobs})[:JOBS_PER_FINDING]
        detail = "; ".join(sorted({fault.detail for fault in alike})[:_DETAILS_PER_FINDING])
        yield FindingRow(
            worker, kind, partition, since.offset, as_datetime(since.at), tuple(jobs), detail
        )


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


def _trespasses(name: str, worker: Worker, defined: Definitions, now: int) -> Iterator[_Fault]:
    for job_id, job in worker.jobs.items():
        if job.account is None:
            continue
        partition = defined.partitions.get(job.partition or "")
        if partition and not admits(partition, job.account):
            detail = f"partition {job.partition} does not admit account {job.account}"
            yield _Fault("account-not-admitted", job.placed, [job_id], detail)
        for reservation in defined.shutting_out(job.account, name, now):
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
                yield _Fault("reserved-for-others", job.placed, [job_id], detail)


def _resyncs(worker: Worker) -> Iterator[_Fault]:
    for job, loss in worker.lost.items():
        detail = f"{job} is gone without finishing, last seen {rfc3339(loss.seen_at)}"
        yield _Fault("jobs-lost", loss.place, [job], detail)
    for job, since in worker.adopted.items():
        yield _Fault(
            "jobs-adopted", since, [job], "the worker has them, and none was seen to start"
        )


def _freeze(worker: Worker, now: int) -> Iterator[_Fault]:
    if worker.frozen_since and now - worker.frozen_since.at > LONG_FREEZE:
        detail = f"frozen for over {LONG_FREEZE // SECOND // 60} minutes, and now {worker.status}"
        yield _Fault("long-freeze", worker.frozen_since, worker.jobs, detail)


FINDINGS: Final = Table(
    "findings", FindingRow, ("worker", "kind", "offset"), _scan, joins_topology=True
)
