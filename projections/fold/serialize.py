"""Taking a worker's facts out as plain values, and making new ones from those."""

from copy import copy
from dataclasses import fields
from typing import Final

from resledger.projections.fold.facts import Hold, Job, Worker
from resledger.projections.fold.saved import SavedFacts, SavedJob

_FACTS: Final = [field.name for field in fields(Worker) if field.name != "jobs"]


def save(worker: Worker) -> SavedFacts:
    jobs = {name: _save_job(job) for name, job in worker.jobs.items()}
    return SavedFacts(jobs=jobs, **{fact: getattr(worker, fact) for fact in _FACTS})


def restore(saved: SavedFacts) -> Worker:
    """It shares nothing mutable with `saved`, so each projection can have its own."""
    jobs = {name: _restore_job(job) for name, job in saved.jobs.items()}
    return Worker(jobs=jobs, **{fact: copy(getattr(saved, fact)) for fact in _FACTS})


def _save_job(job: Job) -> SavedJob:
    return (
        (job.started_at, job.changed_at, job.is_rerun),
        (job.placed_offset, job.placed_at),
        (job.account, job.user, job.partition),
        job.devices,
        [(hold.resource, hold.reserved, hold.sample) for hold in job.holds],
    )


def _restore_job(saved: SavedJob) -> Job:
    (started_at, changed_at, is_rerun), (offset, at), (account, user, partition), devices, holds = (
        saved
    )
    job = Job(started_at, changed_at)
    job.is_rerun = is_rerun
    job.place(offset, at)
    job.label(account, user, partition)
    job.devices = None if devices is None else devices.copy()
    job.holds = tuple([Hold(resource, reserved, sample) for resource, reserved, sample in holds])
    return job
