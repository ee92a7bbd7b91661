"""Taking a worker's facts out as plain values, and making new ones from those."""

from copy import copy
from dataclasses import fields
from typing import Final

from resledger.projections.fold.facts import NEVER, Job, Worker
from resledger.projections.fold.holds import chain
from resledger.projections.fold.saved import SavedExtras, SavedFacts, SavedJob

_FACTS: Final = [field.name for field in fields(Worker) if field.name != "jobs"]
_NO_EXTRAS: Final[SavedExtras] = None, None, None, False, False, NEVER, NEVER


def save(worker: Worker) -> SavedFacts:
    jobs = {name: _save_job(job) for name, job in worker.jobs.items()}
    return SavedFacts(jobs=jobs, **{fact: getattr(worker, fact) for fact in _FACTS})


def restore(saved: SavedFacts) -> Worker:
    """It shares nothing mutable with `saved`, so each projection can have its own."""
    jobs = {name: _restore_job(job) for name, job in saved.jobs.items()}
    return Worker(jobs=jobs, **{fact: copy(getattr(saved, fact)) for fact in _FACTS})


def _save_job(job: Job) -> SavedJob:
    extras = (
        job.qos,
        job.alias,
        job.billed,
        job.estimated,
        job.double_booked,
        job.suspended_at,
        job.resumed_at,
    )
    return (
        (job.started_at, job.changed_at, job.is_rerun),
        (job.placed_offset, job.placed_at),
        (job.account, job.user, job.partition),
        job.devices,
        [(hold.resource, hold.reserved, hold.sample) for hold in job.holds],
        None if extras == _NO_EXTRAS else extras,
    )


def _restore_job(saved: SavedJob) -> Job:
    (started_at, changed_at, is_rerun), (offset, at), labels, devices, holds, extras = saved
    account, user, partition = labels
    qos, alias, billed, estimated, double_booked, suspended_at, resumed_at = extras or _NO_EXTRAS
    job = Job(started_at, changed_at)
    job.is_rerun = is_rerun
    job.place(offset, at)
    job.label((alias, account, user, partition, qos))
    job.billed = None if billed is None else billed.copy()
    job.estimated, job.double_booked = estimated, double_booked
    job.suspended_at, job.resumed_at = suspended_at, resumed_at
    job.suspended = suspended_at != NEVER and resumed_at == NEVER
    job.devices = None if devices is None else devices.copy()
    job.first_hold = chain(holds)
    return job
