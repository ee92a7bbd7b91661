"""Usage: what each job held, times how long it held it.

Sums are whole resource-microseconds, so usage over adjoining periods adds up exactly.

A run counts once, however often the log holds it. The fold forgets an end after an hour and would
take a later repeat for a new run, so the meter remembers when each job has been counted.
"""

from bisect import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Final, Literal, NamedTuple

from msgspec.structs import replace

from resledger.projections.fold.clock import cluster_time
from resledger.projections.fold.facts import NEVER, Job, Worker
from resledger.projections.fold.fixed_point import scale
from resledger.projections.fold.tracker import FactTracker
from resledger.schemas.errors import BadInput
from resledger.schemas.events import (
    Event,
    JobFinished,
    JobResized,
    JobStarted,
    Resync,
    Round,
    Rusage,
    WorkerEvent,
    WorkerStatus,
)
from resledger.schemas.rows import UsageRow
from resledger.schemas.times import HOUR, SECOND, as_datetime

MAX_BUCKETS: Final = 100_000
# How long a job's intervals are kept apart, in case its end arrives dated before some of them.
_LATENESS: Final = HOUR


@dataclass(frozen=True)
class Period:
    by: Literal["account", "user", "partition", "worker"]
    since: int = 0
    until: int | None = None
    bucket: Literal["hour", "day"] | None = None
    zone: tzinfo = UTC


class _Interval(NamedTuple):
    """From `start` until the next one, a job held this."""

    start: int
    label: str | None
    reserved: Mapping[str, int]
    charge: Mapping[str, int]


class _MeteredRun(NamedTuple):
    job: Job
    start: int
    intervals: deque[_Interval]


