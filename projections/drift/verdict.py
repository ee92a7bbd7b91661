"""An audit: every episode in a scope, and how much was compared to find them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from resledger.projections.drift.detector import Drift, EpisodeKey, key_of
from resledger.projections.drift.faults import pair_workers
from resledger.projections.drift.mistakes import HARMLESS
from resledger.projections.drift.silence import SILENCE, Heard, last_heard
from resledger.projections.drift.state import Reading, Run, Series
from resledger.projections.drift.timing import timing_row
from resledger.projections.drift.withheld import withheld_rows
from resledger.projections.fold.clock import cluster_time
from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.fixed_point import exact
from resledger.projections.fold.pool import Pool
from resledger.schemas.events import PoolReported
from resledger.schemas.rows import Episode, SilentWorker, TimingRow, UnconfirmedRun, WithheldRow
from resledger.schemas.times import END_OF_TIME, as_datetime, micros

WHOLE_JOURNAL: Final = 1_000_000  # An audit can keep far more evidence than a stream worker.


@dataclass(frozen=True)
class Scope:
    workers: frozenset[str] | None = None
    resource: str | None = None
    since: int = 0
    until: int = END_OF_TIME
    list_unconfirmed: bool = False

    @property
    def only_worker(self) -> str | None:
        return min(self.workers) if self.workers and len(self.workers) == 1 else None

    def has(self, worker: str) -> bool:
        return self.workers is None or worker in self.workers

    def covers(self, worker: str, resource: str, first: int, last: int | None) -> bool:
        """Whether something from `first` to `last`, or that has not ended, is in the scope."""
        return (
            self.has(worker)
            and self.resource in (None, resource)
            and first <= self.until
            and (last is None or last >= self.since)
        )

    def meets(self, episode: Episode) -> bool:
        """Whatever its resource."""
        last = None if episode.resolved_at is None else micros(episode.resolved_at)
        resource = self.resource or episode.resource
        return self.covers(episode.worker, resource, micros(episode.first_seen), last)

    def touches(self, row: WithheldRow) -> bool:
        last = None if row.ongoing else micros(row.last_seen)
        return self.covers(row.worker, self.resource or "", micros(row.first_seen), last)


class Audit(Struct):
    episodes: list[Episode]
    reports_compared: int
    unconfirmed_runs: int
    rejected_records: int
    timing: list[TimingRow]
    withheld: list[WithheldRow]
    unconfirmed: list[UnconfirmedRun] | None  # If they were asked for.
    latest_event_at: datetime | None  # Of the workers in its scope, whatever its period.
    silent: list[SilentWorker]

    @property
    def found_drift(self) -> bool:
        return any(episode.cause != HARMLESS for episode in self.episodes)

    @property
    def reports_unjudged(self) -> int:
        return sum(one.unjudged for one in self.timing)


@dataclass
class Tally:
    """It keeps the episodes of all resources, since together they say more than each alone."""

    scope: Scope
    episodes: dict[EpisodeKey, Episode] = field(default_factory=dict)
    compared: int = 0
    unconfirmed: int = 0
    runs: list[UnconfirmedRun] = field(default_factory=list)
    timing: list[TimingRow] = field(default_factory=list)
    withheld: list[WithheldRow] = field(default_factory=list)
    heard: list[Heard] = field(default_factory=list)
    unjudged: Counter[str] = field(default_factory=Counter)
    short_of_evidence: set[str] = field(default_factory=set)  # Workers worth a second look.

    def follow(self, drift: Drift, journal_size: int | None = None) -> None:
        drift.observers.append(self)
        if journal_size:
            drift.journal_size = drift.journal_size_until_reported = journal_size

    def close(self, drift: Drift, pools: Mapping[str, Pool]) -> None:
        """Count what is still open at the end of the log."""
        self.heard += last_heard(pools, drift.watches)
        for one in still_open(drift):
            self.on_ended(*one)
        for worker, watch in drift.watches.items():
            if row := timing_row(worker, watch.state):
                self.timing.append(replace(row, unjudged=self.unjudged[worker]))
            self.withheld += withheld_rows(worker, watch.state)

    def add(self, other: "Tally") -> None:
        self.episodes |= other.episodes
        self.compared += other.compared
        self.unconfirmed += other.unconfirmed
        self.runs += other.runs
        self.timing += other.timing
        self.withheld += other.withheld
        self.heard += other.heard
        self.short_of_evidence |= other.short_of_evidence

    def on_compared(self, report: PoolReported) -> None:
        covers, at = self.scope.covers, report.at
        self.compared += any(covers(report.worker, name, at, at) for name in report.in_use)

    def on_unjudged(self, worker: str, reading: Reading) -> None:
        covers, at = self.scope.covers, reading.at
        differing = [name for name, by in reading.differences.items() if by]
        self.unjudged[worker] += any(covers(worker, name, at, at) for name in differing)

    def on_ended(self, worker: str, series: Series, run: Run, episode: Episode | None) -> None:
        if episode is None:
            self.note_unconfirmed(unconfirmed_run(worker, series, run))
        else:
            self.note_episode(episode, run.evidence_lost)

    def note_episode(self, episode: Episode, evidence_lost: bool) -> None:
        if self.scope.meets(episode):
            self.episodes[key_of(episode)] = episode
            if evidence_lost:
                self.short_of_evidence.add(episode.worker)

    def on_withdrawn(self, key: EpisodeKey) -> None:
        if one := self.episodes.pop(key, None):
            self.note_unconfirmed(UnconfirmedRun(*key, one.last_seen, one.peak, one.reports))

    def note_unconfirmed(self, run: UnconfirmedRun) -> None:
        if self.scope.covers(
            run.worker, run.resource, micros(run.first_seen), micros(run.last_seen)
        ):
            self.unconfirmed += 1
            self.runs += [run] * self.scope.list_unconfirmed


def still_open(drift: Drift) -> Iterator[tuple[str, Series, Run, Episode | None]]:
    """What an observer would be told if the log ended here."""
    for worker, watch in drift.watches.items():
        episodes = {(one.resource, one.basis): one for one in drift.open_episodes(worker)}
        for series, run in watch.open_runs():
            yield worker, series, run, episodes.get((series.resource, series.basis))


def unconfirmed_run(worker: str, series: Series, run: Run) -> UnconfirmedRun:
    span = as_datetime(run.first_seen), as_datetime(run.last_seen)
    return UnconfirmedRun(
        worker, series.resource, series.basis, *span, exact(series.resource, run.peak), run.reports
    )


def conclude(tally: Tally, rejected: int) -> Audit:
    """Worst first: harmful, then still open, then large for its resource.

    Bytes and cores do not compare, so size is an episode's rank among those of its resource.
    """
    scope, sizes = tally.scope, defaultdict(list)
    paired = pair_workers(sorted(tally.episodes.values(), key=key_of))
    episodes = [one for one in paired if scope.resource in (None, one.resource)]
    for one in episodes:
        sizes[one.resource].append(min(one.peak, -one.peak))
    for some in sizes.values():
        some.sort()
    episodes.sort(
        key=lambda one: (
            one.cause == HARMLESS,
            one.resolved_at is not None,
            bisect_left(sizes[one.resource], min(one.peak, -one.peak)) / len(sizes[one.resource]),
            *(one.first_seen, one.worker, one.resource, one.basis),
        ),
    )
    timing = sorted(
        (one for one in tally.timing if scope.has(one.worker)), key=lambda one: one.worker
    )
    runs = sorted(tally.runs, key=lambda one: (one.first_seen, one.worker, one.resource, one.basis))
    listed = runs if scope.list_unconfirmed else None
    withheld = sorted(
        filter(scope.touches, tally.withheld), key=lambda one: (one.worker, one.reason)
    )
    counts = tally.compared, tally.unconfirmed, rejected
    return Audit(episodes, *counts, timing, withheld, listed, *_freshness(tally))


def _freshness(tally: Tally) -> tuple[datetime | None, list[SilentWorker]]:
    """Silence is measured against the other workers, so that an audit depends on no clock."""
    heard = sorted(one for one in tally.heard if tally.scope.has(one.worker))
    if not heard:
        return None, []
    times = [one.latest_at for one in heard]
    long_ago = min(cluster_time(NEVER, times), tally.scope.until) - SILENCE
    silent = [one for one in heard if one.is_reported and one.latest_at < long_ago]
    return as_datetime(max(times)), [SilentWorker(name, as_datetime(at)) for name, at, _ in silent]
