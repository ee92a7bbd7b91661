"""For each event, how a scheduler could have mishandled it, and by how much that would show.

A worker's `Trail` notes these as events pass. Should a report then differ, `causes` looks in it
for the ones whose amounts account for the difference.
"""

from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from msgspec.structs import replace

from resledger.projections.drift.evidence import Clue, Trail
from resledger.projections.fold.arithmetic import Sums, minus, sum_jobs, total
from resledger.projections.fold.facts import Job, Worker
from resledger.projections.fold.pool import Pool
from resledger.schemas.events import (
    MAX_AMOUNT,
    TYPE_NAMES,
    JobFinished,
    JobResized,
    JobStarted,
    Resync,
    Round,
    Rusage,
    WorkerEvent,
    WorkerStatus,
)
from resledger.schemas.rows import Cause

_REMEMBERED_RELEASES: Final = 16


class Before(NamedTuple):
    """What an event is about to change."""

    held: dict[str, int] | None  # The pool, if it is frozen.
    charges: dict[str, dict[str, int]]
    job: Job | None


def before(event: WorkerEvent, pool: Pool) -> Before:
    worker = pool.worker
    held = pool.in_use if worker.frozen else None
    if not isinstance(event, _JOB_EVENTS):
        return Before(held, {}, None)
    job = None if isinstance(event, Resync) else worker.jobs.get(event.job)
    return Before(held, _charges(worker, event) if worker.frozen else {}, job)


def after_tick(trail: Trail, offset: int, event: Rusage, worker: Worker, skipped: bool) -> None:
    if skipped or trail.unsampled_push or _has_unmeasured(event):
        _tick(trail, offset, event, worker)


def _has_unmeasured(event: Rusage) -> bool:
    for samples in event.usage.values():
        for sample in samples.values():
            if not 0 <= sample <= MAX_AMOUNT:
                return True
    return False


def after(
    trail: Trail, offset: int, event: WorkerEvent, pool: Pool, was: Before, refusal: str | None
) -> None:
    """Note the ways to get the event wrong."""
    worker, job = pool.worker, was.job
    if type(event) is WorkerStatus:
        _status(trail, offset, event, pool, was.held)
    if not isinstance(event, _JOB_EVENTS):
        return
    if was.held is not None:
        _change_while_frozen(trail, offset, event, was.charges, _charges(worker, event))
    elif isinstance(event, JobStarted):
        _start(trail, offset, event, worker.jobs.get(event.job), refusal)
    elif isinstance(event, JobFinished) and not refusal:
        _finish(trail, offset, event, job)
        counted_once = "distinct" in worker.reported_at or not worker.reported_at
        if job and job.devices and counted_once:
            _shared_release(trail, offset, event, job.devices, pool)
    if isinstance(event, Resync) and not refusal:
        _push(trail, offset, event, worker)


def note_round(trail: Trail, offset: int, marker: Round, pool: Pool) -> None:
    if not pool.worker.frozen:
        trail.thaw = None
        return
    for figure in {}, sum_jobs(pool.worker).charged:
        _note(trail, "reset-while-frozen", offset, marker, None, minus(figure, pool.in_use), False)


def note_report(trail: Trail, offset: int, previous: int, pool: Pool, agrees: bool) -> None:
    """Note the mistakes that can show later than the events that they were made at."""
    frozen, differed, trail.differs = pool.worker.frozen, trail.differs, not agrees
    if agrees:  # So it applied none of the skipped samples.
        trail.skipped, trail.first_skipped = {}, None
    if agrees or (frozen and not differed):
        return
    if trail.thaw and not frozen:
        # For a scheduler that shows its frozen pool and applies nothing to it.
        stale = minus(trail.thaw.move, pool.in_use)
        trail.clues.append(replace(trail.thaw, move=stale, shows_at=offset))
    noted = {clue.cause for clue in trail.between(previous, offset)}
    if trail.unsampled_push and "usage-reset-by-resync" not in noted:
        # Forgotten usage shows when the scheduler next sums its jobs.
        job, move = _forgetting(pool.worker, trail.unsampled)
        job = job if job == trail.unsampled_push.job else None
        trail.clues.append(replace(trail.unsampled_push, job=job, move=move, shows_at=offset))


def _note(
    trail: Trail,
    cause: Cause,
    offset: int,
    event: WorkerEvent | Round,
    job: str | None,
    move: dict[str, int],
    adds_up: bool = True,
    move_reserved: dict[str, int] | None = None,
) -> Clue:
    kind = TYPE_NAMES[type(event)]
    clue = Clue(cause, kind, event.at, offset, job, move, move_reserved, adds_up, offset)
    if move:
        trail.clues.append(clue)
    return clue


def _start(
    trail: Trail, offset: int, event: JobStarted, job: Job | None, refusal: str | None
) -> None:
    # Of a start or finish only one mistake is noted, and `causes` derives its opposite.
    # A repeat in the log can only have been counted twice.
    if job is not None and job.started_at == event.at:
        reserved = job.reserved
        _note(trail, "double-charge", offset, event, event.job, reserved, not refusal, reserved)


def _finish(trail: Trail, offset: int, event: JobFinished, job: Job | None) -> None:
    if job:
        clue = _note(
            trail, "missed-release", offset, event, event.job, job.charge(), True, job.reserved
        )
        trail.released[event.job] = clue
        if len(trail.released) > _REMEMBERED_RELEASES:
            del trail.released[next(iter(trail.released))]
    elif first := trail.released.get(event.job):
        again = minus({}, first.move), False, minus({}, first.move_reserved or {})
        _note(trail, "double-release", offset, event, event.job, *again)


