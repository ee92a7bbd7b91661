"""A worker's running totals in the live fold, and the one guard on them."""

from collections import Counter
from typing import final

from resledger.projections.fold.arithmetic import Sums, add, exceeds, minus, on_loan, sum_jobs
from resledger.projections.fold.facts import Job, Worker
from resledger.projections.fold.fixed_point import scale
from resledger.projections.fold.holds import Hold
from resledger.projections.fold.rules import ChargeListener
from resledger.schemas.events import Basis


@final
class Pool(ChargeListener):
    """What it gives out are copies, and inside only `shift` writes to the totals."""

    __slots__ = ("_distinct", "_holders", "_sums", "observer", "shifted", "worker")

    def __init__(self, worker: Worker, in_use: dict[str, int], counts: Counter[str]) -> None:
        super().__init__(counts)
        self.worker = worker
        self._sums = Sums()
        for resource, amount in in_use.items():
            self._sums.add(resource, amount, 0)
        for resource, amount in sum_jobs(worker).reserved.items():
            self._sums.add(resource, 0, amount)
        self.observer: ChargeListener | None = None  # Hears all that the rules tell this pool.
        self.shifted: list[str] = []  # The resources written to, until the shard clears it.
        # Kept only from the first time that the distinct figure is asked for.
        self._distinct: dict[str, int] = {}
        self._holders: dict[tuple[str, str], int] | None = None

    def shift(self, resource: str, charged: int, reserved: int = 0) -> None:
        frozen = self.worker.frozen_since is not None
        self._sums.add(resource, 0 if frozen else charged, reserved)  # Rule 3: the freeze.
        self.shifted.append(resource)

    def charge(self, name: str, job: Job) -> None:
        for hold in job.holds:
            self.shift(hold.resource, hold.charge(), hold.reservation())
        if self._holders is not None:
            self._book_distinct(self._holders, job, 1)
        if self.observer is not None:
            self.observer.charge(name, job)

    def release(self, name: str, job: Job) -> None:
        if self.observer is not None:
            self.observer.release(name, job)
        # Not `charge` with a sign: compiled, multiplying a negative takes the slow path.
        for hold in job.holds:
            self.shift(hold.resource, -hold.charge(), -hold.reservation())
        if self._holders is not None:
            self._book_distinct(self._holders, job, -1)

    def resample(self, name: str, hold: Hold, previous: int) -> None:
        self.shift(hold.resource, hold.charge() - previous)
        if self.observer is not None:
            self.observer.resample(name, hold, previous)

    def ignore_sample(self, name: str, resource: str, sample: int, reason: str) -> None:
        self.counts[reason] += 1
        if self.observer is not None:
            self.observer.ignore_sample(name, resource, sample, reason)

    def thaw(self) -> None:
        for resource, amount in minus(sum_jobs(self.worker).charged, self.in_use).items():
            self.shift(resource, amount)

    def has_totals(self, sums: Sums) -> bool:
        return self._sums.equals(sums)

    @property
    def in_use(self) -> dict[str, int]:
        return self._sums.charged

    @property
    def reserved(self) -> dict[str, int]:
        return self._sums.reserved

    @property
    def taken(self) -> dict[str, int]:
        """What is in use, counting once what a suspended job has lent to another."""
        return minus(self.in_use, on_loan(self.worker))

    def figure(self, basis: Basis, resource: str) -> int:
        """What a report on that basis is compared with."""
        if basis == "distinct":
            self.count_devices()
            return self._distinct.get(resource, 0)
        both = self._sums.by_resource.get(resource)
        return 0 if both is None else both.charged if basis == "charged" else both.reserved

    def figures(self, basis: Basis) -> dict[str, int]:
        if basis == "distinct":
            self.count_devices()
            return self._distinct.copy()
        return self.in_use if basis == "charged" else self.reserved

    def resources(self) -> list[str]:
        return list(self._sums.by_resource)

    def is_overloaded(self, resource: str) -> bool:
        """What is not declared has no limit, except that a machine has none of it to reserve.

        Only machines and licenses can run out. Any other limit is a policy, which a scheduler may
        rightly override, or lower beneath what is running.
        """
        both, capacity = self._sums.by_resource.get(resource), self.worker.capacity
        if both is None or not exceeds(
            self.worker, resource, both.charged, capacity.get(resource, 0)
        ):
            return False
        if self.worker.is_machine:
            return both.reserved != 0 or resource in capacity
        return self.worker.kind == "license" and resource in capacity

    def unshared(self, job: Job) -> dict[str, int]:
        """What a job that is charged adds to the distinct figure."""
        holders, amounts = self.count_devices(), job.reserved
        for resource, devices in _shareable(job).items():
            if devices and resource in amounts:
                alone = sum(holders.get((resource, one), 1) == 1 for one in devices)
                amounts[resource] = alone * scale(resource)
        return amounts

    def count_devices(self) -> dict[tuple[str, str], int]:
        if self._holders is None:
            self._holders = {}
            for job in self.worker.jobs.values():
                self._book_distinct(self._holders, job, 1)
        return self._holders

    def _book_distinct(self, holders: dict[tuple[str, str], int], job: Job, sign: int) -> None:
        """A device counts once however many jobs hold it. A job that names none counts whole."""
        for resource, amount in job.reserved.items():
            devices = _shareable(job).get(resource)
            for device in devices or ():
                held = (resource, device) in holders
                add(holders, (resource, device), sign)
                more = ((resource, device) in holders) - held
                add(self._distinct, resource, more * scale(resource))
            if not devices:
                add(self._distinct, resource, sign * amount)


def _shareable(job: Job) -> dict[str, tuple[str, ...]]:
    """The scheduler took a double-booked job's devices to be free, so sharing is no excuse."""
    return {} if job.devices is None or job.double_booked else job.devices
