"""Answering questions with no stream worker: from a log's history, and a replay of what it lacks.

With no history, that is a replay from offset 0 into a scratch folder. The writer and the SQL are
the same either way.
"""

from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from resledger.projections.history.changes import TopologyChanges
from resledger.projections.history.question import A, Asked, Question, time_now
from resledger.projections.ledger import Ledger
from resledger.projections.shard.shard import count_rejected
from resledger.schemas.batch import EventBatch
from resledger.schemas.partitioning import partition_of
from resledger.schemas.position import TOPOLOGY, Position
from resledger.schemas.times import END_OF_TIME
from resledger.streams.history.folder import Folder, Head, usable_heads
from resledger.streams.history.partition import PartitionHistory, resume
from resledger.streams.history.view import View
from resledger.streams.log.protocol import Log
from resledger.streams.replay.reader import LogSource, Source
from resledger.streams.replay.replay import WHOLE_LOG, ReplayBound, replay


class LocalHistory:
    """Without `drift` it folds no shards, which only an audit and the figures need."""

    def __init__(self, partitions: int, scratch: Path, drift: bool) -> None:
        self.ledger = Ledger(partitions)
        self.topology = self.ledger.topology
        self.resumed = False  # Whether any partition had history to go on from.
        self.histories: dict[int, PartitionHistory] = {}
        self._changes = TopologyChanges()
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
        self.resumed = bool(heads)
        for folder in folders:
            self._begin(folder, log.partitions, heads.get(folder.partition))
        return ends

    def _begin(self, folder: Folder, partitions: int, head: Head | None) -> None:
        partition = folder.partition
        if self._drift:
            self.histories[partition], self.ledger.shards[partition] = resume(
                folder, partitions, head
            )
        else:
            self.histories[partition] = PartitionHistory(folder, partitions, head)

    def apply(self, batch: EventBatch) -> None:
        if self._drift or batch.partition == TOPOLOGY:
            self.ledger.apply(batch)
        if batch.partition == TOPOLOGY:
            self._changes.apply(batch)
            return
        history = self.histories[batch.partition]
        history.record(batch)
        if history.is_full:
            history.write()
            history.merge()

    def view(self, tables: frozenset[str], until: int | None = None) -> View:
        histories = self.histories.values()
        now = time_now((one.recorder.clock for one in histories), self.topology)
        last = END_OF_TIME if until is None else until
        snapshots = [one.snapshot(tables, last) for one in histories]
        return View(snapshots, self.topology, self._changes.rows, now if until is None else until)

    def ask(self, question: Question[A], asked: Asked) -> A:
        question.check(asked)
        selected = self.view(question.tables, question.horizon(asked)).select(question, asked)
        return question.combine([selected], asked, self.topology)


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
