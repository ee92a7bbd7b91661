"""Writing a worker's journal, by listening to the rules as the shard applies them."""

from collections import Counter
from datetime import datetime
from typing import Final, final

from msgspec.structs import replace

from resledger.projections.drift.journal import (
    Entry,
    JobChange,
    Journal,
    Release,
    Sample,
    Size,
    Thaw,
)
from resledger.projections.fold.arithmetic import minus, total
from resledger.projections.fold.facts import NEVER, Job, Worker
from resledger.projections.fold.fixed_point import fixed
from resledger.projections.fold.holds import Hold
from resledger.projections.fold.log_point import LogPoint
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.rules import ChargeListener, Refusal
from resledger.schemas.events import (
    TYPE_NAMES,
    JobFinished,
    JobResized,
    JobStarted,
    Resync,
    Rusage,
    WorkerEvent,
    WorkerStatus,
)
from resledger.schemas.rows import Victim
from resledger.schemas.times import as_datetime

_KEPT_SHARERS: Final = 100
_KEPT_RELEASES: Final = 16
_KEPT_THAWS: Final = 3


@final
class Recorder(ChargeListener):
    """One serves all of a partition's workers: `begin`, then the rules, then `end`."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(Counter())
        self._pool = pool
        self._changes: list[JobChange] = []
        self._samples: list[Sample] = []
        self._released: str | None = (
            None  # A change is a release, a charge, or one and then the other.
        )
        self._released_size: Size | None = None
        self._job: Job | None = None  # The one that the event names, as it was.
        self._overlapped = False
        self._frozen_since: LogPoint | None = None
        self._held: dict[str, int] = {}
        self._counts_devices = False

    def begin(self, event: WorkerEvent, pool: Pool) -> None:
        self._pool, pool.observer = pool, self
        if type(event) is Rusage:
            return
        worker = pool.worker
        self._counts_devices = not worker.reported_at or "distinct" in worker.reported_at
        if type(event) is WorkerStatus:
            self._frozen_since, self._held = worker.frozen_since, pool.in_use
        elif type(event) is JobFinished:
            self._job = job = worker.jobs.get(event.job)
            self._overlapped = job is not None and job.is_rerun and event.job not in worker.ends

    def release(self, name: str, job: Job) -> None:
        self._note_release()
        self._released, self._released_size = name, self._size(job)

    def charge(self, name: str, job: Job) -> None:
        before = None
        if self._released == name:
            self._released, before = None, self._released_size
        self._changes.append(JobChange(name, before, self._size(job)))

    def resample(self, name: str, hold: Hold, previous: int) -> None:
        sample = Sample(name, hold.resource, hold.reservation(), previous, hold.charge(), True)
        self._samples.append(sample)

    def ignore_sample(self, name: str, resource: str, sample: int, reason: str) -> None:
        job = self._pool.worker.jobs.get(name)
        reserved, charge = None, 0
        if job is not None:
            hold = job.find(resource)
            reserved, charge = (0, 0) if hold is None else (hold.reservation(), hold.charge())
        self._samples.append(Sample(name, resource, reserved, charge, sample, False))

    def end(
        self, journal: Journal, offset: int, event: WorkerEvent, refusal: Refusal
    ) -> Entry | None:
        """The event's entry, if it has one. The caller adds it to the journal."""
        self._pool.observer = None
        if type(event) is Rusage:
            return self._tick(journal, offset, event, refusal)
        self._note_release()
        worker, changes, repeat = self._pool.worker, tuple(self._changes), False
        self._changes.clear()
        if type(event) is JobFinished:
            changes, repeat = self._finish(journal, offset, event, changes, refusal)
        elif type(event) is JobStarted:
            job = worker.jobs.get(event.job)
            if refusal and job is not None and job.started_at == event.at:
                changes, repeat = (JobChange(event.job, None, self._size(job)),), True
        elif type(event) is JobResized:
            if changes and (before := changes[0].before):
                journal.first_sizes.setdefault(event.job, before.reserved)
        elif type(event) is WorkerStatus:
            if not changes and worker.frozen == (self._frozen_since is not None):
                return None
        elif type(event) is not Resync:
            return None
        frozen = worker.frozen_since is not None
        entry = Entry(TYPE_NAMES[type(event)], offset, event.at, frozen, changes, (), repeat)
        if type(event) is WorkerStatus and self._frozen_since is not None and not frozen:
            return self._thaw(journal, entry, self._frozen_since)
        if type(event) is Resync and not refusal:
            if journal.resync is None or journal.resampled != NEVER:
                journal.resync, journal.resampled = entry, NEVER
            for name in journal.first_sizes.keys() - worker.jobs.keys():
                del journal.first_sizes[name]
        return entry

    def _size(self, job: Job) -> Size:
        reserved = charged = distinct = job.reserved
        for hold in job.holds:
            if hold.sample > hold.reserved:
                charged = job.charge()
                break
        if job.devices and self._counts_devices:
            distinct = self._pool.unshared(job)
        return Size(reserved, charged, distinct)

    def _note_release(self) -> None:
        if self._released is not None:
            self._changes.append(JobChange(self._released, self._released_size, None))
            self._released = None

    def _tick(self, journal: Journal, offset: int, event: Rusage, refusal: Refusal) -> Entry | None:
        if refusal:
            for resource, samples in event.usage.items():
                for name, sample in samples.items():
                    self.ignore_sample(name, resource, fixed(resource, sample), refusal)
        elif journal.resampled == NEVER:
            journal.resampled = offset
        if not self._samples:
            return None
        entry = Entry("rusage", offset, event.at, refusal is not None, (), tuple(self._samples))
        self._samples.clear()
        return entry

    def _finish(
        self,
        journal: Journal,
        offset: int,
        event: JobFinished,
        changes: tuple[JobChange, ...],
        refusal: Refusal,
    ) -> tuple[tuple[JobChange, ...], bool]:
        released, job = journal.released, self._job
        if changes and job is not None and (size := changes[0].before):
            journal.finishes += 1
            first_size = journal.first_sizes.pop(event.job, None)
            released.pop(event.job, None)
            released[event.job] = Release(job.started_at, self._overlapped, size, first_size)
            if len(released) > _KEPT_RELEASES:
                del released[next(iter(released))]
            if size.distinct is not size.reserved and size.distinct != size.reserved:
                journal.sharers[offset] = _sharers(self._pool.worker, job)
                if len(journal.sharers) > _KEPT_RELEASES:
                    del journal.sharers[next(iter(journal.sharers))]
        elif not refusal and (first := released.get(event.job)):
            return (JobChange(event.job, first.size, None),), True
        elif not refusal:
            return (JobChange(event.job, None, None),), False
        return changes, False

    def _thaw(self, journal: Journal, entry: Entry, froze: LogPoint) -> Entry:
        stale = minus(self._held, self._pool.in_use)
        if journal.thaws and journal.thaws[-1].ended is None:  # It froze again before its rebuild.
            stale, froze = total([stale, journal.thaws[-1].stale]), journal.thaws[-1].froze
        journal.thaws.append(Thaw(froze, LogPoint(entry.offset, entry.at), self._held, stale))
        del journal.thaws[:-_KEPT_THAWS]
        return replace(entry, jump=minus(self._pool.in_use, self._held))


def _sharers(worker: Worker, ended: Job) -> list[Victim]:
    freed = {resource: set(devices) for resource, devices in (ended.devices or {}).items()}
    return [
        Victim(name, _moment(job.suspended_at), _moment(job.resumed_at))
        for name, job in worker.jobs.items()
        if any(not ids.isdisjoint((job.devices or {}).get(of, ())) for of, ids in freed.items())
    ][:_KEPT_SHARERS]


def _moment(at: int) -> datetime | None:
    return None if at == NEVER else as_datetime(at)
