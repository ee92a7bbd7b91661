"""One partition's drift. It observes the live fold, and never changes a pool.

Stream workers and the audit both fold through this, so they cannot disagree about an episode.
"""

from collections import Counter, deque
from collections.abc import Mapping
from datetime import datetime
from typing import Final, Protocol, cast, final

from resledger.projections.drift import chart_points, comparing, doubts, removal, retention, timing
from resledger.projections.drift.episodes import episode_row
from resledger.projections.drift.journal import Entry, Journal
from resledger.projections.drift.recorder import Recorder
from resledger.projections.drift.residue import settle
from resledger.projections.drift.state import Comparison, Ended, Reading, Removal, Run, Series
from resledger.projections.drift.watch import Watch, size_of
from resledger.projections.drift.withheld import note_withheld
from resledger.projections.fold.facts import NEVER, Worker
from resledger.projections.fold.fixed_point import fixed, scale
from resledger.projections.fold.log_point import LogPoint
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.rules import MAX_SKEW, Refusal
from resledger.schemas.amounts import Amount
from resledger.schemas.events import (
    MAX_RESOURCES,
    Basis,
    JobFinished,
    JobResized,
    JobStarted,
    PoolReported,
    ReportWithheld,
    Resync,
    Rusage,
    WorkerDeclared,
    WorkerEvent,
    WorkerStatus,
)
from resledger.schemas.rows import Episode
from resledger.schemas.times import as_datetime

KEPT_EPISODES: Final = 1000  # Of those that have ended, per partition.
KEPT_ROUNDS: Final = 256
JOURNAL_SIZE: Final = 8192  # In changes to jobs, per worker.
JOURNAL_SIZE_UNTIL_REPORTED: Final = 64  # Most workers that have had no report never will.
_SERIES_PER_WORKER: Final = 2 * MAX_RESOURCES

EpisodeKey = tuple[str, str, Basis, datetime]


class DriftObserver(Protocol):
    """Hears of every report and run, where the drift table keeps only recent episodes."""

    def on_compared(self, report: PoolReported) -> None: ...

    def on_unjudged(self, worker: str, reading: Reading) -> None: ...

    def on_ended(self, worker: str, series: Series, run: Run, episode: Episode | None) -> None: ...

    def on_withdrawn(self, key: EpisodeKey) -> None:
        """What was an episode, open or ended, has turned out to be within the timing's flaws."""


