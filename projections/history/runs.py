"""Following each job's runs through one partition's events.

It must leave out events that the fold cannot. The fold forgets a job an hour after its end, so it
takes a start that is sent again a day later for a new run. History remembers every run: a start or
a listing that is dated within one is a repeat.

Such events are rare, so a track shares its worker's facts with the rebuild projector, and the rules
are not applied again. Just before an event that it must leave out, it takes a copy, to which it
applies the rules itself. It shares again at the first round at which the two are equal. With no
fold beside it every track has its own facts, and the rows are the same either way.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from sys import intern
from typing import Final, cast, final

from msgspec.structs import replace

from resledger.projections.fold import rules, serialize
from resledger.projections.fold.facts import NEVER, Job, Worker
from resledger.projections.fold.fixed_point import fixed_all
from resledger.projections.fold.rebuild import RebuiltWorker
from resledger.projections.history.billing import Row
from resledger.projections.history.bills import Bills
from resledger.projections.history.evidence import OPEN, JobKey, Observed, Record, SavedTrack
from resledger.projections.history.open_run import OpenRun, restore_run
from resledger.schemas.amounts import Amount
from resledger.schemas.events import (
    Event,
    JobAccounted,
    JobFinished,
    JobResized,
    JobStarted,
    ListedJob,
    Resync,
    Rusage,
    WorkerEvent,
    WorkerStatus,
)
from resledger.schemas.times import HOUR

_LATENESS: Final = HOUR  # An end that is dated this long before a run began is an earlier run's.


@final
class Track:
    """One worker's."""

    def __init__(self, name: str, worker: Worker, closed_until: int) -> None:
        self.name = name
        self.worker = worker
        self.runs: dict[str, OpenRun] = {}  # One for each of the worker's jobs.
        self.closed_until = closed_until  # No run that is over ended later.
        self.skipped_until = NEVER  # The latest tick that a freeze kept out.

    def switch_to(self, equal: Worker) -> None:
        self.worker = equal
        for name, run in self.runs.items():
            run.follow(equal.jobs[name])

    def save(self) -> SavedTrack:
        runs = {job: run.save() for job, run in self.runs.items()}
        return SavedTrack(
            self.name, serialize.save(self.worker), runs, self.closed_until, self.skipped_until
        )


