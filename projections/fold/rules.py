"""Every transition of a worker's facts: the rules of docs/rules.md, numbered as there.

Events state facts and levels, never deltas, and may come twice or out of order. So each rule
first asks whether something newer is already known. If so it changes nothing and returns the
reason. Otherwise it updates the facts and tells a listener what that did to a job's charge.

No rule touches a total. The live fold's listener is a `Pool`, which keeps totals as it goes.
The rebuild projector keeps none and sums the facts afresh, which is what lets it check the other.
What a rule keeps from an event it copies, so the two share nothing that ever changes.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from sys import intern
from typing import Any, Final, cast

from resledger.projections.fold.facts import NEVER, Job, Labels, Worker, shared_capacity
from resledger.projections.fold.fixed_point import fixed, fixed_all, is_measured
from resledger.projections.fold.holds import ABSENT, Hold
from resledger.projections.fold.log_point import LogPoint, Loss
from resledger.schemas.amounts import Amount
from resledger.schemas.events import (
    JobAccounted,
    JobFinished,
    JobResized,
    JobStarted,
    ListedJob,
    PoolReported,
    ReportWithheld,
    Resync,
    Rusage,
    WorkerDeclared,
    WorkerEvent,
    WorkerStatus,
)
from resledger.schemas.times import HOUR, SECOND

FROZEN_STATUSES: Final = frozenset({"RECONCILING", "UNAVAIL"})
MAX_SKEW: Final = 10 * SECOND  # Between two clocks that are each within 5 s of the truth.

Refusal = str | None


class ChargeListener:
    """Hears of every change to a charge. This one keeps no totals."""

    __slots__ = ("counts", "offset")

    def __init__(self, counts: Counter[str]) -> None:
        self.counts = counts
        self.offset = 0  # Of the event being applied.

    def charge(self, name: str, job: Job) -> None: ...

    def release(self, name: str, job: Job) -> None:
        """The job is still among the worker's, so that a listener may count them now."""

    def resample(self, name: str, hold: Hold, previous: int) -> None:
        """A new sample changed the job's charge from `previous`."""

    def ignore_sample(self, name: str, resource: str, sample: int, reason: str) -> None:
        self.counts[reason] += 1

    def thaw(self) -> None: ...


def apply(worker: Worker, offset: int, event: WorkerEvent, listener: ChargeListener) -> Refusal:
    """Apply one event. If it is stale, skipped or ignored, count it and return the reason."""
    advance(worker, event.at)
    listener.offset = offset
    refusal = _RULES[type(event)](worker, event, listener)
    if refusal is not None:
        listener.counts[refusal] += 1
    return refusal


def advance(worker: Worker, at: int) -> None:
    """Every event moves its worker's time on, even one that is refused."""
    if at > worker.latest_at:
        if at // HOUR != worker.latest_at // HOUR:
            # Frees memory only: `_remembered` decides what counts as forgotten.
            worker.ends = {job: end for job, end in worker.ends.items() if at - end <= HOUR}
            worker.losses = {job: end for job, end in worker.losses.items() if at - end <= HOUR}
        worker.latest_at = at


def is_forgotten(worker: Worker, round_at: int) -> bool:
    """Rule 10."""
    return round_at - worker.latest_at > HOUR and not worker.listed


def _declare(worker: Worker, event: WorkerDeclared, listener: ChargeListener) -> Refusal:
    """Rule 1."""
    if event.at < worker.declared_at:
        return "stale-declaration"
    worker.declared_at, worker.kind = event.at, event.kind
    worker.capacity = shared_capacity(tuple(fixed_all(event.capacity).items()))
    if worker.declared is None or worker.devices != (event.devices or {}):
        worker.devices, worker.declared = (
            dict(event.devices or {}),
            LogPoint(listener.offset, event.at),
        )
    return None


