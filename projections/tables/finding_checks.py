"""What can be wrong with a worker, read off its present state."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Final, NamedTuple

from resledger.projections.fold.arithmetic import exceeds
from resledger.projections.fold.facts import Worker
from resledger.projections.fold.fixed_point import exact, scale
from resledger.projections.fold.log_point import LogPoint
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.topology import Reordering
from resledger.projections.tables.admission import Admission, Reservation
from resledger.schemas.amounts import amount
from resledger.schemas.times import END_OF_TIME, SECOND, rfc3339

LONG_FREEZE: Final = 600 * SECOND

Holders = dict[str, dict[str, list[str]]]  # The jobs, by resource and device.


class Condition(NamedTuple):
    kind: str
    since: LogPoint
    jobs: Iterable[str]
    detail: str
    begins: int = 0  # It holds while the time is from this until before `ends`.
    ends: int = END_OF_TIME


def conditions(
    name: str,
    pool: Pool,
    overloads: Mapping[str, LogPoint],
    allowed: Admission,
    reorderings: Mapping[str, Reordering],
) -> list[Condition]:
    worker = pool.worker
    holders = _holders(worker)
    found = list(_devices(worker, holders, allowed))
    found.extend(_over_capacity(pool, overloads, allowed))
    if worker.is_machine:  # A job's place is judged where it runs, and not again on each counter.
        found.extend(_not_admitted(worker, allowed))
        reservations = allowed.reservations(name)
        wholes = [one for one in reservations if one.whole]
        for reservation in reservations:
            found.extend(_intruders(worker, holders, reservation, wholes))
            if reservation.name in reorderings:
                found.extend(_hazard(worker, reservation, reorderings[reservation.name]))
    found.extend(_resyncs(worker))
    found.extend(_freeze(worker))
    return found


def _holders(worker: Worker) -> Holders:
    """On a counter, devices that it does not declare are some machine's, so their ids repeat."""
    holders: Holders = {}
    for name, job in worker.jobs.items():
        if job.devices is not None:
            for resource, devices in job.devices.items():
                if worker.is_machine or resource in worker.devices:
                    by_device = holders.setdefault(resource, {})
                    for device in set(devices):
                        by_device.setdefault(device, []).append(name)
    return holders


def _devices(worker: Worker, holders: Holders, allowed: Admission) -> Iterator[Condition]:
    for resource, by_device in holders.items():
        declared = set(worker.devices.get(resource, ()))
        for device, jobs in by_device.items():
            places = sorted(worker.jobs[job].placed for job in jobs)
            running = [job for job in jobs if not worker.jobs[job].suspended]
            if len(running) > 1 and _is_overbooked(worker, resource, running, allowed):
                since = sorted(worker.jobs[job].placed for job in running)[1]
                detail = f"{len(running)} jobs hold {resource} {device}"
                yield Condition("device-shared", since, running, detail)
            if worker.declared and device not in declared:
                since = max(places[0], worker.declared)
                yield Condition(
                    "device-undeclared", since, jobs, f"{resource} {device} is not declared"
                )


def _is_overbooked(worker: Worker, resource: str, holders: list[str], allowed: Admission) -> bool:
    """Jobs that reserve fractions may share a device, until those add up to more than one."""
    if all(allowed.may_share(worker.jobs[name], resource) for name in holders):
        return False
    shares = sum([worker.jobs[name].share(resource) for name in holders])
    return exceeds(worker, resource, shares, scale(resource))


def _over_capacity(
    pool: Pool, overloads: Mapping[str, LogPoint], allowed: Admission
) -> Iterator[Condition]:
    if not overloads:
        return
    users: dict[str, list[str]] = {resource: [] for resource in overloads}
    for name, job in pool.worker.jobs.items():
        for resource, charge in job.charge().items():
            if charge and resource in users:
                users[resource].append(name)
    taken = pool.taken
    for resource, since in overloads.items():
        used, capacity = taken.get(resource, 0), pool.worker.capacity.get(resource, 0)
        jobs = [pool.worker.jobs[name] for name in users[resource]]
        shared = [one.charge()[resource] for one in jobs if allowed.may_share(one, resource)]
        least = used - sum(shared) + max(shared, default=0)  # If those all lie on each other.
        if not exceeds(pool.worker, resource, least, capacity):
            continue
        sizes = [amount(resource, exact(resource, one)) for one in (used, capacity)]
        detail = f"{resource} in use is {sizes[0]} of {sizes[1]}"
        yield Condition("over-capacity", since, users[resource], detail)


def _not_admitted(worker: Worker, allowed: Admission) -> Iterator[Condition]:
    for name, job in worker.jobs.items():
        accounts = allowed.restricted.get(job.partition or "")
        if accounts and not accounts.tolerates(job):
            detail = f"partition {job.partition} does not admit account {job.account}"
            yield Condition("account-not-admitted", job.placed, [name], detail)


def _intruders(
    worker: Worker, holders: Holders, reservation: Reservation, wholes: list[Reservation]
) -> Iterator[Condition]:
    taken: dict[str, list[str]] = {}
    if reservation.whole:
        taken = {name: ["the worker"] for name in worker.jobs}
    for resource, places in reservation.devices.items():
        by_device = holders.get(resource, {})
        for device in sorted(places.keys() & by_device.keys(), key=places.__getitem__):
            for name in by_device[device]:
                taken.setdefault(name, []).append(f"{resource} {device}")
    for name, held in taken.items():
        job = worker.jobs[name]
        if not reservation.accounts.tolerates(job) and not reservation.is_overridden(
            job.account, wholes
        ):
            detail = (
                f"reservation {reservation.name} holds {', '.join(held)}, not for {job.account}"
            )
            yield Condition(
                "reserved-for-others",
                job.placed,
                [name],
                detail,
                reservation.start,
                reservation.end,
            )


def _hazard(worker: Worker, reservation: Reservation, change: Reordering) -> Iterator[Condition]:
    """A scheduler that keeps a reservation's GPUs by each worker's position now has them wrong."""
    holds_gpus = "gpu" in reservation.devices or "gpu" in reservation.unnamed
    if holds_gpus or (reservation.whole and worker.capacity.get("gpu")):
        detail = (
            f"{change.detail} while reservation {reservation.name} held GPUs here. That is a "
            "hazard, not a proven fault: the scheduler may keep reserved GPUs by position. "
            "Deleting the reservation and making it again clears it"
        )
        yield Condition("reservation-hazard", change.point, [], detail, 0, reservation.end)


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
