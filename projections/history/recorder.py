"""Turning one partition's events into history's rows.

The rows depend on the events alone, so whoever folds a stretch of the log derives the same ones.
They are gathered here until they are taken to be written. What has not ended, such as a running
job or an open episode, is never written: `present` gives its rows as they stand.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast, final

import msgspec

from resledger.projections.drift.silence import Heard, last_heard
from resledger.projections.drift.timing import timing_row
from resledger.projections.drift.withheld import withheld_rows
from resledger.projections.fold.clock import latest_two
from resledger.projections.fold.facts import NEVER, Worker
from resledger.projections.fold.rebuild import Witness
from resledger.projections.fold.rules import Refusal
from resledger.projections.history.billing import Row
from resledger.projections.history.bills import ROW_BYTES, Bills, Recall
from resledger.projections.history.changes import WorkerChanges
from resledger.projections.history.drift_rows import DriftRows
from resledger.projections.history.evidence import SavedTrack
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
    heard: list[Heard]


@final
class Recorder(Witness):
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
        self._failure: Exception | None = None  # Kept from the fold, which must go on.

    def observe(self, shard: Shard) -> None:
        """Record as someone else folds this shard, and record its drift too."""
        self.stop_observing()
        self._drift.shard, shard.rebuild.witness = shard, self
        shard.drift.observers.append(self._drift)
        self._runs.share(shard.rebuild.workers)

    def stop_observing(self) -> None:
        shard = self._drift.shard
        shard.drift.observers = [one for one in shard.drift.observers if one is not self._drift]
        if shard.rebuild.witness is self:
            shard.rebuild.witness = Witness()

    def expect(self, batch: EventBatch) -> None:
        self._runs.ahead = batch.events

    def before(self, event: WorkerEvent, worker: Worker | None) -> None:
        try:
            self._runs.before(event, worker)
        except Exception as error:
            self._fail(error)

    def after(self, offset: int, event: WorkerEvent, refusal: Refusal) -> None:
        try:
            worker = self._runs.after(offset, refusal)
            if worker and (type(event) is WorkerDeclared or type(event) is WorkerStatus):
                self._restate(event, worker)
        except Exception as error:
            self._fail(error)

    def after_round(self, at: int) -> None:
        self._round_at = max(self._round_at, at)
        self._runs.forget_removed(at)
        self._runs.share(self._drift.shard.rebuild.workers)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self.stop_observing()

    def apply(self, batch: EventBatch) -> None:
        """Just after the shard that it observes, if any, has folded the batch."""
        if self._drift.shard.rebuild.witness is not self:
            self.expect(batch)
            for offset, event in batch.events:
                if self._failure:
                    break
                if type(event) is Round:
                    self.after_round(event.at)
                else:
                    self.before(cast(WorkerEvent, event), None)
                    self.after(offset, cast(WorkerEvent, event), None)
        if self._failure:
            raise self._failure
        self._runs.ahead = []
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
        """About how many rows it holds, where a long one counts as several."""
        return self._bills.size + self._size_of_rest()

    @property
    def ready(self) -> int:
        """How much of that `take_ready` would give."""
        return self._size_of_rest() + (self._bills.size if self._bills.is_simple else 0)

    def _size_of_rest(self) -> int:
        rows = sum([len(some) for some in self._gathered().values()])
        return rows + self._changes.characters // ROW_BYTES

    @property
    def clock(self) -> Clock:
        times = [track.worker.latest_at for track in self._runs.tracks.values()]
        return Clock(self._round_at, latest_two(times))

    def take(self) -> Rows:
        """The rows that are final. They must be open to recall before anything more is applied."""
        rows = self._take_rest() | self._bills.final_rows()
        self._runs.clear_uncontested()
        self._bills.clear()
        return rows

    def take_ready(self) -> Rows:
        """The same, less bills that need a recall, which is cheaper for many at once."""
        rows = self._take_rest()
        if self._bills.is_simple:
            rows |= self._bills.final_rows()
            self._bills.clear()
        return rows

    def _take_rest(self) -> Rows:
        rows = {name: some.copy() for name, some in self._gathered().items()}
        for some in self._gathered().values():
            some.clear()
        self._changes.characters = 0
        return rows

    def present(self, tables: frozenset[str], until: int) -> Present:
        """Those tables' rows that are not written. It may leave out what begins from `until` on."""
        rows = {name: some.copy() for name, some in self._gathered().items() if name in tables}
        if "evidence" in tables:
            rows["evidence"] = self._bills.evidence_rows.copy()
        if "runs" in tables:
            rows["runs"] = self._bills.rows(self._runs.running(until, rows.get("overage", [])))
        if "states" in tables:
            for name, state in self._states.items():
                latest_at = self._runs.tracks[name].worker.latest_at
                rows["states"] += state_rows(name, state, latest_at, True)
        present = Present(rows, sorted(self._counters), [], [], [])
        if "verdicts" in tables:
            rows["verdicts"] += self._drift.open_verdicts()
            shard = self._drift.shard
            present.heard.extend(last_heard(shard.pools, shard.drift.watches))
            for name, watch in shard.drift.watches.items():
                present.timing.extend(filter(None, [timing_row(name, watch.state)]))
                present.withheld.extend(withheld_rows(name, watch.state))
        return present

    def _gathered(self) -> Rows:
        return {
            "overage": self._runs.overage,
            "states": self._state_rows,
            "changes": self._changes.rows,
            "rejected": self._rejected_rows,
            "reports": self._drift.reports,
            "unjudged": self._drift.unjudged,
            "verdicts": self._drift.verdicts,
        }

    def save(self) -> Iterator[SavedRecorder | SavedTrack]:
        """Just after `take`. One value for the partition, and then one for each worker."""
        changes = self._changes
        yield SavedRecorder(
            self._runs.forgotten_until,
            self._states,
            self._counters,
            changes.present,
            changes.statuses,
            self._round_at,
            self.rejected,
            (self._bills.number, changes.number, self._drift.number),
        )
        for track in self._runs.tracks.values():
            yield track.save()

    def restore(self, lines: Iterator[bytes]) -> None:
        changes, saved = self._changes, msgspec.json.decode(next(lines), type=SavedRecorder)
        for track in map(msgspec.json.Decoder(SavedTrack).decode, lines):
            self._runs.restore(track)
        self._runs.forgotten_until = saved.forgotten_until
        self._states, self._counters = saved.states, saved.counters
        changes.present, changes.statuses = saved.aspects, saved.statuses
        self._round_at, self.rejected = saved.round_at, saved.rejected
        self._bills.number, changes.number, self._drift.number = saved.numbers
