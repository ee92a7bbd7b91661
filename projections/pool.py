"""A worker's running totals in the live fold, and the one guard on them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from resledger.projections.facts import Job, Worker, minus
from resledger.projections.rules import Books
from resledger.schemas.events import Basis


class Pool(Books):
    """`in_use` is read-only from outside, and inside only `shift` writes to it."""

    __slots__ = ("_distinct", "_holders", "_in_use", "moved", "reserved", "worker")

    def __init__(self, worker: Worker, in_use: Mapping[str, int], counts: Counter[str]) -> None:
        super().__init__(counts)
        self.worker = worker
        self.reserved = worker.sum_reservations()
        self._in_use = dict(in_use)
        self.moved = False  # Set by any change to a total. Whoever watches them clears it.
        # Kept only from the first time that the distinct figure is asked for.
        self._distinct: dict[str, int] = {}
        self._holders: dict[tuple[str, str], int] | None = None

    @property
    def in_use(self) -> Mapping[str, int]:
        return self._in_use

    def figures(self, basis: Basis) -> Mapping[str, int]:
        """What a report on that basis is compared with."""
        if basis == "charged":
            return self._in_use
        if basis == "reserved":
            return self.reserved
        if self._holders is None:
            self._holders = {}
            for job in self.worker.jobs.values():
                self._book_distinct(self._holders, job, 1)
        return self._distinct

    def is_held(self, resource: str, device: str) -> bool:
        self.figures("distinct")
        return (resource, device) in (self._holders or ())

    def shift(self, resource: str, amount: int) -> None:
        if self.worker.frozen_since is None:  # Rule 3: the freeze.
            _add(self._in_use, resource, amount)
        self.moved = True

    def charge(self, job: Job) -> None:
        self._book(job, 1)

    def release(self, job: Job) -> None:
        self._book(job, -1)

    def thaw(self) -> None:
        for resource, amount in minus(self.worker.sum_charges(), self._in_use).items():
            self.shift(resource, amount)

    def _book(self, job: Job, sign: int) -> None:
        for resource, amount in job.reserved.items():
            _add(self.reserved, resource, sign * amount)
        for resource, amount in (job.charge() if job.samples else job.reserved).items():
            self.shift(resource, sign * amount)
        if self._holders is not None:
            self._book_distinct(self._holders, job, sign)

    def _book_distinct(self, holders: dict[tuple[str, str], int], job: Job, sign: int) -> None:
        """A device counts once however many jobs hold it. A job that names none counts whole."""
        for resource, amount in job.reserved.items():
            devices = (job.devices or {}).get(resource)
            for device in devices or ():
                held = (resource, device) in holders
                _add(holders, (resource, device), sign)
                _add(self._distinct, resource, ((resource, device) in holders) - held)
            if not devices:
                _add(self._distinct, resource, sign * amount)


def _add(totals: dict[Any, int], resource: object, amount: int) -> None:
    if amount := amount + totals.get(resource, 0):
        totals[resource] = amount
    else:
        totals.pop(resource, None)
