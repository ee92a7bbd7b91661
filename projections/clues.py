"""For each event, how a scheduler could have mishandled it, and by how much that would show.

A worker's `Trail` notes these as events pass. Should a report then differ, `causes` looks in it
for the ones whose amounts account for the difference.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from resledger.projections import rules
from resledger.projections.facts import Job, Worker, minus, total
from resledger.projections.pool import Pool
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


class Clue(Struct, frozen=True, gc=False):
    cause: Cause
    type: str
    at: int
    offset: int
    job: str | None
    move: dict[str, int]  # What the mistake would add to the difference.
    move_reserved: dict[str, int] | None  # The same for a scheduler that counts reservations.
    adds_up: bool  # False if `move` holds only when no like event was mishandled with it.
    shows_at: int  # The offset after which a report would show it. Usually the event's own.


class Trail(Struct, gc=False):
    clues: list[Clue] = []
    lost_until: int = -1  # Clues up to this offset were dropped for want of room.
    # What a scheduler with no freeze guard would hold: fresh accounts, and skipped samples.
    pushed: dict[str, bool] = {}
    skipped: dict[str, dict[str, int]] = {}
    first_skipped: Clue | None = None
    differs: bool = False  # Whether the last report did.
    released: dict[str, Clue] = {}
    unsampled_push: Clue | None = None  # The first resync since the last accepted tick.
    unsampled: dict[str, bool] = {}  # The jobs over their reservations that such resyncs listed.
    thaw: Clue | None = None  # Until the next rebuild. Its `move` is the pool that was frozen.

    def between(self, after: int, until: int) -> list[Clue]:
        return self.clues[self._index(after) : self._index(until)]

    def forget(self, until: int) -> None:
        del self.clues[: self._index(until)]

    def _index(self, offset: int) -> int:
        return bisect_right(self.clues, offset, key=lambda clue: clue.shows_at)

    def apply(self, offset: int, event: WorkerEvent, pool: Pool) -> rules.Refusal:
        """Apply an event to the live pool, noting the ways to get it wrong."""
        worker = pool.worker
        if type(event) is Rusage:
            refusal = rules.apply(worker, offset, event, pool)
            if refusal or self.unsampled_push or pool.unmeasured_at == offset:
                self._tick(offset, event, worker)
            return refusal
        if type(event) is WorkerStatus:
            return self._status(offset, event, pool)
        if not isinstance(event, _JOB_EVENTS):
            return rules.apply(worker, offset, event, pool)
        frozen = worker.frozen
        before = _charges(worker, event) if frozen else {}
        job = None if isinstance(event, Resync) else worker.jobs.get(event.job)
        refusal = rules.apply(worker, offset, event, pool)
        if frozen:
            self._change_while_frozen(offset, event, before, _charges(worker, event))
        elif isinstance(event, JobStarted):
            self._start(offset, event, worker.jobs.get(event.job), refusal)
        elif isinstance(event, JobFinished) and not refusal:
            self._finish(offset, event, job)
            counted_once = "distinct" in worker.reported_at or not worker.reported_at
            if job and job.devices and counted_once:
                self._shared_release(offset, event, job.devices, pool)
        if isinstance(event, Resync) and not refusal:
            self._push(offset, event, worker)
        return refusal

    def round(self, offset: int, marker: Round, pool: Pool) -> None:
        if not pool.worker.frozen:
            self.thaw = None
            return
        for figure in {}, pool.worker.sum_charges():
            self._note(
                "reset-while-frozen", offset, marker, None, minus(figure, pool.in_use), False
            )

    def report(self, offset: int, previous: int, pool: Pool, agrees: bool) -> None:
        """Note the mistakes that can show later than the events that they were made at."""
        frozen, differed, self.differs = pool.worker.frozen, self.differs, not agrees
        if agrees:  # So it applied none of the skipped samples.
            self.skipped, self.first_skipped = {}, None
        if agrees or (frozen and not differed):
            return
        if self.thaw and not frozen:
            # For a scheduler that shows its frozen pool and applies nothing to it.
            stale = minus(self.thaw.move, pool.in_use)
            self.clues.append(replace(self.thaw, move=stale, shows_at=offset))
        noted = {clue.cause for clue in self.between(previous, offset)}
        if self.unsampled_push and "usage-reset-by-resync" not in noted:
            # Forgotten usage shows when the scheduler next sums its jobs.
            job, move = _forgetting(pool.worker, self.unsampled)
            job = job if job == self.unsampled_push.job else None
            self.clues.append(replace(self.unsampled_push, job=job, move=move, shows_at=offset))

    def _note(
        self,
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
            self.clues.append(clue)
        return clue

    def _start(self, offset: int, event: JobStarted, job: Job | None, refusal: str | None) -> None:
        # Of a start or finish only one mistake is noted, and `causes` derives its opposite.
        # A repeat in the log can only have been counted twice.
        if job and job.started_at == event.at:
            self._note(
                "double-charge", offset, event, event.job, job.reserved, not refusal, job.reserved
            )

    def _finish(self, offset: int, event: JobFinished, job: Job | None) -> None:
        if job:
            clue = self._note(
                "missed-release", offset, event, event.job, job.charge(), True, job.reserved
            )
            self.released[event.job] = clue
            if len(self.released) > _REMEMBERED_RELEASES:
                del self.released[next(iter(self.released))]
        elif first := self.released.get(event.job):
            again = minus({}, first.move), False, minus({}, first.move_reserved or {})
            self._note("double-release", offset, event, event.job, *again)

    def _shared_release(
        self, offset: int, event: JobFinished, devices: Mapping[str, tuple[str, ...]], pool: Pool
    ) -> None:
        shared = {
            resource: -sum(pool.is_held(resource, device) for device in set(ids))
            for resource, ids in devices.items()
        }
        if any(shared.values()):
            self._note("shared-release", offset, event, event.job, shared)

    def _change_while_frozen(
        self,
        offset: int,
        event: WorkerEvent,
        before: Mapping[str, Mapping[str, int]],
        after: Mapping[str, Mapping[str, int]],
    ) -> None:
        for job in {**before, **after}:
            move = minus(after.get(job, {}), before.get(job, {}))
            self._note("charge-while-frozen", offset, event, job, move)
            if job not in after:
                self.pushed.pop(job, None)
                self.skipped.pop(job, None)

    def _push(self, offset: int, event: Resync, worker: Worker) -> None:
        over = []
        for listed in event.jobs:
            if job := worker.jobs.get(listed.job):
                if job.charge() != job.reserved:
                    over.append(listed.job)
                if worker.frozen:
                    self.pushed[listed.job] = True
                    self.skipped.pop(listed.job, None)
        if over:
            only, move = _forgetting(worker, over)
            clue = Clue(
                "usage-reset-by-resync", "resync", event.at, offset, only, move, None, False, offset
            )
            self.unsampled.update(dict.fromkeys(over, True))
            self.unsampled_push = self.unsampled_push or clue
            if not worker.frozen:
                self.clues.append(clue)

    def _tick(self, offset: int, event: Rusage, worker: Worker) -> None:
        frozen = worker.frozen_since is not None
        if self.unsampled_push and not frozen:
            self.unsampled_push, self.unsampled = None, {}
        for resource, samples in event.usage.items():
            for name, sample in samples.items():
                if not 0 <= sample <= MAX_AMOUNT:
                    if job := worker.jobs.get(name):
                        replacing = sample - job.charge().get(resource, 0)
                        self._note("sentinel-charged", offset, event, name, {resource: sample})
                        self._note(
                            "sentinel-charged", offset, event, name, {resource: replacing}, False
                        )
                elif frozen and (job := worker.jobs.get(name)):
                    self._skipped_sample(offset, event, name, job, resource)

    def _skipped_sample(
        self, offset: int, event: Rusage, name: str, job: Job, resource: str
    ) -> None:
        sample, reserved = event.usage[resource][name], job.reserved.get(resource, 0)
        held = 0 if name in self.pushed else job.samples.get(resource, 0)
        skipped = self.skipped.setdefault(name, {})
        # Against the sample before it if that was applied too, and else against the one held.
        for previous, adds_up in (skipped.get(resource, held), True), (held, False):
            if growth := max(reserved, sample) - max(reserved, previous):
                clue = self._note(
                    "tick-while-frozen", offset, event, name, {resource: growth}, adds_up
                )
                first = self.first_skipped = self.first_skipped or clue
                if first.offset == offset and first.job != name:
                    self.first_skipped = replace(first, job=None)
        skipped[resource] = sample

    def _status(self, offset: int, event: WorkerStatus, pool: Pool) -> rules.Refusal:
        held = dict(pool.in_use) if pool.worker.frozen else None
        refusal = rules.apply(pool.worker, offset, event, pool)
        if held is not None and not pool.worker.frozen:
            if self.first_skipped and (self.skipped or self.differs):
                self._note_residue(offset, self.first_skipped, pool.worker)
            self.pushed, self.skipped, self.first_skipped, self.differs = {}, {}, None, False
            if stale := minus(held, pool.in_use):
                clue = self._note("awaiting-rebuild", offset, event, None, stale)
                self.thaw = replace(clue, move=held, adds_up=False)
        return refusal

    def _note_residue(self, offset: int, first: Clue, worker: Worker) -> None:
        """A scheduler that took the skipped samples sums them at the thaw, until the next tick."""
        charges = []
        for name, job in worker.jobs.items():
            samples = {**({} if name in self.pushed else job.samples), **self.skipped.get(name, {})}
            charges.append(replace(job, samples=samples).charge())
        move = minus(total(charges), worker.sum_charges())
        self.clues.append(replace(first, move=move, adds_up=False, shows_at=offset))
        if self.differs:  # Then what it forgot at a resync is part of the same mistake.
            self.unsampled_push, self.unsampled = None, {}


_JOB_EVENTS: Final = (JobStarted, JobFinished, JobResized, Resync)


def _forgetting(worker: Worker, names: Iterable[str]) -> tuple[str | None, dict[str, int]]:
    """What dropping these jobs' samples would do, and the job if only one has a part in that."""
    jobs = {name: worker.jobs[name] for name in names if name in worker.jobs}
    moves = {name: minus(job.reserved, job.charge()) for name, job in jobs.items()}
    over = [name for name, move in moves.items() if move]
    return over[0] if len(over) == 1 else None, total(moves.values())


def _charges(
    worker: Worker, event: JobStarted | JobFinished | JobResized | Resync
) -> dict[str, Mapping[str, int]]:
    """The charges of the jobs that the event can change."""
    names = worker.jobs if isinstance(event, Resync) else worker.jobs.keys() & {event.job}
    return {name: worker.jobs[name].charge() for name in names}
