"""What can be wrong with a worker, read off its present state."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Final, NamedTuple

from resledger.projections.fold.facts import Worker
from resledger.projections.fold.log_point import Place
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.topology import Definitions, admits
from resledger.schemas.amounts import amount
from resledger.schemas.times import END_OF_TIME, SECOND, rfc3339

LONG_FREEZE: Final = 600 * SECOND


class Fault(NamedTuple):
    kind: str
    since: Place
    jobs: Iterable[str]
    detail: str
    begins: int = 0  # It holds while the log's latest time is from this until before `ends`.
    ends: int = END_OF_TIME


def faults(
    name: str, pool: Pool, overloads: Mapping[str, Place], defined: Definitions
) -> list[Fault]:
    worker = pool.worker
    found = list(_devices(worker))
    found.extend(_overloads(pool, overloads))
    found.extend(_trespasses(name, worker, defined))
    found.extend(_resyncs(worker))
    found.extend(_freeze(worker))
    return found


def _devices(worker: Worker) -> Iterator[Fault]:
    holders: dict[tuple[str, str], list[str]] = {}
    for name, job in worker.jobs.items():
        if job.devices is not None:
            for resource, devices in job.devices.items():
                for device in set(devices):
                    holders.setdefault((resource, device), []).append(name)
    declared = {(resource, one) for resource, devices in worker.devices.items() for one in devices}
    for (resource, device), jobs in holders.items():
        places = sorted(worker.jobs[job].placed for job in jobs)
        if len(jobs) > 1:
            yield Fault(
                "device-shared", places[1], jobs, f"{len(jobs)} jobs hold {resource} {device}"
            )
        if worker.declared and (resource, device) not in declared:
            since = max(places[0], worker.declared)
            yield Fault("device-undeclared", since, jobs, f"{resource} {device} is not declared")


def _overloads(pool: Pool, overloads: Mapping[str, Place]) -> Iterator[Fault]:
    for resource, since in overloads.items():
        used, capacity = pool.in_use.get(resource, 0), pool.worker.capacity.get(resource, 0)
        jobs = [name for name, job in pool.worker.jobs.items() if job.charge().get(resource)]
        detail = f"{resource} in use is {amount(resource, used)} of {amount(resource, capacity)}"
        yield Fault("over-capacity", since, jobs, detail)


def _trespasses(name: str, worker: Worker, defined: Definitions) -> Iterator[Fault]:
    restricted, is_reserved = defined.restricted, name in defined.reservations_of
    for job_id, job in worker.jobs.items():
        if job.account is None:
            continue
        partition = restricted.get(job.partition or "")
        if partition and not admits(partition, job.account):
            detail = f"partition {job.partition} does not admit account {job.account}"
            yield Fault("account-not-admitted", job.placed, [job_id], detail)
        for reservation in defined.shutting_out(job.account, name) if is_reserved else []:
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
                yield Fault(
                    "reserved-for-others",
                    job.placed,
                    [job_id],
                    detail,
                    reservation.start,
                    reservation.end,
                )


def _resyncs(worker: Worker) -> Iterator[Fault]:
    for job, loss in worker.lost.items():
        detail = f"{job} is gone without finishing, last seen {rfc3339(loss.seen_at)}"
        yield Fault("jobs-lost", loss.place, [job], detail)
    for job, since in worker.adopted.items():
        yield Fault("jobs-adopted", since, [job], "the worker has them, and none was seen to start")


def _freeze(worker: Worker) -> Iterator[Fault]:
    if since := worker.frozen_since:
        detail = f"frozen for over {LONG_FREEZE // SECOND // 60} minutes, and now {worker.status}"
        yield Fault("long-freeze", since, worker.jobs, detail, since.at + LONG_FREEZE + 1)