def _shared_release(
    trail: Trail,
    offset: int,
    event: JobFinished,
    devices: Mapping[str, tuple[str, ...]],
    pool: Pool,
) -> None:
    shared = {
        resource: -sum(pool.is_held(resource, device) for device in set(ids))
        for resource, ids in devices.items()
    }
    if any(shared.values()):
        _note(trail, "shared-release", offset, event, event.job, shared)


def _change_while_frozen(
    trail: Trail,
    offset: int,
    event: WorkerEvent,
    before: dict[str, dict[str, int]],
    after: dict[str, dict[str, int]],
) -> None:
    for job in {**before, **after}:
        move = minus(after.get(job, {}), before.get(job, {}))
        _note(trail, "charge-while-frozen", offset, event, job, move)
        if job not in after:
            trail.pushed.pop(job, None)
            trail.skipped.pop(job, None)


def _push(trail: Trail, offset: int, event: Resync, worker: Worker) -> None:
    over = []
    for listed in event.jobs:
        if job := worker.jobs.get(listed.job):
            if job.charge() != job.reserved:
                over.append(listed.job)
            if worker.frozen:
                trail.pushed[listed.job] = True
                trail.skipped.pop(listed.job, None)
    if over:
        only, move = _forgetting(worker, over)
        clue = Clue(
            "usage-reset-by-resync", "resync", event.at, offset, only, move, None, False, offset
        )
        trail.unsampled.update(dict.fromkeys(over, True))
        trail.unsampled_push = trail.unsampled_push or clue
        if not worker.frozen:
            trail.clues.append(clue)


def _tick(trail: Trail, offset: int, event: Rusage, worker: Worker) -> None:
    frozen = worker.frozen_since is not None
    if trail.unsampled_push and not frozen:
        trail.unsampled_push, trail.unsampled = None, {}
    for resource, samples in event.usage.items():
        for name, sample in samples.items():
            if not 0 <= sample <= MAX_AMOUNT:
                if job := worker.jobs.get(name):
                    replacing = sample - job.charge().get(resource, 0)
                    _note(trail, "sentinel-charged", offset, event, name, {resource: sample})
                    _note(
                        trail, "sentinel-charged", offset, event, name, {resource: replacing}, False
                    )
            elif frozen and (job := worker.jobs.get(name)):
                _skipped_sample(trail, offset, event, name, job, resource)


def _skipped_sample(
    trail: Trail, offset: int, event: Rusage, name: str, job: Job, resource: str
) -> None:
    sample, reserved = event.usage[resource][name], job.reserved.get(resource, 0)
    held = 0 if name in trail.pushed else job.sample(resource)
    skipped = trail.skipped.setdefault(name, {})
    # Against the sample before it if that was applied too, and else against the one held.
    for previous, adds_up in (skipped.get(resource, held), True), (held, False):
        if growth := max(reserved, sample) - max(reserved, previous):
            clue = _note(
                trail, "tick-while-frozen", offset, event, name, {resource: growth}, adds_up
            )
            first = trail.first_skipped = trail.first_skipped or clue
            if first.offset == offset and first.job != name:
                trail.first_skipped = replace(first, job=None)
    skipped[resource] = sample


def _status(
    trail: Trail, offset: int, event: WorkerStatus, pool: Pool, held: dict[str, int] | None
) -> None:
    if held is not None and not pool.worker.frozen:
        if trail.first_skipped and (trail.skipped or trail.differs):
            _note_residue(trail, offset, trail.first_skipped, pool.worker)
        trail.pushed, trail.skipped, trail.first_skipped, trail.differs = {}, {}, None, False
        if stale := minus(held, pool.in_use):
            clue = _note(trail, "awaiting-rebuild", offset, event, None, stale)
            trail.thaw = replace(clue, move=held, adds_up=False)


def _note_residue(trail: Trail, offset: int, first: Clue, worker: Worker) -> None:
    """A scheduler that took the skipped samples sums them at the thaw, until the next tick."""
    sums = Sums()
    for name, job in worker.jobs.items():
        samples = {**({} if name in trail.pushed else job.samples), **trail.skipped.get(name, {})}
        as_held = Job(job.started_at, job.changed_at)
        as_held.reserve(job.reserved)
        for resource, sample in samples.items():
            as_held.hold(resource).sample = sample
        sums.add_job(as_held)
    move = minus(sums.charged, sum_jobs(worker).charged)
    trail.clues.append(replace(first, move=move, adds_up=False, shows_at=offset))
    if trail.differs:  # Then what it forgot at a resync is part of the same mistake.
        trail.unsampled_push, trail.unsampled = None, {}


_JOB_EVENTS: Final = (JobStarted, JobFinished, JobResized, Resync)


def _forgetting(worker: Worker, names: Iterable[str]) -> tuple[str | None, dict[str, int]]:
    """What dropping these jobs' samples would do, and the job if only one has a part in that."""
    jobs = {name: worker.jobs[name] for name in names if name in worker.jobs}
    moves = {name: minus(job.reserved, job.charge()) for name, job in jobs.items()}
    over = [name for name, move in moves.items() if move]
    return over[0] if len(over) == 1 else None, total(moves.values())


def _charges(
    worker: Worker, event: JobStarted | JobFinished | JobResized | Resync
) -> dict[str, dict[str, int]]:
    """The charges of the jobs that the event can change."""
    names = worker.jobs if isinstance(event, Resync) else worker.jobs.keys() & {event.job}
    return {name: worker.jobs[name].charge() for name in names}