class UsageMeter:
    def __init__(self, period: Period) -> None:
        self._period = period
        self._facts: dict[int, FactTracker] = defaultdict(FactTracker)
        self._runs: dict[str, dict[str, _MeteredRun]] = defaultdict(dict)
        # By worker and job, the start and the end of each run that is over, in order.
        self._counted: dict[str, dict[str, list[int]]] = defaultdict(dict)
        # Removals, and ticks that a freeze kept out. The fold would act on them a second time.
        self._once: set[tuple[str, int, type]] = set()
        self._scheduler_time = 0
        self._worker_times: dict[str, int] = {}
        self._bucket = (0, 0)  # The bounds of the one last used.
        self._sums: dict[tuple[int, str | None], tuple[Counter[str], Counter[str]]] = defaultdict(
            lambda: (Counter(), Counter())
        )

    def apply(self, partition: int, offset: int, event: Event) -> None:
        if name := getattr(event, "worker", None):
            self._worker_times[name] = max(event.at, self._worker_times.get(name, 0))
        else:
            self._scheduler_time = max(event.at, self._scheduler_time)
        facts = self._facts[partition]
        if isinstance(event, Round):
            facts.forget_removed(event.at)
        elif isinstance(event, WorkerEvent) and (news := self._news(event)):
            refusal = facts.apply(offset, news)
            if (refusal and isinstance(news, Rusage)) or _is_removal(news):
                self._once.add((news.worker, news.at, type(news)))
            worker, runs = facts.workers[news.worker], self._runs[news.worker]
            for job in () if refusal else _affected(news, worker, runs):
                self._update(news, job, worker.jobs.get(job), runs)

    def rows(self) -> list[UsageRow]:
        """Ends the metering."""
        now, until = (
            cluster_time(self._scheduler_time, self._worker_times.values()),
            self._period.until,
        )
        for worker, runs in self._runs.items():
            for name, run in runs.items():
                end = max(now, self._worker_times[worker]) if until is None else until
                self._close(run, end, self._counted[worker].get(name, []))
        self._runs.clear()
        return [
            UsageRow(
                as_datetime(start) if self._period.bucket else None, label, *map(_seconds, sums)
            )
            for (start, label), sums in sorted(
                self._sums.items(), key=lambda item: (item[0][0], item[0][1] or "")
            )
        ]

    def _news(self, event: WorkerEvent) -> WorkerEvent | None:
        """The event, less whatever repeats a past that the fold has forgotten."""
        worker, at = event.worker, event.at

        def was_running(job: str) -> bool:
            return bisect(self._counted[worker].get(job, ()), at) % 2 == 1

        if isinstance(event, JobStarted):
            return None if was_running(event.job) else event
        if isinstance(event, JobFinished):
            run = self._runs[worker].get(event.job)
            return None if run and at < run.start - _LATENESS else event
        if isinstance(event, Resync):
            running = self._runs[worker]
            jobs = [one for one in event.jobs if one.job in running or not was_running(one.job)]
            return replace(event, jobs=tuple(jobs))
        repeats = at < self._worker_times[worker] and (worker, at, type(event)) in self._once
        return None if repeats else event

    def _update(
        self, event: WorkerEvent, name: str, job: Job | None, runs: dict[str, _MeteredRun]
    ) -> None:
        run, counted = runs.get(name), self._counted[event.worker]
        if run and run.job is not job:
            self._close(runs.pop(name), event.at, counted.setdefault(name, []))
            run = None
        if job is None:
            return
        by = self._period.by
        held = event.worker if by == "worker" else getattr(job, by), job.reserved, job.charge()
        if run is None:
            start = event.at if job.started_at == NEVER else job.started_at
            # A job that was lost and is adopted again has been counted up to its loss.
            bounds = counted.get(name, [])
            if before := bisect(bounds, event.at):
                start = max(start, bounds[before - 1])
            runs[name] = _MeteredRun(job, start, deque([_Interval(start, *held)]))
        elif held != run.intervals[-1][1:]:
            intervals = run.intervals
            intervals.append(_Interval(max(event.at, intervals[-1].start), *held))
            while len(intervals) > 1 and intervals[1].start < event.at - _LATENESS:
                self._add(intervals.popleft(), intervals[0].start)

    def _close(self, run: _MeteredRun, end: int, counted: list[int]) -> None:
        """It ends where a later run that has been counted begins, if not before."""
        later = bisect(counted, run.start)
        end = min(end, counted[later]) if later < len(counted) else end
        if run.start < end:
            counted[later:later] = run.start, end
        for interval in reversed(run.intervals):
            self._add(interval, end)
            end = min(end, interval.start)

    def _add(self, interval: _Interval, end: int) -> None:
        period = self._period
        end = end if period.until is None else min(end, period.until)
        for bucket, length in self._split(max(interval.start, period.since), end):
            for sums, held in zip(self._sums[bucket, interval.label], interval[2:], strict=True):
                for resource, amount in held.items():
                    sums[resource] += amount * length

    def _split(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        if self._period.bucket is None:
            if start < end:
                yield 0, end - start
            return
        if end - start > MAX_BUCKETS * HOUR * (24 if self._period.bucket == "day" else 1):
            raise BadInput(f"a job spans over {MAX_BUCKETS:,} buckets: give --since and --until")
        while start < end:
            if not self._bucket[0] <= start < self._bucket[1]:
                self._bucket = _bucket_of(
                    as_datetime(start).astimezone(self._period.zone), self._period
                )
            first, last = self._bucket
            yield first, min(end, last) - start
            start = last


def _bucket_of(local: datetime, period: Period) -> tuple[int, int]:
    hour = local.replace(minute=0, second=0, microsecond=0)
    if period.bucket == "hour":
        return _since_epoch(hour), _since_epoch(hour) + HOUR
    day = hour.replace(hour=0, fold=0)  # A day is 23 or 25 hours long when the clocks change.
    return _since_epoch(day), _since_epoch(day + timedelta(days=1))


def _since_epoch(moment: datetime) -> int:
    return int(moment.timestamp()) * SECOND


def _affected(event: WorkerEvent, worker: Worker, runs: Mapping[str, _MeteredRun]) -> Iterable[str]:
    if isinstance(event, JobStarted | JobResized | JobFinished):
        return [event.job]
    if isinstance(event, Rusage):
        return {job for samples in event.usage.values() for job in samples}
    if isinstance(event, Resync) or _is_removal(event):
        return runs.keys() | worker.jobs.keys()
    return ()


def _is_removal(event: WorkerEvent) -> bool:
    return isinstance(event, WorkerStatus) and event.status == "REMOVED"


def _seconds(sums: Mapping[str, int]) -> dict[str, int | Decimal]:
    """Exact: built from digits, because Decimal's arithmetic rounds."""
    parts = {name: divmod(n * 10**6 // scale(name), 10**12) for name, n in sums.items() if n}
    return {
        resource: Decimal(f"{whole}.{rest:012}".rstrip("0")) if rest else whole
        for resource, (whole, rest) in sorted(parts.items())
    }
