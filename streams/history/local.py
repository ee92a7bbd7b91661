"""Answering questions with no stream worker: from a log's history, and a replay of what it lacks.

With no history, that is a replay from offset 0 into a scratch folder. The writer and the SQL are
the same either way.
"""

from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from resledger.projections.fold.topology import Topology
from resledger.projections.history.changes import TopologyChanges
from resledger.projections.history.question import A, Asked, Question, time_now
from resledger.projections.shard.shard import Shard, count_rejected, fold_batch
from resledger.schemas.batch import EventBatch
from resledger.schemas.partitioning import partition_of
from resledger.schemas.position import TOPOLOGY, Position
from resledger.schemas.times import END_OF_TIME
from resledger.streams.checkpoints import codec
from resledger.streams.history.folder import Folder, Head
from resledger.streams.history.partition import PartitionHistory
from resledger.streams.log.protocol import Log
from resledger.streams.replay.reader import LogSource, Source
from resledger.streams.replay.replay import WHOLE_LOG, ReplayBound, replay

if TYPE_CHECKING:
    from resledger.streams.history.database import View


class LocalHistory:
    """Without `drift` it folds no shards, which only an audit and the figures need."""

    def __init__(self, partitions: int, scratch: Path, drift: bool) -> None:
        self.topology = Topology()
        self.histories: dict[int, PartitionHistory] = {}
        self._changes = TopologyChanges()
        self._shards: dict[int, Shard] = {}
        self._scratch = scratch
        self._drift = drift
        for partition in range(partitions):
            self._begin(Folder(None, partition, scratch), partitions, None)

    @property
    def position(self) -> Position:
        reached = {partition: one.offset for partition, one in self.histories.items()}
        return Position({**reached, TOPOLOGY: self.topology.offset})

    @property
    def rejected(self) -> int:
        of_workers = sum(one.recorder.rejected for one in self.histories.values())
        return of_workers + count_rejected(self.topology.counts.items())

    async def resume(self, log: Log, partitions: Collection[int]) -> Position:
        """Go on from the history that these partitions have here. Returns the log's end."""
        folders = [Folder(log.address, partition, self._scratch) for partition in partitions]
        heads, ends = await usable_heads(log, folders)
        for folder in folders:
            self._begin(folder, log.partitions, heads.get(folder.partition))
        return ends

    def _begin(self, folder: Folder, partitions: int, head: Head | None) -> None:
        partition, shard = folder.partition, None
        if self._drift:
            checkpoint = head and codec.load(partition, head.checkpoint)
            head, shard = (head, checkpoint.shard) if checkpoint else (None, Shard(partition))
        history = self.histories[partition] = PartitionHistory(folder, partitions, head)
        if shard:
            history.recorder.observe(shard)
            self._shards[partition] = shard

    def apply(self, batch: EventBatch) -> None:
        if batch.partition == TOPOLOGY:
            fold_batch(self.topology, batch)
            self._changes.apply(batch)
            return
        if self._drift:
            fold_batch(self._shards[batch.partition], batch)
        history = self.histories[batch.partition]
        history.record(batch)
        if history.is_full:
            history.write()
            history.merge()

    def view(self, tables: frozenset[str], until: int | None = None) -> "View":
        from resledger.streams.history.database import View

        histories = self.histories.values()
        now = time_now((one.recorder.clock for one in histories), self.topology)
        last = END_OF_TIME if until is None else until
        snapshots = [one.snapshot(tables, last) for one in histories]
        return View(snapshots, self.topology, self._changes.rows, now if until is None else until)

    def ask(self, question: Question[A], asked: Asked) -> A:
        from resledger.streams.history.database import select

        question.check(asked)
        selected = select(question, asked, self.view(question.tables, asked.until))
        return question.combine([selected], asked, self.topology)


async def usable_heads(log: Log, folders: list[Folder]) -> tuple[dict[int, Head], Position]:
    """Those that are of this log, and then its end, which none of them is past."""
    found = {one.partition: head for one in folders if (head := one.read_head())}
    ends = await log.ends()
    heads = {
        partition: head
        for partition, head in found.items()
        if head.partitions == log.partitions and head.offset <= ends[partition]
    }
    marks = {partition: head.last for partition, head in heads.items()}
    foreign = await codec.foreign(log, marks, ends) if marks else []
    return {partition: head for partition, head in heads.items() if partition not in foreign}, ends


@contextmanager
def empty_history(partitions: int = 1, drift: bool = True) -> Iterator[LocalHistory]:
    with TemporaryDirectory(prefix="resledger-") as scratch:
        yield LocalHistory(partitions, Path(scratch), drift)


@asynccontextmanager
async def open_history(
    source: Source,
    bound: ReplayBound = WHOLE_LOG,
    drift: bool = True,
    workers: Collection[str] | None = None,
) -> AsyncIterator[LocalHistory]:
    """With `workers`, it may hold only their partitions."""
    with empty_history(source.partitions, drift) as history:
        if isinstance(source, LogSource):
            partitions = partitions_of(workers, source.partitions)
            # History holds every event, whatever its date, so it cannot give an earlier moment.
            ends = (
                await history.resume(source.log, partitions) if bound == WHOLE_LOG else source.ends
            )
            starts = {p: history.position[p] for p in (TOPOLOGY, *partitions)}
            source = source.between(starts, ends)
        await replay(source, history.apply, bound)
        yield history


def partitions_of(workers: Collection[str] | None, partitions: int) -> list[int]:
    if workers is None:
        return list(range(partitions))
    return sorted({partition_of(worker, partitions) for worker in workers})