@final
class RunTracker:
    def __init__(self, bills: Bills) -> None:
        self.tracks: dict[str, Track] = {}
        self.overage: list[Row] = []
        self.forgotten_until = NEVER  # The latest event of a worker that has been forgotten.
        self.ahead: list[tuple[int, Event]] = []  # The batch being applied, to recall for at once.
        self._bills = bills
        self._listener = rules.ChargeListener(Counter())
        # From `before` to `after`.
        self._track = Track("", Worker(), NEVER)
        self._event: WorkerEvent | None = None
        self._is_shared = False

    def before(self, event: WorkerEvent, folded: Worker | None) -> None:
        """Given the facts to which a fold is about to apply the event, if one is."""
        track = self.tracks.get(event.worker)
        if track is None:
            worker = folded if folded is not None and folded.latest_at == NEVER else Worker()
            track = self.tracks[event.worker] = Track(event.worker, worker, self.forgotten_until)
        self._track, self._event = track, self._news(track, event, int(event.at))
        if track.worker is folded and self._event is not event:
            track.switch_to(serialize.restore(serialize.save(folded)))
        self._is_shared = track.worker is folded

    def after(self, offset: int, refusal: rules.Refusal) -> Worker | None:
        """The worker's facts, unless the event was left out or refused."""
        track, news = self._track, self._event
        if news is None:
            return None
        worker, at = track.worker, int(news.at)
        if not self._is_shared:
            refusal = rules.apply(worker, offset, news, self._listener)
        if refusal is not None:
            if type(news) is Rusage:
                track.skipped_until = max(track.skipped_until, at)
            return None
        if type(news) is Rusage:
            self._tick(track, news, at)
        elif type(news) is JobStarted or type(news) is JobFinished or type(news) is JobResized:
            self._update(track, news.job, at)
        elif type(news) is Resync or _is_removal(news):
            for name in list(track.runs) + [one for one in worker.jobs if one not in track.runs]:
                self._update(track, name, at)
        elif type(news) is JobAccounted:
            self._account(track, news)
        return worker

    def share(self, folded: Mapping[str, RebuiltWorker]) -> None:
        for name, track in self.tracks.items():
            other = folded.get(name)
            if other and other.worker is not track.worker and other.worker == track.worker:
                track.switch_to(other.worker)

    def forget_removed(self, round_at: int) -> None:
        for track in list(self.tracks.values()):
            if rules.is_forgotten(track.worker, round_at):
                latest = max(track.worker.latest_at, track.worker.accounted_until)
                self.forgotten_until = max(self.forgotten_until, latest)
                del self.tracks[track.name]

    def running(self, until: int, overage: list[Row]) -> list[tuple[JobKey, Observed, bool, int]]:
        """The open runs that bear on the time before `until`, as `Bills.rows` takes them."""
        found = []
        for track in self.tracks.values():
            latest_at = track.worker.latest_at
            for run in track.runs.values() if track.worker.is_machine else []:
                if run.start < until or run.contested:
                    observed = run.observed(OPEN, latest_at, overage)
                    found.append((run.key, observed, run.contested, latest_at))
        return found

    def clear_uncontested(self) -> None:
        """Spare later queries the search for records of runs that have turned out to have none."""
        runs = [run for track in self.tracks.values() for run in track.runs.values()]
        doubted = [run for run in runs if run.contested]
        self._bills.recall({run.key: run.start for run in doubted})
        for run in doubted:
            run.contested = self._bills.has_records(run.key, run.start)

    def _tick(self, track: Track, event: Rusage, at: int) -> None:
        for resource, samples in cast("dict[str, dict[str, Amount]]", event.usage).items():
            interned = intern(resource)  # As the holds' are, so that they compare at once.
            for name in samples:
                run = track.runs.get(name)
                if run is not None:
                    run.sample(interned, at, self.overage)

    def _news(self, track: Track, event: WorkerEvent, at: int) -> WorkerEvent | None:
        """The event, less whatever repeats a past that the fold has forgotten."""
        if type(event) is Rusage:
            return None if at <= track.skipped_until and not track.worker.frozen else event
        if type(event) is JobStarted:
            return None if self._was_running(track, event.job, at) else event
        if type(event) is JobFinished:
            run = track.runs.get(event.job)
            return None if run is not None and at < run.start - _LATENESS else event
        if type(event) is Resync and at < track.closed_until:
            jobs = [
                one
                for one in event.jobs
                if one.job in track.runs or not self._was_running(track, one.job, at)
            ]
            return event if len(jobs) == len(event.jobs) else replace(event, jobs=tuple(jobs))
        worker = track.worker
        if _is_removal(event) and at < worker.latest_at:
            is_old = any(at < run.start - _LATENESS for run in track.runs.values())
            if is_old or (worker.status == "REMOVED" and at == worker.status_at):
                return None
        return event

    def _was_running(self, track: Track, job: str, at: int) -> bool:
        return any(run.start <= at for run in self._ended_after(track, job, at))

    def _ended_after(self, track: Track, job: str, at: int) -> list[Observed]:
        """The job's closed runs that did. Nearly always the facts show that there are none."""
        worker = track.worker
        if at >= track.closed_until or (
            at > max(worker.latest_at - HOUR, self.forgotten_until)
            and job not in worker.ends
            and job not in worker.losses
            and job not in track.runs
        ):
            return []
        key = track.name, job
        if not self._bills.knows(key, at):
            wanted = {key: at}
            for other, since in _beginnings(self.ahead):
                wanted[other] = min(since, wanted.get(other, since))
            self._bills.recall(wanted)
        return [run for run in self._bills.closed_runs(key) if run.end > at]

    def _update(self, track: Track, name: str, at: int) -> None:
        job, run = track.worker.jobs.get(name), track.runs.get(name)
        end = at
        if run is not None and run.job is job:
            if not (job.is_rerun and job.started_at > run.start):
                run.restate(at, self.overage)
                return
            end = max(job.started_at, run.changed_at)  # A resync has shown that it was requeued.
        if run is not None:
            if track.worker.is_machine:
                observed = run.observed(end, end, self.overage)
                self._bills.add(run.key, observed, run.contested)
                track.closed_until = max(track.closed_until, observed.end)
            if job is None:
                del track.runs[name]
        if job is not None:
            run = track.runs[name] = self._open(track, name, job, at)
            for hold in job.holds:  # Only a requeued job has samples yet.
                run.sample(hold.resource, run.start, self.overage)

    def _open(self, track: Track, name: str, job: Job, at: int) -> OpenRun:
        """It takes no time that a closed run has, as when a lost job is found again."""
        start, limit = at if job.started_at == NEVER else job.started_at, OPEN
        for other in self._ended_after(track, name, min(start, at)):
            if other.start <= max(start, at):
                start = max(start, other.end)
            else:
                limit = min(limit, other.start)
        contested = start <= max(track.worker.accounted_until, self.forgotten_until)
        return OpenRun((track.name, name), job, start, limit, contested)

    def _account(self, track: Track, event: JobAccounted) -> None:
        if track.worker.is_machine:
            labels = event.alias, event.account, event.user, event.partition, event.qos
            pauses: list[tuple[int, int]] = [
                (one.start, one.end) for one in event.suspensions or ()
            ]
            reserved = fixed_all(event.reserved)
            record = Record(
                event.start, event.end, labels, reserved, pauses, event.continued, event.at
            )
            self._bills.add((track.name, event.job), record, True)
            if run := track.runs.get(event.job):
                run.contested = True

    def restore(self, saved: SavedTrack) -> None:
        name, worker = saved.name, serialize.restore(saved.facts)
        track = self.tracks[name] = Track(name, worker, saved.closed_until)
        track.skipped_until = saved.skipped_until
        for job, run in saved.runs.items():
            track.runs[job] = restore_run((name, job), worker.jobs[job], run)


def _is_removal(event: WorkerEvent) -> bool:
    return type(event) is WorkerStatus and event.status == "REMOVED"


def _beginnings(events: list[tuple[int, Event]]) -> Iterator[tuple[JobKey, int]]:
    for _, event in events:
        if type(event) is JobStarted:
            yield (event.worker, event.job), event.at
        elif type(event) is Resync:
            listed: ListedJob
            for listed in event.jobs:
                yield (event.worker, listed.job), min(event.at, listed.started_at or event.at)
