"""Comparing a scheduler's reports with the ledger: runs of differences, and which are episodes.

The live workers and the audit both fold through this, so they cannot disagree about an episode.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Final, Protocol, final

from resledger.projections.drift import chart_points, clues
from resledger.projections.drift.causes import Case, explain
from resledger.projections.drift.evidence import Gauge, Reading, Run, Suspect, Trail
from resledger.projections.fold.pool import Pool
from resledger.schemas.events import (
    MAX_LONG,
    MAX_RESOURCES,
    PoolReported,
    Round,
    Rusage,
    WorkerEvent,
    WorkerStatus,
)
from resledger.schemas.rows import Episode, EventRef, Explanation
from resledger.schemas.times import as_datetime

KEPT_EPISODES: Final = 1000  # Of those that have ended, per partition.
KEPT_CLUES: Final = 4096  # Per worker.
KEPT_CLUES_UNTIL_REPORTED: Final = 64  # Most workers that have had no report never will.
_GAUGES_PER_WORKER: Final = 2 * MAX_RESOURCES  # Every event updates each of them.
_KEPT_READINGS: Final = 16
_LISTED_EXPLANATIONS: Final = 10


@final
class Watch:
    __slots__ = ("gauges", "trail")

    def __init__(self, trail: Trail, gauges: list[Gauge]) -> None:
        self.trail = trail
        self.gauges = gauges

    def wants_clues(self) -> bool:
        """Not once its trail has overflowed with no report, until there is one."""
        return bool(self.gauges) or self.trail.lost_until < 0


class DriftObserver(Protocol):
    """Hears of every report and run, where the drift table keeps only recent episodes."""

    def on_compared(self, report: PoolReported) -> None: ...

    def on_ended(self, worker: str, gauge: Gauge, run: Run, episode: Episode | None) -> None: ...


@final
class Drift:
    """One partition's drift."""

    def __init__(self, partition: int) -> None:
        self.partition = partition
        self.watches: dict[str, Watch] = {}
        self.ended: deque[Episode] = deque(maxlen=KEPT_EPISODES)
        self.observers: list[DriftObserver] = []
        self.kept_clues = KEPT_CLUES
        self.kept_clues_until_reported = KEPT_CLUES_UNTIL_REPORTED

    def before(self, event: WorkerEvent, pool: Pool) -> clues.Before | None:
        if type(event) is Rusage or type(event) is PoolReported:
            return None
        watch = self.watches.get(event.worker)
        return clues.before(event, pool) if watch is None or watch.wants_clues() else None

    def after(
        self,
        offset: int,
        event: WorkerEvent,
        pool: Pool,
        was: clues.Before | None,
        refusal: str | None,
        changed: bool,
    ) -> None:
        watch = self.watches.get(event.worker)
        if watch is None:
            watch = self.watches[event.worker] = Watch(Trail(), [])
        trail, gauges = watch.trail, watch.gauges
        if type(event) is PoolReported:
            if not refusal:
                self._compare(offset, event, pool, watch)
        elif not watch.wants_clues():
            trail.lost_until = offset
            return
        elif type(event) is Rusage:
            clues.after_tick(trail, offset, event, pool.worker, refusal is not None)
        elif was is not None:
            clues.after(trail, offset, event, pool, was, refusal)
        if gauges and changed:
            _gauge_pool(gauges, event, pool)
        if len(trail.clues) > self.kept_clues_until_reported:
            self._make_room(offset, watch)

    def round(self, offset: int, marker: Round, pools: Mapping[str, Pool]) -> None:
        for name, watch in self.watches.items():
            pool, trail = pools.get(name), watch.trail
            if pool and (pool.worker.frozen or trail.thaw) and watch.wants_clues():
                clues.note_round(trail, offset, marker, pool)
                self._make_room(offset, watch)

    def forget(self, worker: str) -> None:
        """The worker is gone, and whatever was open on it stays unresolved."""
        for gauge, run in self.open_runs(worker):
            self._end(worker, gauge, run, self.episode(worker, gauge, run))
        self.watches.pop(worker, None)

    def open_runs(self, worker: str) -> list[tuple[Gauge, Run]]:
        watch = self.watches.get(worker)
        return [(gauge, gauge.run) for gauge in watch.gauges if gauge.run] if watch else []

    def open_episodes(self, worker: str) -> list[Episode]:
        episodes = [self.episode(worker, gauge, run) for gauge, run in self.open_runs(worker)]
        return [episode for episode in episodes if episode]

    def episode(
        self,
        worker: str,
        gauge: Gauge,
        run: Run,
        resolved_at: int | None = None,
        calm: bool = False,
    ) -> Episode | None:
        """The run as an episode, if it is one. `calm`: it ended as awaiting a rebuild would."""
        if not run.is_episode:
            return None
        suspects = run.suspects
        awaiting = [suspect for suspect in suspects if suspect.cause == "awaiting-rebuild"]
        if run.past_rebuild or (resolved_at is not None and not calm):
            suspects = [suspect for suspect in suspects if suspect not in awaiting]
        elif awaiting and calm:  # It foretold the amount and the end, which no other cause does.
            suspects = awaiting
        shared = self._shared(suspects)
        if shared.cause == "awaiting-rebuild" and not calm:  # Harmless only once it has agreed.
            shared = _UNEXPLAINED
        return Episode(
            worker,
            gauge.resource,
            gauge.basis,
            as_datetime(run.first_seen),
            as_datetime(run.last_seen),
            None if resolved_at is None else as_datetime(resolved_at),
            run.peak,
            run.reports,
            shared.cause,
            shared.job,
            shared.event,
            len(suspects),
            tuple(self._shared([suspect]) for suspect in suspects[:_LISTED_EXPLANATIONS]),
        )

    def _end(self, worker: str, gauge: Gauge, run: Run, episode: Episode | None) -> None:
        for observer in self.observers:
            observer.on_ended(worker, gauge, run, episode)
        if episode:
            self.ended.append(episode)

    def _shared(self, suspects: Sequence[Suspect]) -> Explanation:
        if not suspects:
            return _UNEXPLAINED
        last = suspects[-1]  # Of an event and its repeat, the repeat is the one counted twice.
        same_cause = all(suspect.cause == last.cause for suspect in suspects)
        same_job = all(suspect.job == last.job for suspect in suspects)
        same_event = all(
            one.offset == last.offset or (same_job and (one.type, one.at) == (last.type, last.at))
            for one in suspects
        )
        event = EventRef(last.type, as_datetime(last.at), self.partition, last.offset)
        return Explanation(
            last.cause if same_cause else "unexplained",
            last.job if same_job else None,
            event if same_event else None,
        )

    def _make_room(self, offset: int, watch: Watch) -> None:
        trail = watch.trail
        if not watch.gauges and len(trail.clues) > self.kept_clues_until_reported:
            watch.trail = Trail(lost_until=offset)
        elif len(trail.clues) > self.kept_clues:
            trail.lost_until = trail.clues[-self.kept_clues // 2].shows_at
            trail.forget(trail.lost_until)

    def _compare(self, offset: int, report: PoolReported, pool: Pool, watch: Watch) -> None:
        for observer in self.observers:
            observer.on_compared(report)
        at, basis = report.at, report.basis
        differences = {name: n - pool.figure(basis, name) for name, n in report.in_use.items()}
        gauges = {gauge.resource: gauge for gauge in watch.gauges if gauge.basis == basis}
        if basis == "charged":
            previous = -1
            for one in gauges.values():
                previous = max(previous, one.last.offset)
            clues.note_report(watch.trail, offset, previous, pool, not any(differences.values()))
        for resource, reported in report.in_use.items():
            gauge = gauges.get(resource)
            beyond_lag = gauge is not None and not gauge.low <= reported <= gauge.high
            if gauge is None and len(watch.gauges) >= _GAUGES_PER_WORKER:
                pool.counts["ignored-figure-too-many"] += 1
                continue
            if gauge is None:
                watch.gauges.append(gauge := Gauge(resource, basis, Reading(-1, {})))
            reading = Reading(offset, differences, beyond_lag, reported == MAX_LONG)
            if gauge.run or differences[resource]:
                self._follow_run(report, watch, gauge, reading)
            gauge.earlier, gauge.last = gauge.last.offset, reading
            gauge.low = gauge.high = figure = reported - differences[resource]
            gauge.reported, gauge.reported_at = reported, at
            gauge.reports += 1
            chart_points.plot(gauge, at, figure, reported, pool.worker.frozen)
        if watch.trail.clues:
            watch.trail.forget(min(map(_needed_after, watch.gauges), default=-1))

    def _follow_run(
        self, report: PoolReported, watch: Watch, gauge: Gauge, reading: Reading
    ) -> None:
        difference, run, trail = reading.differences[gauge.resource], gauge.run, watch.trail
        if run and difference * run.peak <= 0:
            calm = difference == 0 or trail.thaw is not None
            episode = self.episode(report.worker, gauge, run, report.at, calm)
            gauge.unconfirmed += episode is None
            self._end(report.worker, gauge, run, episode)
            run = gauge.run = None
        if not difference:
            return
        if run is None:
            run = gauge.run = Run(report.at, report.at, difference, gauge.earlier, gauge.last)
        was_confirmed = run.beyond_lag
        run.last_seen, run.peak = report.at, max(run.peak, difference, key=abs)
        run.reports += 1
        run.beyond_lag |= reading.beyond_lag
        run.past_rebuild |= trail.thaw is None
        if run.settled:
            return
        run.readings.append(reading)
        run.settled = was_confirmed or len(run.readings) == _KEPT_READINGS
        if run.is_episode or run.settled:
            # With part of the evidence gone, the rest could point at the wrong event.
            looks_from = (
                run.earlier if run.before.differences.get(gauge.resource) else run.before.offset
            )
            run.clues_lost = trail.lost_until > looks_from
            case = Case(
                gauge.resource,
                gauge.basis,
                trail,
                run.earlier,
                run.before,
                run.readings,
                gauge.may_lag,
            )
            run.suspects = [] if run.clues_lost else explain(case)
        if run.settled:
            run.readings = []


_UNEXPLAINED: Final = Explanation("unexplained", None, None)


def _gauge_pool(gauges: list[Gauge], event: WorkerEvent, pool: Pool) -> None:
    for gauge in gauges:
        figure = pool.figure(gauge.basis, gauge.resource)
        if type(event) is WorkerStatus and gauge.frozen != pool.worker.frozen:
            chart_points.plot(gauge, event.at, figure, None, pool.worker.frozen)
        if figure < gauge.low:
            gauge.low = figure
        elif figure > gauge.high:
            gauge.high = figure


def _needed_after(gauge: Gauge) -> int:
    return gauge.run.earlier if gauge.run and not gauge.run.settled else gauge.earlier
