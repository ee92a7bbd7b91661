"""Some partitions' files and unwritten rows, as the tables that a question's SQL reads."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from resledger.projections.fold.topology import Topology
from resledger.projections.history.question import Asked, Question
from resledger.projections.history.recorder import Present
from resledger.projections.history.schema import HistoryTable
from resledger.schemas.times import END_OF_TIME
from resledger.streams.history.folder import DamagedFile
from resledger.streams.history.partition import Snapshot

if TYPE_CHECKING:
    from resledger.streams.history.engine import Session


class View(NamedTuple):
    """All that a question reads. Nothing in it changes as the fold goes on."""

    snapshots: Sequence[Snapshot]
    topology: Topology
    topology_changes: list[tuple[Any, ...]]
    horizon: int  # What is ongoing lasts until then.

    def select(self, question: Question[Any], asked: Asked) -> Any:
        from resledger.streams.history.engine import UnreadableHistory, session

        def attempt() -> Any:
            with session() as opened:
                return question.select(HistoryDatabase(opened, self), asked)

        try:
            return attempt()
        except (UnreadableHistory, DamagedFile):  # It may have been retired as we came to open it.
            return attempt()


class HistoryDatabase:
    def __init__(self, session: "Session", view: View) -> None:
        self.presents: Sequence[Present] = [snapshot.present for snapshot in view.snapshots]
        self.topology = view.topology
        self.paths: set[str] = set()  # Of the files that it has named.
        self._session = session
        self._view = view
        self._unwritten: dict[str, str] = {}

    def table(self, table: HistoryTable, since: int = 0, until: int = END_OF_TIME) -> str:
        paths = [
            folder.checked(file)
            for folder, files, _, _ in self._view.snapshots
            for file in files
            if file.table == table.name and file.earliest <= until and file.latest >= since
        ]
        self.paths.update(map(str, paths))
        if table.name not in self._unwritten:
            rows = [row for present in self.presents for row in present.rows.get(table.name, ())]
            rows += self._view.topology_changes if table.name == "changes" else ()
            packed = [
                part for one in self._view.snapshots for part in one.packed.get(table.name, ())
            ]
            sql = self._session.unwritten(table, packed, rows, self._view.horizon)
            self._unwritten[table.name] = sql
        written = f" UNION ALL {self._session.files(paths)}" if paths else ""
        return f"({self._unwritten[table.name]}{written})"

    def given(self, columns: Mapping[str, Sequence[Any]]) -> str:
        return self._session.given(columns)

    def stored(self, sql: str) -> str:
        return self._session.stored(sql)

    def rows(self, sql: str) -> list[Any]:
        return self._session.rows(sql)
