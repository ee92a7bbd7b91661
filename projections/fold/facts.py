"""What the log says about a worker and its jobs. No total is kept here: see `pool`.

Amounts are in `fixed_point`. There are millions of jobs, so they are plain classes, which compile
to C structs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from sys import intern
from typing import Final, cast, final

from mypy_extensions import mypyc_attr

from resledger.projections.fold.fixed_point import fixed, scale
from resledger.projections.fold.holds import (
    ABSENT,
    Hold,
    are_equal,
    chain,
    find_hold,
    unchain,
    without,
)
from resledger.projections.fold.log_point import LogPoint, Loss
from resledger.schemas.amounts import Amount
from resledger.schemas.events import MAX_RESOURCES, Kind, Status

NEVER: Final = -1  # Before every event.

Labels = tuple[str | None, ...]  # A job's alias, account, user, partition and QOS.
_UNLABELLED: Final[Labels] = (None,) * 5


@lru_cache(maxsize=1 << 14)
def _shared(labels: Labels) -> Labels:
    """Or a million jobs would each keep their own."""
    return labels[:1] + tuple([intern(one) if one else None for one in labels[1:]])


@lru_cache(maxsize=256)
def shared_capacity(amounts: tuple[tuple[str, int], ...]) -> dict[str, int]:
    """Workers come in few sizes. A capacity is only ever replaced whole."""
    return dict(amounts)


@final
@mypyc_attr(acyclic=True)
class Job:
    __slots__ = (
        "billed",
        "changed_at",
        "devices",
        "double_booked",
        "estimated",
        "first_hold",
        "is_rerun",
        "labels",
        "placed_at",
        "placed_offset",
        "resumed_at",
        "started_at",
        "suspended",
        "suspended_at",
    )

    def __init__(self, started_at: int, changed_at: int) -> None:
        self.started_at = started_at
        self.changed_at = changed_at
        self.first_hold: Hold | None = None
        self.labels = _UNLABELLED
        self.devices: dict[str, tuple[str, ...]] | None = None
        self.billed: dict[str, int] | None = None
        self.placed_offset = self.placed_at = NEVER
        self.suspended_at = self.resumed_at = NEVER  # Of its last suspension.
        # The flags come last, so that they are packed into one word.
        self.is_rerun = False  # Whether an earlier run had the same id.
        self.estimated = self.double_booked = self.suspended = False

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Job)
            and are_equal(self.first_hold, other.first_hold)
            and self.started_at == other.started_at
            and self.changed_at == other.changed_at
            and self.is_rerun == other.is_rerun
            and (self.labels is other.labels or self.labels == other.labels)
            and (self.devices is other.devices or self.devices == other.devices)
            and self.placed_offset == other.placed_offset
            and self.placed_at == other.placed_at
            and (self.billed is other.billed or self.billed == other.billed)
            and self.estimated == other.estimated
            and self.double_booked == other.double_booked
            and self.suspended == other.suspended
            and self.suspended_at == other.suspended_at
            and self.resumed_at == other.resumed_at
        )

    def sample(self, resource: str) -> int:
        hold = self.find(resource)
        return ABSENT if hold is None else hold.sample

    def hold(self, resource: str) -> Hold | None:
        """The job's own hold on that resource, to take a sample. None if it has no room for one."""
        hold = self.find(resource)
        if hold is not None and hold.sample != ABSENT:
            return hold
        if hold is None and len(self.holds) >= MAX_RESOURCES:
            return None
        last_own, shared = None, self.first_hold
        while shared is not None and shared.sample != ABSENT:
            last_own, shared = shared, shared.next
        reserved = ABSENT if hold is None else hold.reserved
        own = Hold(resource, reserved, ABSENT, without(shared, hold))
        if last_own is None:
            self.first_hold = own
        else:
            last_own.next = own
        return own

    def find(self, resource: str) -> Hold | None:
        return find_hold(self.first_hold, resource)

    def reserve(self, stated: Mapping[str, Amount]) -> None:
        """Replace the reservation by an event's, and keep the samples that there is room for."""
        amounts = cast("dict[str, Amount]", stated)  # Compiled, a dict is read far more quickly.
        holds = [(name, fixed(name, n), self.sample(name)) for name, n in amounts.items()]
        for hold in self.holds:
            if (
                hold.sample != ABSENT
                and hold.resource not in amounts
                and len(holds) < MAX_RESOURCES
            ):
                holds.append((hold.resource, ABSENT, hold.sample))
        self.first_hold = chain(holds)

    def share(self, resource: str) -> int:
        """How much it holds of each of its devices: all, unless it reserves a fraction."""
        hold, whole = self.find(resource), scale(resource)
        if hold is None or hold.reservation() % whole == 0 or not self.devices:
            return whole
        return min(whole, hold.reserved // max(1, len(self.devices.get(resource, ()))))

    def label(self, given: Labels) -> None:
        """Take whichever labels are given."""
        if self.labels is _UNLABELLED:
            self.labels = _shared(given)
        elif given != self.labels:
            self.labels = _shared(tuple([new or old for new, old in zip(given, self.labels)]))

    def set_suspended(self, suspended: bool, at: int) -> None:
        if suspended and not self.suspended:
            self.suspended_at, self.resumed_at = at, NEVER
        elif self.suspended and not suspended:
            self.resumed_at = at
        self.suspended = suspended

    def place(self, offset: int, at: int) -> None:
        self.placed_offset, self.placed_at = offset, at

    @property
    def holds(self) -> list[Hold]:
        return unchain(self.first_hold)

    @property
    def alias(self) -> str | None:
        return self.labels[0]

    @property
    def account(self) -> str | None:
        return self.labels[1]

    @property
    def user(self) -> str | None:
        return self.labels[2]

    @property
    def partition(self) -> str | None:
        return self.labels[3]

    @property
    def qos(self) -> str | None:
        return self.labels[4]

    @property
    def placed(self) -> LogPoint:
        """Where it got its account, partition and devices."""
        return LogPoint(self.placed_offset, self.placed_at)

    @property
    def reserved(self) -> dict[str, int]:
        return {hold.resource: hold.reserved for hold in self.holds if hold.reserved != ABSENT}

    @property
    def samples(self) -> dict[str, int]:
        return {hold.resource: hold.sample for hold in self.holds if hold.sample != ABSENT}

    def charge(self) -> dict[str, int]:
        return {
            hold.resource: hold.charge()
            for hold in self.holds
            if hold.reserved != ABSENT or hold.sample > 0
        }


@final
@dataclass(eq=False)
class Worker:
    status: Status = "OK"
    capacity: dict[str, int] = field(default_factory=dict)
    devices: dict[str, tuple[str, ...]] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)
    ends: dict[str, int] = field(default_factory=dict)
    losses: dict[str, int] = field(default_factory=dict)  # When each lost job was lost.
    latest_at: int = NEVER
    declared_at: int = NEVER
    status_at: int = NEVER
    resynced_at: int = NEVER
    reported_at: dict[str, int] = field(default_factory=dict)
    frozen_since: LogPoint | None = None
    declared: LogPoint | None = None  # Where it got its devices.
    # Since the last complete resync, and not since accounted for.
    lost: dict[str, Loss] = field(default_factory=dict)
    adopted: dict[str, LogPoint] = field(default_factory=dict)
    kind: Kind = "machine"
    reason: str | None = None  # For its status.
    accounted_until: int = NEVER  # The latest end among its accounted runs.

    def __eq__(self, other: object) -> bool:
        """The one that `dataclass` writes is not compiled, and each round compares every worker."""
        return (
            isinstance(other, Worker)
            and self.status == other.status
            and self.capacity == other.capacity
            and self.devices == other.devices
            and self.jobs == other.jobs
            and self.ends == other.ends
            and self.losses == other.losses
            and self.latest_at == other.latest_at
            and self.declared_at == other.declared_at
            and self.status_at == other.status_at
            and self.resynced_at == other.resynced_at
            and self.reported_at == other.reported_at
            and self.frozen_since == other.frozen_since
            and self.declared == other.declared
            and self.lost == other.lost
            and self.adopted == other.adopted
            and self.kind == other.kind
            and self.reason == other.reason
            and self.accounted_until == other.accounted_until
        )

    @property
    def frozen(self) -> bool:
        return self.frozen_since is not None

    @property
    def is_machine(self) -> bool:
        """Any other pool is a counter, whose jobs some machine has too."""
        return self.kind == "machine"

    @property
    def listed(self) -> bool:
        return self.status != "REMOVED" or bool(self.jobs)

    @property
    def offered(self) -> dict[str, int]:
        return {} if self.status == "REMOVED" else self.capacity
