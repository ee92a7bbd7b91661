"""The shards and topology that one process holds."""

from collections.abc import Iterable
from typing import Any, Self

from resledger.projections.fold.topology import Topology
from resledger.projections.shard.shard import Shard, count_rejected, fold_batch
from resledger.projections.tables.query import Query, R, Table, combine, select
from resledger.schemas.batch import EventBatch
from resledger.schemas.errors import BadInput
from resledger.schemas.events import Event, is_of_topology, is_of_worker, validated
from resledger.schemas.partitioning import partition_of
from resledger.schemas.position import TOPOLOGY


class Ledger:
    """A whole ledger in memory: what a replay gives, and a way to fold events with no log."""

    def __init__(self, partitions: int = 1) -> None:
        self.shards = {partition: Shard(partition) for partition in range(partitions)}
        self.topology = Topology()

    @property
    def rejected(self) -> dict[int, int]:
        """How many records were not valid events, for each partition that had any."""
        counts = {p: count_rejected(self.part(p).counts.items()) for p in (TOPOLOGY, *self.shards)}
        return {partition: count for partition, count in counts.items() if count}

    def part(self, partition: int) -> Any:
        return self.topology if partition == TOPOLOGY else self.shards[partition]

    def apply(self, batch: EventBatch) -> None:
        fold_batch(self.part(batch.partition), batch)

    def fold(self, events: Iterable[Event]) -> Self:
        """Apply events as if each were appended to a log with as many partitions as this has."""
        for event in map(validated, events):
            for partition in self._partitions_for(event):
                offset = self.part(partition).offset
                self.apply(EventBatch(partition, [(offset, event)], [], offset + 1))
        return self

    def _partitions_for(self, event: Event) -> Iterable[int]:
        if is_of_topology(event):
            return [TOPOLOGY]
        if not self.shards:
            raise BadInput("a ledger with no partitions takes only definitions")
        if is_of_worker(event):
            return [partition_of(event.worker, len(self.shards))]
        return self.shards

    def rows(self, table: Table[R], **where: object) -> list[R]:
        return self.answer(table.query(where))

    def answer(self, query: Query[R]) -> list[R]:
        selected = select(query, self.shards.values(), self.topology)
        return combine(query, [selected], len(self.shards), self.topology)
