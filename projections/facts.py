"""What the log says about a worker and its jobs. No total is kept here: see `pool`."""

from collections.abc import Iterable, Mapping
from typing import Final, TypeVar

from msgspec import Struct

from resledger.schemas.events import Status

T = TypeVar("T")

NEVER: Final = -1  # Before every event.


class Place(Struct, frozen=True, order=True, gc=False):
    """An event's offset and time, kept so that a finding can say where something began."""

    offset: int
    at: int


class Loss(Struct, frozen=True, gc=False):
    place: Place
    seen_at: int  # The job's last change.


class Job(Struct, gc=False):
    reserved: dict[str, int]
    samples: dict[str, int]
    started_at: int
    changed_at: int
    placed: Place  # Where it got its account, partition and devices.
    account: str | None = None
    user: str | None = None
    partition: str | None = None
    devices: dict[str, tuple[str, ...]] | None = None

    def charge(self) -> dict[str, int]:
        """Rule 2: per resource, the larger of the reservation and the last sample.

        Often this is `reserved` itself, which is only ever replaced and so is safe to keep.
        """
        charge = self.reserved
        for resource, sample in self.samples.items():
            if sample > charge.get(resource, 0):
                charge = dict(charge) if charge is self.reserved else charge
                charge[resource] = sample
        return charge


class Worker(Struct, gc=False):
    status: Status = "OK"
    capacity: dict[str, int] = {}
    devices: dict[str, tuple[str, ...]] = {}
    jobs: dict[str, Job] = {}
    ends: dict[str, int] = {}
    latest_at: int = NEVER
    declared_at: int = NEVER
    status_at: int = NEVER
    resynced_at: int = NEVER
    reported_at: dict[str, int] = {}
    frozen_since: Place | None = None
    declared: Place | None = None  # Where it got its devices.
    # Since the last complete resync, and not since accounted for.
    lost: dict[str, Loss] = {}
    adopted: dict[str, Place] = {}

    @property
    def frozen(self) -> bool:
        return self.frozen_since is not None

    @property
    def listed(self) -> bool:
        return self.status != "REMOVED" or bool(self.jobs)

    @property
    def offered(self) -> Mapping[str, int]:
        return {} if self.status == "REMOVED" else self.capacity

    def sum_charges(self) -> dict[str, int]:
        return total(job.charge() for job in self.jobs.values())

    def sum_reservations(self) -> dict[str, int]:
        return total(job.reserved for job in self.jobs.values())


def total(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """The sum by resource, with zeros left out."""
    sums: dict[str, int] = {}
    for part in parts:
        for resource, amount in part.items():
            sums[resource] = sums.get(resource, 0) + amount
    return {resource: amount for resource, amount in sums.items() if amount}


def by_name(by_resource: Mapping[str, T]) -> dict[str, T]:
    return dict(sorted(by_resource.items()))


def minus(amounts: Mapping[str, int], others: Mapping[str, int]) -> dict[str, int]:
    return total((amounts, {resource: -amount for resource, amount in others.items()}))
