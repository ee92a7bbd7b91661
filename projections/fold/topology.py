"""The cluster's partitions, reservations and accounts. They join pools by name only."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.log_point import LogPoint
from resledger.projections.fold.rules import Refusal
from resledger.schemas import hosts
from resledger.schemas.events import (
    AccountDefined,
    AccountingRead,
    PartitionDefined,
    PartitionRemoved,
    ReservationDefined,
    ReservationRemoved,
    TopologyEvent,
    WorkersOrdered,
)


def subject(event: TopologyEvent) -> tuple[str, str]:
    if isinstance(event, PartitionDefined | PartitionRemoved):
        return "partition", event.partition
    if isinstance(event, ReservationDefined | ReservationRemoved):
        return "reservation", event.reservation
    if isinstance(event, AccountDefined):
        return "account", event.account
    if isinstance(event, AccountingRead):
        return "scheduler", "accounting"
    return "scheduler", "workers" if isinstance(event, WorkersOrdered) else "controller"


class Reordering(NamedTuple):
    """The scheduler's list of workers changed."""

    point: LogPoint
    detail: str


def describe_order(before: Sequence[str], after: Sequence[str]) -> str:
    had, has = set(before), set(after)
    moves = {"added": has - had, "removed": had - has}
    told = [f"{hosts.collect(some)} {move}" for move, some in moves.items() if some]
    if [one for one in before if one in has] != [one for one in after if one in had]:
        told.append("workers reordered")
    return ", ".join(told)


class Definitions:
    """What is defined at one point in the log, indexed by worker when first asked."""

    def __init__(self, events: Sequence[TopologyEvent]) -> None:
        self.partitions = {e.partition: e for e in events if isinstance(e, PartitionDefined)}
        self.parents = {e.account: e.parent for e in events if isinstance(e, AccountDefined)}
        self._reservations = [e for e in events if isinstance(e, ReservationDefined)]

    @cached_property
    def partitions_of(self) -> Mapping[str, tuple[str, ...]]:
        index = defaultdict(list)
        for name, partition in sorted(self.partitions.items()):
            for worker in set(partition.workers):
                index[worker].append(name)
        return {worker: tuple(names) for worker, names in index.items()}

    @cached_property
    def reservations_of(self) -> Mapping[str, list[ReservationDefined]]:
        index = defaultdict(list)
        for reservation in sorted(self._reservations, key=lambda one: one.reservation):
            for worker in set(reservation.workers):
                index[worker].append(reservation)
        return dict(index)


class Topology:
    def __init__(self) -> None:
        self.offset = 0  # The next one to fold.
        self.counts: Counter[str] = Counter()
        self.clock = NEVER  # It is at least this late.
        # A removal is kept too, so that an older definition that comes late stays stale.
        self.latest: dict[tuple[str, str], TopologyEvent] = {}
        self.reorderings: dict[str, Reordering] = {}  # The first in each reservation's life.
        self._defined: Definitions | None = None

    @property
    def defined(self) -> Definitions:
        self._defined = self._defined or Definitions(list(self.latest.values()))
        return self._defined

    def apply(self, offset: int, event: TopologyEvent) -> Refusal:
        """Rule 1."""
        key = subject(event)
        if key in self.latest and event.at < self.latest[key].at:
            refusal = f"stale-{key[0]}"
            self.counts[refusal] += 1
            return refusal
        self._note_reordering(offset, self.latest.get(key), event)
        self.latest[key], self._defined = event, None
        self.clock = max(self.clock, event.at)
        return None

    def _note_reordering(self, offset: int, old: TopologyEvent | None, new: TopologyEvent) -> None:
        if isinstance(new, ReservationRemoved):
            self.reorderings.pop(new.reservation, None)
        if not isinstance(old, WorkersOrdered) or not isinstance(new, WorkersOrdered):
            return
        change = Reordering(LogPoint(offset, new.at), describe_order(old.workers, new.workers))
        for one in self.latest.values() if change.detail else ():
            if isinstance(one, ReservationDefined) and new.at < one.end:
                self.reorderings.setdefault(one.reservation, change)
