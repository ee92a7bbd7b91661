"""Turning one partition's events into history's rows.

The rows depend on the events alone, so whoever folds a stretch of the log derives the same ones.
They are gathered here until they are taken to be written. What has not ended, such as a running
job or an open episode, is never written: `present` gives its rows as they stand.
"""

from typing import NamedTuple, cast, final

from resledger.projections.drift.timing import timing_row
from resledger.projections.drift.withheld import withheld_rows
from resledger.projections.fold.clock import latest_two
from resledger.projections.fold.facts import NEVER, Worker
from resledger.projections.history.billing import Row
from resledger.projections.history.bills import ROW_BYTES, Bills, Recall
from resledger.projections.history.changes import WorkerChanges
from resledger.projections.history.drift_rows import DriftRows
from resledger.projections.history.runs import RunTracker
from resledger.projections.history.saved import Clock, SavedRecorder
from resledger.projections.history.schema import Rows
from resledger.projections.history.states import State, note_state, state_rows
from resledger.projections.shard.shard import Shard
from resledger.schemas.batch import EventBatch
from resledger.schemas.events import Round, WorkerDeclared, WorkerEvent, WorkerStatus
from resledger.schemas.rows import TimingRow, WithheldRow
from resledger.schemas.times import micros


class Present(NamedTuple):
    """What a question needs of a partition, besides its files."""

    rows: Rows
    counters: list[str]
    timing: list[TimingRow]
    withheld: list[WithheldRow]


@final
class Recorder:
    def __init__(self, recall: Recall) -> None:
        self.rejected = 0  # How many records were not events.
        self._bills = Bills(recall)
        self._runs = RunTracker(self._bills)
        self._changes = WorkerChanges()
        self._drift = DriftRows(Shard())
        self._states: dict[str, State] = {}
        self._counters: set[str] = set()  # The workers that are not machines.
        self._round_at = NEVER
        self._state_rows: list[Row] = []
        self._rejected_rows: list[Row] = []

    def observe(self, shard: Shard) -> None:
        """Also record the drift of this shard, which someone else folds."""
        self.stop_observing()
        self._drift.shard = shard
        shard.drift.observers.append(self._drift)

    def stop_observing(self) -> None:
        drift = self._drift.shard.drift
        drift.observers = [one for one in drift.observers if one is not self._drift]

    def apply(self, batch: EventBatch) -> None:
        runs = self._runs
        runs.ahead = batch.events
        for offset, event in batch.events:
            if type(event) is Round:
                self._round_at = max(self._round_at, event.at)
                runs.forget_removed(event.at)
                continue
            worker = runs.apply(offset, cast(WorkerEvent, event))
            if worker is not None and (
                type(event) is WorkerDeclared or type(event) is WorkerStatus
            ):
                self._restate(event, worker)
        runs.ahead = []
        self.rejected += len(batch.rejected)
        for bad in batch.rejected:
            key = None if bad.key is None else bad.key.decode(errors="replace")
            self._rejected_rows.append((micros(bad.received_at), key, bad.reason))

    def _restate(self, event: WorkerDeclared | WorkerStatus, worker: Worker) -> None:
        self._changes.apply(event, worker)
        note_state(self._states, event.worker, worker, event.at, self._state_rows)
        if not worker.is_machine:
            self._counters.add(event.worker)
        elif type(event) is WorkerDeclared:
            self._counters.discard(event.worker)

    @property
    def size(self) -> int:
        """About how many rows await writing, where a long one counts as several."""
        return (
            self._bills.size
            + self._changes.characters // ROW_BYTES
            + sum([len(rows) for rows in self._gathered().values()])
        )

    @property
    def clock(self) -> Clock:
        times = [track.worker.latest_at for track in self._runs.tracks.values()]
        return Clock(self._round_at, latest_two(times))

    def take(self) -> Rows:
        """The rows that are final. They must be written before anything more is applied."""
        rows = {name: some.copy() for name, some in self._gathered().items()}
        rows["runs"] = self._bills.rows([])
        self._runs.clear_uncontested()
        for some in self._gathered().values():
            some.clear()
        self._bills.clear()
        self._changes.characters = 0
        return rows

    def present(self, tables: frozenset[str], until: int) -> Present:
        """Those tables' rows that are not written. It may leave out what begins from `until` on."""
        rows = {name: some.copy() for name, some in self._gathered().items() if name in tables}
        if "runs" in tables:
            rows["runs"] = self._bills.rows(self._runs.running(until, rows.get("overage", [])))
        if "states" in tables:
            for name, state in self._states.items():
                latest_at = self._runs.tracks[name].worker.latest_at
                rows["states"] += state_rows(name, state, latest_at, True)
        present = Present(rows, sorted(self._counters), [], [])
        if "verdicts" in tables:
            rows["verdicts"] += self._drift.open_verdicts()
            for name, watch in self._drift.shard.drift.watches.items():
                present.timing.extend(filter(None, [timing_row(name, watch.state)]))
                present.withheld.extend(withheld_rows(name, watch.state))
        return present

    def _gathered(self) -> Rows:
        return {
            "evidence": self._bills.evidence_rows,
            "overage": self._runs.overage,
            "states": self._state_rows,
            "changes": self._changes.rows,
            "rejected": self._rejected_rows,
            "reports": self._drift.reports,
            "unjudged": self._drift.unjudged,
            "verdicts": self._drift.verdicts,
        }

    def save(self) -> SavedRecorder:
        """Just after `take`."""
        changes = self._changes
        return SavedRecorder(
            self._runs.save(),
            self._runs.forgotten_until,
            self._states,
            self._counters,
            changes.present,
            changes.statuses,
            self._round_at,
            self.rejected,
            (self._bills.number, changes.number, self._drift.number),
        )

    def restore(self, saved: SavedRecorder) -> None:
        changes = self._changes
        self._runs.restore(saved.tracks)
        self._runs.forgotten_until = saved.forgotten_until
        self._states, self._counters = saved.states, saved.counters
        changes.present, changes.statuses = saved.aspects, saved.statuses
        self._round_at, self.rejected = saved.round_at, saved.rejected
        self._bills.number, changes.number, self._drift.number = saved.numbers
