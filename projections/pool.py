"""A worker's running totals in the live fold, and the one guard on them."""

from collections import Counter
from collections.abc import Mapping

from resledger.projections.facts import Job, Worker, minus
from resledger.projections.rules import Books


class Pool(Books):
    """`in_use` is read-only from outside, and inside only `shift` writes to it."""

    __slots__ = ("_in_use", "reserved", "worker")

    def __init__(self, worker: Worker, in_use: Mapping[str, int], counts: Counter[str]) -> None:
        super().__init__(counts)
        self.worker = worker
        self.reserved = worker.sum_reservations()
        self._in_use = dict(in_use)

    @property
    def in_use(self) -> Mapping[str, int]:
        return self._in_use

    def shift(self, resource: str, amount: int) -> None:
        if self.worker.frozen_since is None:  # Rule 3: the freeze.
            _add(self._in_use, resource, amount)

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
        for resource, amount in job.charge().items():
            self.shift(resource, sign * amount)


def _add(totals: dict[str, int], resource: str, amount: int) -> None:
    if amount := amount + totals.get(resource, 0):
        totals[resource] = amount
    else:
        totals.pop(resource, None)