def _set_status(worker: Worker, event: WorkerStatus, listener: ChargeListener) -> Refusal:
    """Rules 1, 3, 4 and 10."""
    if event.at < worker.status_at:
        return "stale-status"
    worker.status, worker.reason, worker.status_at = event.status, event.reason, event.at
    if event.status in FROZEN_STATUSES:
        if not worker.frozen:
            worker.frozen_since = LogPoint(listener.offset, event.at)
    elif worker.frozen:
        worker.frozen_since = None
        listener.thaw()
    if event.status == "REMOVED":
        _lose(worker, list(worker.jobs), event.at, listener)
    return None


def _start(worker: Worker, event: JobStarted, listener: ChargeListener) -> Refusal:
    """Rule 5."""
    name, at = event.job, event.at
    end = _remembered(worker, worker.ends, name)
    if at <= end:
        return "stale-start"
    earlier_run, loss = worker.jobs.get(name), _remembered(worker, worker.losses, name)
    if earlier_run is not None:
        if earlier_run.started_at >= at:
            return "stale-start"
        listener.release(name, earlier_run)
    elif at <= loss:
        return "stale-start"
    job = Job(at, at)
    earlier_start = NEVER if earlier_run is None else earlier_run.started_at
    job.is_rerun = end != NEVER or loss != NEVER or earlier_start != NEVER
    _track(worker, name, job, event, listener)
    return None


def _finish(worker: Worker, event: JobFinished, listener: ChargeListener) -> Refusal:
    """Rule 6."""
    name, end = event.job, int(event.at)
    job = worker.jobs.get(name)
    if job is not None:
        if _precedes(end, job):
            return "stale-finish"
        end = max(end, job.started_at)
        listener.release(name, job)
        del worker.jobs[name]
    _account_for(worker, name)
    if end > worker.ends.get(name, NEVER):
        worker.ends[name] = end
    return None


def _precedes(at: int, job: Job) -> bool:
    """Whether an event is too early to be of this run. A little early is only a slow clock."""
    return at < job.started_at and (job.is_rerun or job.started_at - at > MAX_SKEW)


def _resize(worker: Worker, event: JobResized, listener: ChargeListener) -> Refusal:
    """Rule 7."""
    job = worker.jobs.get(event.job)
    if job is None:
        return "ignored-resize-untracked"
    if event.at < job.changed_at:
        return "stale-resize"
    listener.release(event.job, job)
    for hold in job.holds:
        if hold.reserved > 0 and not event.reserved.get(hold.resource):
            hold.sample = ABSENT
    _reserve(event.job, job, event, event.at, listener)
    return None


def _tick(worker: Worker, event: Rusage, listener: ChargeListener) -> Refusal:
    """Rules 3 and 8."""
    if worker.frozen_since is not None:
        return "skipped-tick-frozen"
    at = int(event.at)
    for stated, samples in cast("dict[str, dict[str, Amount]]", event.usage).items():
        resource = intern(stated)  # As the holds' are, so that they compare at once.
        for name, amount in samples.items():
            job, sample = worker.jobs.get(name), fixed(resource, amount)
            if not is_measured(resource, sample):
                listener.ignore_sample(name, resource, sample, "ignored-sample-not-measured")
            elif job is None:
                listener.ignore_sample(name, resource, sample, "ignored-sample-untracked")
            elif _precedes(at, job):
                listener.ignore_sample(name, resource, sample, "ignored-sample-before-start")
            elif (hold := job.hold(resource)) is None:
                listener.counts["ignored-sample-too-many"] += 1
            else:
                previous = hold.charge()
                hold.sample = sample
                if hold.charge() != previous:
                    listener.resample(name, hold, previous)
    return None