@final
class Drift:
    def __init__(self, partition: int) -> None:
        self.partition = partition
        self.watches: dict[str, Watch] = {}
        self.rounds: deque[LogPoint] = deque(maxlen=KEPT_ROUNDS)
        self.ended: deque[Episode] = deque(maxlen=KEPT_EPISODES)
        self.evicted: set[str] = set()  # The workers of episodes that `ended` had no room for.
        self.observers: list[DriftObserver] = []
        self.journal_size = JOURNAL_SIZE
        self.journal_size_until_reported = JOURNAL_SIZE_UNTIL_REPORTED
        self._recorder = Recorder(Pool(Worker(), {}, Counter()))

    def before(self, event: WorkerEvent, pool: Pool) -> Watch:
        watch = self.watches.get(event.worker)
        if watch is None:
            watch = self.watches[event.worker] = Watch(event.worker, Journal(), Comparison())
        if watch.is_recording and type(event) is not PoolReported:
            self._recorder.begin(event, pool)
        return watch

    def after(
        self, watch: Watch, offset: int, event: WorkerEvent, pool: Pool, refusal: Refusal
    ) -> None:
        if type(event) is PoolReported:
            self._compare(watch, offset, event, pool, refusal)
        elif watch.is_recording:
            self._record(watch, offset, event, pool, refusal)
        if type(event) is ReportWithheld:
            note_withheld(watch.state, event)
        elif type(event) is WorkerDeclared:
            watch.state.kind = pool.worker.kind

    def round(self, offset: int, at: int, pools: Mapping[str, Pool]) -> list[str]:
        """Returns the workers whose episodes may have changed."""
        here, judged = LogPoint(offset, at), []
        self.rounds.append(here)
        for name, watch in self.watches.items():
            pool = pools.get(name) if watch.is_recording else None
            if pool is None:
                continue
            thaws = watch.journal.thaws
            if thaws and thaws[-1].ended is None and not pool.worker.frozen:
                near = timing.allowance(watch.state.timing, "charged")
                if not near or at >= thaws[-1].point.at + near:
                    thaws[-1].ended = here
            if watch.state.pending:
                comparing.judge_ripe(watch, at, pool.worker, self)
                judged.append(name)
        return judged

    def forget(self, worker: str) -> None:
        """The worker is long removed, which ends even what was reported of it afterwards."""
        watch = self.watches.pop(worker, None)
        if watch is not None:
            removed_at = watch.state.removal.at if watch.state.removal else NEVER
            for series, run in watch.open_runs():
                end = max(removed_at, run.last_seen)
                watch.state.removal = Removal(end, end)
                self.end_run(watch, series, run, None)

    def open_episodes(self, worker: str) -> list[Episode]:
        """With those that a removal has ended, which a report may yet open again."""
        watch = self.watches.get(worker)
        if watch is None:
            return []
        return [
            episode_row(worker, self.partition, series, run, watch.state, None)
            for series, run in watch.open_runs()
            if run.is_episode
        ]

    def end_run(self, watch: Watch, series: Series, run: Run, resolved_at: int | None) -> None:
        episode = None
        if run.is_episode:
            episode = episode_row(watch.name, self.partition, series, run, watch.state, resolved_at)
            if len(self.ended) == KEPT_EPISODES:
                self.evicted.add(self.ended[0].worker)
            self.ended.append(episode)
        for observer in self.observers:
            observer.on_ended(watch.name, series, run, episode)

    def skip(self, worker: str, reading: Reading) -> None:
        for observer in self.observers:
            observer.on_unjudged(worker, reading)

    def withdraw(self, worker: str, ended: Ended) -> None:
        key: EpisodeKey = worker, ended.resource, ended.basis, as_datetime(ended.first_seen)
        for episode in [one for one in self.ended if key_of(one) == key]:
            self.ended.remove(episode)
        for observer in self.observers:
            observer.on_withdrawn(key)

    def _record(
        self, watch: Watch, offset: int, event: WorkerEvent, pool: Pool, refusal: Refusal
    ) -> None:
        journal, worker = watch.journal, pool.worker
        entry = self._recorder.end(journal, offset, event, refusal)
        dropped = self._note_doubts(watch, event, entry, worker, refusal)
        if dropped is not None:
            counts = watch.state.timing.dropped
            counts[dropped] = counts.get(dropped, 0) + 1
        if event.at < worker.latest_at and (dropped or _is_news(event, entry)):
            self._note_disorder(watch, event.at, entry, worker)
        if entry is None:
            if type(event) is WorkerStatus and not refusal:
                removal.note_status(watch.state, event)
            return
        if type(event) is WorkerStatus:
            removal.note_status(watch.state, event)
            for series in watch.state.series:
                if series.frozen != entry.frozen:
                    figure = pool.figure(series.basis, series.resource)
                    chart_points.plot(series, event.at, figure, None, entry.frozen)
        journal.entries.append(entry)
        if watch.state.changes:
            comparing.take_event(watch, entry, self)
        watch.size += size_of(entry)
        if not worker.reported_at and not self._may_yet_report(watch, event):
            watch.stop_recording(offset, event.at)
        elif watch.size > self.journal_size:
            retention.make_room(watch, self.journal_size)

    def _may_yet_report(self, watch: Watch, event: WorkerEvent) -> bool:
        """Many jobs may start before a first report, but not many ticks go by."""
        most = self.journal_size_until_reported
        return watch.size <= most and (
            type(event) is not Rusage or len(watch.journal.entries) <= most // 4
        )

    def _note_doubts(
        self,
        watch: Watch,
        event: WorkerEvent,
        entry: Entry | None,
        worker: Worker,
        refusal: Refusal,
    ) -> str | None:
        """Why the ledger dropped the event, if the scheduler may rightly have applied it."""
        journal = watch.journal
        if type(event) is Rusage:
            if doubts.at_tick(journal, event, entry, worker, watch.state.timing):
                return "ignored-sample-before-start"
            return None
        if entry is None:
            return refusal if refusal == "stale-status" else None
        if (journal.doubts or journal.early) and not entry.repeat:
            doubts.at_change(journal, entry, worker)
        news = False
        if type(event) is JobStarted:
            news = event.job in worker.ends and doubts.at_start(journal, event, worker, refusal)
        elif type(event) is JobFinished:
            news = doubts.at_finish(journal, event, worker, refusal)
        elif type(event) is JobResized and refusal:
            news = doubts.at_refused_resize(journal, event, worker)
        elif type(event) is JobResized:
            if watch.state.timing.disorder:
                doubts.at_resize(journal, entry)
        elif type(event) is Resync and not refusal:
            doubts.at_resync(journal, event, entry, worker)
        elif type(event) is WorkerStatus:
            doubts.at_status(journal, entry, timing.reach(watch.state.timing))
        return refusal if news else None

    def _note_disorder(self, watch: Watch, at: int, entry: Entry | None, worker: Worker) -> None:
        disorder = timing.overtaken_by(at, worker.latest_at)
        lag = timing.overtaken_by(at, max(worker.reported_at.values(), default=NEVER))
        if disorder <= timing.MAX_DISORDER or watch.blurs_reports(at, lag):
            if entry is not None and lag > timing.NEAR:
                watch.show_late_event(entry, lag, self)
            if disorder:
                watch.show_flaw(
                    disorder if disorder <= timing.MAX_DISORDER else lag,
                    lag,
                    worker.latest_at,
                    self,
                )

    def _compare(
        self, watch: Watch, offset: int, report: PoolReported, pool: Pool, refusal: Refusal
    ) -> None:
        at, basis, worker, state = report.at, report.basis, pool.worker, watch.state
        if not watch.is_recording:
            watch.resume_recording(offset, at)
        lag = timing.overtaken_by(at, worker.latest_at) if at < worker.latest_at else 0
        if refusal:
            if 0 < lag <= MAX_SKEW and at < worker.reported_at[basis]:
                watch.show_lag(lag, worker.latest_at, self)
            return
        for observer in self.observers:
            observer.on_compared(report)
        frozen, named, agrees = worker.frozen_since is not None, [], not state.pending
        for resource, stated in cast("dict[str, Amount]", report.in_use).items():
            series = watch.series(basis, resource, _SERIES_PER_WORKER)
            if series is None:
                pool.counts["ignored-figure-too-many"] += 1
                continue
            figure, reported = pool.figure(basis, resource), fixed(resource, stated)
            series.reported, series.ledger, series.reported_at = reported, figure, at
            series.reports += 1
            agrees = (
                agrees
                and series.run is None
                and (figure == reported or not _difference(series, worker))
            )
            named.append(series)
        if lag:
            if not agrees:
                state.differed_at = at
            if lag <= timing.MAX_DISORDER or watch.blurs_reports(at, lag):
                watch.show_flaw(lag, lag, worker.latest_at, self)
        if agrees and watch.journal.doubts and doubts.any_open(watch.journal):
            agrees = False  # Whether it settles them depends on the events near it.
        if agrees:
            comparing.take_agreeing(watch, offset, at, basis, named)
        else:
            reading = Reading(
                offset,
                at,
                basis,
                {one.resource: one.reported for one in named},
                {one.resource: _difference(one, worker) for one in named},
                worker.frozen_since if basis == "charged" else None,
                report.in_order,
            )
            comparing.take(watch, reading, worker, self)
        for series in named:
            chart_points.plot(series, at, series.ledger, series.reported, frozen)
        retention.trim(watch, offset, at, worker, agrees and len(named) == len(state.series))


def _difference(series: Series, worker: Worker) -> int:
    """At its latest report. Residue neither makes a difference nor moves one that stands."""
    if series.ledger > series.largest and series.ledger % scale(series.resource):
        series.largest = series.ledger
    likely = [0, series.residual, series.difference]
    return settle(worker, series.resource, series.reported - series.ledger, likely, series.largest)


def key_of(episode: Episode) -> EpisodeKey:
    return episode.worker, episode.resource, episode.basis, episode.first_seen


def _is_news(event: WorkerEvent, entry: Entry | None) -> bool:
    """A repeat is late by nature, and says nothing of the timing."""
    if entry is None:
        return type(event) is Rusage
    return not entry.repeat and (
        type(event) is Rusage
        or type(event) is WorkerStatus
        or any(one.before != one.after for one in entry.changes)
    )
