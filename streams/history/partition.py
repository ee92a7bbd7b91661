"""One partition's history: a recorder, and the files that it has filled.

On their way to a file, rows are packed into Arrow a few thousand at a time. They are then still in
the processor's cache, and have not lived long enough for the garbage collector to walk them.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, Final, NamedTuple

from msgspec.structs import replace

from resledger.projections.history.bills import ROW_BYTES
from resledger.projections.history.evidence import JobKey
from resledger.projections.history.question import moment
from resledger.projections.history.recorder import Present, Recorder
from resledger.projections.history.schema import EVIDENCE, HISTORY_TABLES, Rows
from resledger.projections.shard.shard import Shard
from resledger.schemas.batch import EventBatch
from resledger.schemas.times import END_OF_TIME
from resledger.streams.checkpoints import codec
from resledger.streams.checkpoints.codec import RecordFingerprint
from resledger.streams.checkpoints.lines import compress_lines, read_lines
from resledger.streams.history.folder import FORMAT, File, Folder, Head

if TYPE_CHECKING:
    from resledger.streams.history.packing import Packed

ROWS_IN_MEMORY: Final = 240_000  # For all the partitions of a log.
_PACKED_AT_ONCE: Final = 4000
_MERGED_AT_ONCE: Final = 8  # At least. So a row is rewritten about once for each such factor.
_MOST_ROWS: Final = 2_000_000  # In a merged file, which takes about a second to write.


class Snapshot(NamedTuple):
    """A partition's history at one offset."""

    folder: Folder
    files: list[File]
    packed: dict[str, list["Packed"]]
    present: Present


class PartitionHistory:
    def __init__(self, folder: Folder, partitions: int, head: Head | None = None) -> None:
        self.folder = folder
        self.recorder = Recorder(self._recall)
        self.offset = self._written = head.offset if head else 0
        self.files = head.files.copy() if head else []  # Each table's are in the log's order.
        self._partitions = partitions
        self._packed: dict[str, list[Packed]] = {}
        self._packed_bytes = 0
        if head:
            self.recorder.restore(read_lines(head.recorder))

    def record(self, batch: EventBatch) -> None:
        """Just after the shard that it observes, if any, has folded the batch."""
        self.recorder.apply(batch)
        self.offset = batch.end
        if self.recorder.ready > _PACKED_AT_ONCE:
            self._pack(self.recorder.take_ready())

    @property
    def is_full(self) -> bool:
        return self.fill > 1

    @property
    def fill(self) -> float:
        """How much of its room in memory the unwritten rows take."""
        size = self.recorder.size + self._packed_bytes // ROW_BYTES
        return size / max(2000, ROWS_IN_MEMORY // self._partitions)

    def snapshot(self, tables: frozenset[str], until: int = END_OF_TIME) -> Snapshot:
        packed = {name: some.copy() for name, some in self._packed.items()}
        present = self.recorder.present(tables, until)
        return Snapshot(self.folder, self.files.copy(), packed, present)

    def write(self) -> None:
        """Put the rows that are final in drafts. After a failure this object is of no use."""
        self._pack(self.recorder.take())
        for name, packed in self._packed.items():
            from resledger.streams.history import packing

            table = HISTORY_TABLES[name]
            rows = packing.joined(table, packed)
            file = File(name, self._written, self.offset, *packing.span(table, rows))
            packing.write(rows, self.folder.draft(file))
            self._add(file, len(rows))
        self._written, self._packed, self._packed_bytes = self.offset, {}, 0

    def _pack(self, rows: Rows) -> None:
        for name, some in rows.items():
            if some:
                from resledger.streams.history.packing import pack

                packed = pack(HISTORY_TABLES[name], some)
                self._packed.setdefault(name, []).append(packed)
                self._packed_bytes += packed.get_total_buffer_size()

    def merge(self) -> None:
        """No query may be reading the drafts meanwhile."""
        for table in HISTORY_TABLES.values():
            while small := _due([file for file in self.files if file.table == table.name]):
                from resledger.streams.history.engine import session

                times = min(one.earliest for one in small), max(one.latest for one in small)
                file = File(table.name, small[0].start, small[-1].end, *times)
                with session() as database:
                    sql = database.files(map(self.folder.checked, small))
                    sql = netted(sql) if "weight" in table.columns else sql
                    if (
                        table.order
                        and sum(one.rows for one in small) * _MERGED_AT_ONCE > _MOST_ROWS
                    ):
                        sql = f"FROM ({sql}) ORDER BY {table.order}"  # It is seldom merged again.
                    rows = database.write(sql, self.folder.draft(file))
                self.files = [one for one in self.files if one not in small]
                self._add(file, rows)
                for one in small:
                    self.folder.drop(one)

    def commit(self, last: RecordFingerprint, checkpoint: dict[bytes, bytes]) -> None:
        """With the records of a checkpoint at the same offset."""
        self.write()
        self.merge()
        saved = compress_lines(self.recorder.save())
        self.folder.commit(
            Head(FORMAT, self._partitions, self.offset, last, self.files, checkpoint, saved)
        )

    def _add(self, file: File, rows: int) -> None:
        self.files.append(self.folder.measured(replace(file, rows=rows)))
        self.files.sort(key=lambda one: one.start)

    def _recall(self, keys: Collection[JobKey], since: int) -> list[tuple[str, str, str]]:
        files = [one for one in self.files if one.table == "evidence" and one.latest >= since]
        packed = self._packed.get("evidence")
        if not files and not packed:
            return []
        from resledger.streams.history.engine import session

        with session() as database:
            wanted = database.given({"worker": [k[0] for k in keys], "job": [k[1] for k in keys]})
            parts = [database.unwritten(EVIDENCE, packed)] if packed else []
            parts += [database.files(map(self.folder.checked, files))] if files else []
            return database.rows(
                f"""SELECT worker, job, detail FROM ({" UNION ALL ".join(parts)})
                SEMI JOIN {wanted} USING (worker, job)
                WHERE ended_at >= {moment(since)} ORDER BY number"""
            )


def resume(folder: Folder, partitions: int, head: Head | None) -> tuple[PartitionHistory, Shard]:
    """The history, observing a shard at the same offset for the caller to fold."""
    checkpoint = head and codec.load(folder.partition, head.checkpoint)
    history = PartitionHistory(folder, partitions, head if checkpoint else None)
    shard = checkpoint.shard if checkpoint else Shard(folder.partition)
    history.recorder.observe(shard)
    return history, shard


def netted(runs: str) -> str:
    """SQL for the same rows, less those that cancel. Few do, so only their jobs are grouped."""
    undone = f"(SELECT worker, job FROM ({runs}) WHERE weight < 0) USING (worker, job)"
    return f"""FROM ({runs}) ANTI JOIN {undone}
        UNION ALL SELECT * EXCLUDE (weight), sum(weight)::BIGINT
        FROM ({runs}) SEMI JOIN {undone} GROUP BY ALL HAVING sum(weight) != 0"""


def _due(files: list[File]) -> list[File]:
    """The first run of many files that fit in one, and of which none is most of it."""
    for first in range(len(files) - _MERGED_AT_ONCE + 1):
        run, total = [], 0
        for file in files[first:]:
            if total + file.rows > _MOST_ROWS:
                break
            run.append(file)
            total += file.rows
        if len(run) >= _MERGED_AT_ONCE and 2 * run[0].rows <= total:
            return run
    return []