def _resync(worker: Worker, event: Resync, listener: ChargeListener) -> Refusal:
    """Rule 9. A tracked job is updated in place, so a push has no way to drop its samples."""
    at = event.at
    if at < worker.resynced_at:
        return "stale-resync"
    if event.complete:
        worker.lost, worker.adopted = {}, {}
    for listed in event.jobs:
        name, started_at = listed.job, NEVER if listed.started_at is None else listed.started_at
        if started_at > at + MAX_SKEW:
            listener.counts["ignored-figure-start-in-future"] += 1
            started_at = NEVER
        job = worker.jobs.get(name)
        if job is None:
            end = _remembered(worker, worker.ends, name)
            if end == NEVER or started_at > end:
                job = Job(started_at, at)
                job.is_rerun = end != NEVER
                _track(worker, name, job, listed, listener)
                worker.adopted[name] = LogPoint(listener.offset, at)
        elif job.changed_at <= at:
            job.is_rerun = job.is_rerun or NEVER < job.started_at < started_at
            job.started_at = max(job.started_at, started_at)
            account, partition = job.account, job.partition
            job.label(_labels(listed))
            if job.account != account or job.partition != partition:
                job.place(listener.offset, at)
            listener.release(name, job)
            _reserve(name, job, listed, at, listener)
    if event.complete:
        worker.resynced_at = at
        # Each listed job was last changed by this push or after it, so these are the unlisted.
        lost = [name for name, job in worker.jobs.items() if job.changed_at < at]
        _lose(worker, lost, at, listener)
    return None


def _report(worker: Worker, event: PoolReported, listener: ChargeListener) -> Refusal:
    if event.at <= worker.reported_at.get(event.basis, NEVER):
        return "stale-report"
    worker.reported_at[event.basis] = event.at
    return None


def _withhold(worker: Worker, event: ReportWithheld, listener: ChargeListener) -> Refusal:
    return None


def _account(worker: Worker, event: JobAccounted, listener: ChargeListener) -> Refusal:
    """It corrects usage, which is history's to derive."""
    if event.end < event.start or event.end > event.at + HOUR:
        return "ignored-record-impossible"
    worker.accounted_until = max(worker.accounted_until, event.end)
    return None


def _remembered(worker: Worker, times: dict[str, int], job: str) -> int:
    end = times.get(job, NEVER)
    return end if worker.latest_at - end <= HOUR else NEVER


def _track(
    worker: Worker, name: str, job: Job, stated: JobStarted | ListedJob, listener: ChargeListener
) -> None:
    _account_for(worker, name)
    worker.jobs[name] = job
    job.label(_labels(stated))
    job.estimated = stated.estimated
    job.place(listener.offset, job.changed_at)
    _reserve(name, job, stated, job.changed_at, listener)


def _labels(stated: JobStarted | ListedJob) -> Labels:
    return stated.alias, stated.account, stated.user, stated.partition, stated.qos


def _reserve(
    name: str,
    job: Job,
    stated: JobStarted | JobResized | ListedJob,
    at: int,
    listener: ChargeListener,
) -> None:
    job.reserve(stated.reserved)
    job.changed_at, job.double_booked = at, stated.double_booked
    job.set_suspended(stated.suspended, at)
    billed = stated.billed
    if billed is not None:
        job.billed = fixed_all(billed)
    devices = stated.devices
    if devices is not None and devices != job.devices:
        job.devices = devices.copy()
        job.place(listener.offset, at)
    listener.charge(name, job)


def _lose(worker: Worker, jobs: list[str], at: int, listener: ChargeListener) -> None:
    for name in jobs:
        listener.release(name, job := worker.jobs[name])
        del worker.jobs[name]
        worker.losses[name] = max(at, worker.losses.get(name, NEVER))
        worker.adopted.pop(name, None)
        worker.lost[name] = Loss(LogPoint(listener.offset, at), job.changed_at)


def _account_for(worker: Worker, job: str) -> None:
    if worker.lost or worker.adopted:
        worker.lost.pop(job, None)
        worker.adopted.pop(job, None)


_RULES: Final[Mapping[type, Callable[[Worker, Any, ChargeListener], Refusal]]] = {
    WorkerDeclared: _declare,
    WorkerStatus: _set_status,
    JobStarted: _start,
    JobFinished: _finish,
    JobResized: _resize,
    Rusage: _tick,
    Resync: _resync,
    PoolReported: _report,
    ReportWithheld: _withhold,
    JobAccounted: _account,
}
