"""The cluster's partitions and reservations. They never change a pool."""

from collections import Counter

from resledger.projections.rules import Refusal
from resledger.schemas.events import PartitionDefined, PartitionRemoved, TopologyEvent


class Topology:
    def __init__(self) -> None:
        self.offset = 0  # The next one to fold.
        self.counts: Counter[str] = Counter()
        # A removal is kept too, so that an older definition that comes late stays stale.
        self.latest: dict[tuple[str, str], TopologyEvent] = {}

    def apply(self, offset: int, event: TopologyEvent) -> Refusal:
        """Rule 1."""
        if isinstance(event, PartitionDefined | PartitionRemoved):
            key = "partition", event.partition
        else:
            key = "reservation", event.reservation
        if key in self.latest and event.at < self.latest[key].at:
            refusal = f"stale-{key[0]}"
            self.counts[refusal] += 1
            return refusal
        self.latest[key] = event
        return None
