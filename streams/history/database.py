"""Some partitions' files and unwritten rows, as the tables that a question's SQL reads."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

from resledger.projections.fold.topology import Topology
from resledger.projections.history.question import Asked, Question
from resledger.projections.history.recorder import Present
from resledger.projections.history.schema import HistoryTable
from resledger.schemas.times import END_OF_TIME
from resledger.streams.history.engine import Session, UnreadableHistory, read_files, session
from resledger.streams.history.partition import Snapshot

_TRIES: Final = 2  # A worker may retire a file between our finding it and our opening it.


class View(NamedTuple):
    """All that a question reads. Nothing in it changes as the fold goes on."""

    snapshots: Sequence[Snapshot]
    topology: Topology
    topology_changes: list[tuple[Any, ...]]
    horizon: int  # What is ongoing lasts until then.


class HistoryDatabase:
    def __init__(self, opened: Session, view: View) -> None:
        self.presents: Sequence[Present] = [snapshot.present for snapshot in view.snapshots]
        self.topology = view.topology
        self._session = opened
        self._view = view
        self._unwritten: dict[str, str] = {}

    def table(self, table: HistoryTable, since: int = 0, until: int = END_OF_TIME) -> str:
        paths = [
            folder.path(file)
            for folder, files, _ in self._view.snapshots
            for file in files
            if file.table == table.name and file.earliest <= until and file.latest >= since
        ]
        if table.name not in self._unwritten:
            rows = [row for present in self.presents for row in present.rows.get(table.name, ())]
            rows += self._view.topology_changes if table.name == "changes" else ()
            self._unwritten[table.name] = self._session.unwritten(table, rows, self._view.horizon)
        written = f" UNION ALL {read_files(paths)}" if paths else ""
        return f"({self._unwritten[table.name]}{written})"

    def given(self, columns: Mapping[str, Sequence[Any]]) -> str:
        return self._session.given(columns)

    def rows(self, sql: str) -> list[Any]:
        return self._session.rows(sql)


def select(question: Question[Any], asked: Asked, view: View, tries: int = _TRIES) -> Any:
    try:
        with session() as opened:
            return question.select(HistoryDatabase(opened, view), asked)
    except UnreadableHistory:
        if tries == 1:
            raise
    return select(question, asked, view, tries - 1)
