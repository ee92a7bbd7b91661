"""A shard in a stream worker, with what is kept beside it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from resledger.projections.shard.shard import Shard, count_rejected
from resledger.schemas.batch import EventBatch
from resledger.schemas.errors import LedgerError
from resledger.streams.checkpoints.codec import RecordFingerprint
from resledger.streams.checkpoints.retained import Milestones
from resledger.streams.checkpoints.time_index import TimeIndex
from resledger.streams.history.folder import Folder, Superseded
from resledger.streams.history.follower import in_thread
from resledger.streams.history.partition import PartitionHistory
from resledger.streams.log.protocol import Log
from resledger.streams.worker.notices import Notices

logger = logging.getLogger(__name__)


@dataclass
class OwnedShard:
    shard: Shard
    milestones: Milestones
    time_index: TimeIndex = field(default_factory=TimeIndex)
    last: RecordFingerprint | None = None
    saved_offset: int = 0
    saved_at: float = field(default_factory=time.monotonic)  # When it last had nothing unsaved.
    stored_keys: set[bytes] = field(default_factory=set)
    history: PartitionHistory | None = None  # Only while it is at the shard's offset.
    history_failure: str | None = None
    history_saved_at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.notices = Notices(self.shard)

    def open_history(self, log: Log) -> None:
        """Attach it if it was saved with this checkpoint. With no checkpoint it begins afresh."""
        with self.guarding_history():
            folder = Folder(log.address, self.shard.partition, None)
            head = folder.read_head() if self.shard.offset else None
            if not self.shard.offset:
                self.attach(PartitionHistory(folder, log.partitions))
            elif head and (head.offset, head.last) == (self.shard.offset, self.last):
                history = PartitionHistory(folder, log.partitions, head)
                if history.recorder.rejected == count_rejected(self.shard.counts.items()):
                    self.attach(history)

    def attach(self, history: PartitionHistory) -> None:
        history.recorder.observe(self.shard)
        self.history = history

    def detach(self) -> None:
        if self.history:
            self.history.recorder.stop_observing()
        self.history = None

    async def record(self, batch: EventBatch) -> None:
        """Just after the shard has folded it."""
        if history := self.history:
            with self.guarding_history():
                history.record(batch)
        await self.write_history(if_fuller_than=1)

    async def write_history(self, if_fuller_than: float) -> None:
        """The shard must stand still meanwhile."""
        if self.history and self.history.fill > if_fuller_than:
            with self.guarding_history():
                await in_thread(self.history.write)

    async def commit_history(self, checkpoint: dict[bytes, bytes]) -> None:
        if self.history and self.last:
            with self.guarding_history():
                await in_thread(self.history.commit, self.last, checkpoint)
                self.history_saved_at = time.monotonic()

    @contextmanager
    def guarding_history(self) -> Iterator[None]:
        """No failure of history's, such as a full disk, may stop the tables."""
        try:
            yield
        except Superseded:
            self.detach()
        except Exception as error:
            self.detach()
            self.history_failure = f"cannot be kept: {error}"
            logger.error(
                "The history of partition %d %s.",
                self.shard.partition,
                self.history_failure,
                exc_info=not isinstance(error, LedgerError | OSError),
            )
