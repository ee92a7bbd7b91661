"""Arithmetic on amounts by resource. A sum leaves its zeros out."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Final, TypeVar, final

from mypy_extensions import mypyc_attr

from resledger.projections.fold.facts import Job, Worker
from resledger.projections.fold.fixed_point import may_be_rounded

T = TypeVar("T")

_SAMPLED_JOBS: Final = 1000  # Or each event of a long queue would look at all of it.


@final
@mypyc_attr(acyclic=True)
class Sum:
    __slots__ = ("charged", "reserved")

    def __init__(self) -> None:
        self.charged = 0
        self.reserved = 0


@final
class Sums:
    """The charges and the reservations of some jobs."""

    __slots__ = ("by_resource",)

    def __init__(self) -> None:
        self.by_resource: dict[str, Sum] = {}

    def add(self, resource: str, charged: int, reserved: int) -> None:
        both = self.by_resource.get(resource)
        if both is None:
            both = self.by_resource[resource] = Sum()
        both.charged += charged
        both.reserved += reserved
        if both.charged == 0 and both.reserved == 0:
            del self.by_resource[resource]

    def equals(self, other: "Sums") -> bool:
        for resource, mine in self.by_resource.items():
            theirs = other.by_resource.get(resource)
            if theirs is None or mine.charged != theirs.charged or mine.reserved != theirs.reserved:
                return False
        return len(self.by_resource) == len(other.by_resource)

    def add_job(self, job: Job) -> None:
        for hold in job.holds:
            self.add(hold.resource, hold.charge(), hold.reservation())

    @property
    def charged(self) -> dict[str, int]:
        return {name: both.charged for name, both in self.by_resource.items() if both.charged}

    @property
    def reserved(self) -> dict[str, int]:
        return {name: both.reserved for name, both in self.by_resource.items() if both.reserved}


def sum_jobs(worker: Worker) -> Sums:
    sums = Sums()
    for job in worker.jobs.values():
        sums.add_job(job)
    return sums


@final
class AccountSums:
    def __init__(self) -> None:
        self.jobs: set[str] = set()  # One on several workers has one id.
        self.every = Sums()
        self.frozen = Sums()  # Of its jobs on frozen workers.


def sum_by_account(workers: list[Worker]) -> dict[str | None, AccountSums]:
    accounts: dict[str | None, AccountSums] = {}
    for worker in workers:
        for name, job in worker.jobs.items():
            sums = accounts.get(job.account)
            if sums is None:
                sums = accounts[job.account] = AccountSums()
            sums.jobs.add(name)
            sums.every.add_job(job)
            if worker.frozen:
                sums.frozen.add_job(job)
    return accounts


def on_loan(worker: Worker) -> dict[str, int]:
    """How much of what suspended jobs are charged for is devices that other jobs also hold."""
    suspended = [job for job in worker.jobs.values() if job.suspended]
    if not suspended or not worker.is_machine:
        return {}
    held: set[tuple[str, str]] = set()
    lent: dict[str, int] = {}
    for job in [job for job in worker.jobs.values() if not job.suspended] + suspended:
        for resource, devices in (job.devices or {}).items():
            if job.suspended:
                shared = sum([(resource, one) in held for one in devices])
                add(lent, resource, shared * job.share(resource))
            held.update([(resource, one) for one in devices])
    return lent


def exceeds(worker: Worker, resource: str, amount: int, limit: int) -> bool:
    """Whether a sum over the worker's jobs does, by more than rounding accounts for.

    Each job's amount is off by half a millionth at most: six of a sixth each come to 1.000002.
    """
    if amount <= limit:
        return False
    needed = 2 * (amount - limit) - 1  # So many rounded amounts could account for it.
    if needed > len(worker.jobs):
        return True
    rounded = 0
    for job in islice(worker.jobs.values(), _SAMPLED_JOBS):
        hold = job.find(resource)
        rounded += hold is not None and (
            may_be_rounded(resource, hold.reservation()) or may_be_rounded(resource, hold.charge())
        )
    return rounded * len(worker.jobs) < needed * min(len(worker.jobs), _SAMPLED_JOBS)


def add(totals: dict[T, int], key: T, amount: int) -> None:
    if amount := amount + totals.get(key, 0):
        totals[key] = amount
    elif key in totals:
        del totals[key]


def total(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    sums: dict[str, int] = {}
    for part in parts:
        for resource, amount in part.items():
            add(sums, resource, amount)
    return sums


def minus(amounts: dict[str, int], others: dict[str, int]) -> dict[str, int]:
    left = {resource: amount for resource, amount in amounts.items() if amount}
    for resource, amount in others.items():
        add(left, resource, -amount)
    return left


def by_name(by_resource: Mapping[str, T]) -> dict[str, T]:
    return dict(sorted(by_resource.items()))
