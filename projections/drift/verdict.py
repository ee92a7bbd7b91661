"""An audit: every episode in a scope, and how much was compared to find them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from msgspec import Struct

from resledger.projections.drift.detector import Drift
from resledger.projections.drift.evidence import Gauge, Run
from resledger.schemas.events import PoolReported
from resledger.schemas.rows import Episode, ReportRow
from resledger.schemas.times import END_OF_TIME, micros


@dataclass(frozen=True)
class Scope:
    worker: str | None = None
    resource: str | None = None
    since: int = 0
    until: int = END_OF_TIME

    def covers(self, worker: str, resource: str, first: int, last: int | None) -> bool:
        """Whether something from `first` to `last`, or that has not ended, is in the scope."""
        return (
            self.worker in (None, worker)
            and self.resource in (None, resource)
            and first <= self.until
            and (last is None or last >= self.since)
        )


class Audit(Struct):
    episodes: list[Episode]
    reports_compared: int
    unconfirmed_runs: int
    rejected_records: int

    @property
    def found_drift(self) -> bool:
        return any(episode.cause != "awaiting-rebuild" for episode in self.episodes)


@dataclass
class Tally:
    scope: Scope
    episodes: list[Episode] = field(default_factory=list)
    compared: int = 0
    unconfirmed: int = 0
    short_of_clues: set[str] = field(default_factory=set)  # Workers worth a closer second look.

    def follow(self, drift: Drift, kept_clues: int | None = None) -> None:
        drift.observers.append(self)
        if kept_clues:
            drift.kept_clues = drift.kept_clues_until_reported = kept_clues

    def close(self, drift: Drift) -> None:
        """Count what is still open at the end of the log."""
        for worker in list(drift.watches):
            drift.forget(worker)

    def on_compared(self, report: PoolReported) -> None:
        covers, at = self.scope.covers, report.at
        self.compared += any(covers(report.worker, name, at, at) for name in report.in_use)

    def on_ended(self, worker: str, gauge: Gauge, run: Run, episode: Episode | None) -> None:
        last = _end(episode.resolved_at) if episode else run.last_seen
        if not self.scope.covers(worker, gauge.resource, run.first_seen, last):
            return
        if episode is None:
            self.unconfirmed += 1
            return
        self.episodes.append(episode)
        if run.clues_lost:
            self.short_of_clues.add(worker)


def tally_tables(scope: Scope, episodes: Iterable[Episode], reports: Iterable[ReportRow]) -> Tally:
    """The same from a service's tables, whose counts are for all time."""
    tally = Tally(scope)
    tally.episodes = [
        one
        for one in episodes
        if scope.covers(one.worker, one.resource, micros(one.first_seen), _end(one.resolved_at))
    ]
    compared: dict[tuple[str, str], int] = {}
    for row in reports:
        if scope.covers(row.worker, row.resource, 0, micros(row.at)):
            key = row.worker, row.basis  # One report names several resources.
            compared[key] = max(compared.get(key, 0), row.reports)
            tally.unconfirmed += row.unconfirmed
    tally.compared = sum(compared.values())
    return tally


def conclude(tally: Tally, rejected: int) -> Audit:
    """Worst first: harmful, then still open, then large for its resource.

    Bytes and cores do not compare, so size is an episode's rank among those of its resource.
    """
    sizes = defaultdict(list)
    for one in tally.episodes:
        sizes[one.resource].append(-abs(one.peak))
    for some in sizes.values():
        some.sort()
    episodes = sorted(
        tally.episodes,
        key=lambda one: (
            one.cause == "awaiting-rebuild",
            one.resolved_at is not None,
            bisect_left(sizes[one.resource], -abs(one.peak)) / len(sizes[one.resource]),
            *(one.first_seen, one.worker, one.resource, one.basis),
        ),
    )
    return Audit(episodes, tally.compared, tally.unconfirmed, rejected)


def _end(resolved_at: datetime | None) -> int | None:
    return None if resolved_at is None else micros(resolved_at)
