"""The cluster's partitions and reservations. They join pools by name, and never change one."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.rules import Refusal
from resledger.schemas.events import (
    PartitionDefined,
    PartitionRemoved,
    ReservationDefined,
    TopologyEvent,
)


def subject(event: TopologyEvent) -> tuple[str, str]:
    if isinstance(event, PartitionDefined | PartitionRemoved):
        return "partition", event.partition
    return "reservation", event.reservation


class Definitions:
    """What is defined at one point in the log, indexed by worker when first asked."""

    def __init__(self, events: Sequence[TopologyEvent]) -> None:
        self.partitions = {e.partition: e for e in events if isinstance(e, PartitionDefined)}
        self.restricted = {name: one for name, one in self.partitions.items() if one.accounts}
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
        self.latest[key], self._defined = event, None
        self.clock = max(self.clock, event.at)
        return None
