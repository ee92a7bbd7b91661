"""What can be wrong with a worker, read off its present state."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Final, NamedTuple

from resledger.projections.fold.facts import Worker
from resledger.projections.fold.log_point import LogPoint
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.topology import Definitions, admits
from resledger.schemas.amounts import amount
from resledger.schemas.times import END_OF_TIME, SECOND, rfc3339

LONG_FREEZE: Final = 600 * SECOND


class Condition(NamedTuple):
    kind: str
    since: LogPoint
    jobs: Iterable[str]
    detail: str
    begins: int = 0  # It holds while the time is from this until before `ends`.
    ends: int = END_OF_TIME


def conditions(
    name: str, pool: Pool, overloads: Mapping[str, LogPoint], defined: Definitions
) -> list[Condition]:
    worker = pool.worker
    found = list(_devices(worker))
    found.extend(_over_capacity(pool, overloads))
    found.extend(_misplaced_jobs(name, worker, defined))
    found.extend(_resyncs(worker))
    found.extend(_freeze(worker))
    return found


def _devices(worker: Worker) -> Iterator[Condition]:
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
            yield Condition(
                "device-shared", places[1], jobs, f"{len(jobs)} jobs hold {resource} {device}"
            )
        if worker.declared and (resource, device) not in declared:
            since = max(places[0], worker.declared)
            yield Condition(
                "device-undeclared", since, jobs, f"{resource} {device} is not declared"
            )


def _over_capacity(pool: Pool, overloads: Mapping[str, LogPoint]) -> Iterator[Condition]:
    for resource, since in overloads.items():
        used, capacity = pool.in_use.get(resource, 0), pool.worker.capacity.get(resource, 0)
        jobs = [name for name, job in pool.worker.jobs.items() if job.charge().get(resource)]
        detail = f"{resource} in use is {amount(resource, used)} of {amount(resource, capacity)}"
        yield Condition("over-capacity", since, jobs, detail)


def _misplaced_jobs(name: str, worker: Worker, defined: Definitions) -> Iterator[Condition]:
    restricted, is_reserved = defined.restricted, name in defined.reservations_of
    for job_id, job in worker.jobs.items():
        if job.account is None:
            continue
        partition = restricted.get(job.partition or "")
        if partition and not admits(partition, job.account):
            detail = f"partition {job.partition} does not admit account {job.account}"
            yield Condition("account-not-admitted", job.placed, [job_id], detail)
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
                yield Condition(
                    "reserved-for-others",
                    job.placed,
                    [job_id],
                    detail,
                    reservation.start,
                    reservation.end,
                )


def _resyncs(worker: Worker) -> Iterator[Condition]:
    for job, loss in worker.lost.items():
        detail = f"{job} is gone without finishing, last seen {rfc3339(loss.seen_at)}"
        yield Condition("jobs-lost", loss.place, [job], detail)
    for job, since in worker.adopted.items():
        yield Condition(
            "jobs-adopted", since, [job], "the worker has them, and none was seen to start"
        )


def _freeze(worker: Worker) -> Iterator[Condition]:
    if since := worker.frozen_since:
        detail = f"frozen for over {LONG_FREEZE // SECOND // 60} minutes, and now {worker.status}"
        yield Condition("long-freeze", since, worker.jobs, detail, since.at + LONG_FREEZE + 1)
