"""The one translation from snapshots to events: what changed since the last, or all of it.

Everything that it says is a fact with Slurm's own date, so saying it again does no harm. Each
worker's events go out in the order of their dates, or the audit would take them for lag.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final

from msgspec.structs import replace

from resledger.projections.fold import rules
from resledger.projections.fold.facts import NEVER, Worker
from resledger.projections.fold.fixed_point import fixed
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.rules import FROZEN_STATUSES, MAX_SKEW
from resledger.schemas.events import (
    Basis,
    Event,
    JobAccounted,
    JobFinished,
    JobResized,
    ListedJob,
    PoolReported,
    ReportWithheld,
    Resync,
    Suspension,
)
from resledger.schemas.times import END_OF_TIME, HOUR, SECOND, Micros
from resledger.streams.bridges.slurm import nodes
from resledger.streams.bridges.slurm.model import Observed, SlurmJob, Snapshot
from resledger.streams.bridges.slurm.runs import SeenRun, SeenRuns
from resledger.streams.bridges.told import Told, ToldWorker

# Well inside the hour for which the ledger remembers an end, and so knows a repeat.
_RECENT: Final = HOUR // 2
# A real end may fall just after a snapshot was begun. A planned one is at least a minute away.
_FAR_AHEAD: Final = 30 * SECOND
_MUNGE_SKEW: Final = 300 * SECOND  # Slurm itself stops working when clocks differ by more.
_REPORTS_PER_CHANGE: Final = 3  # What it takes to show a difference to be no chance.
_PATIENCE: Final = 5  # In polls, with a worker that keeps changing while it is read.


@dataclass
class Context:
    """What a live bridge knows besides a snapshot."""

    counters: Mapping[str, Observed] = field(default_factory=dict)
    hidden: Collection[str] = ()  # Nodes that partitions name and Slurm does not list.
    ends: Mapping[tuple[str, str], list[int]] = field(default_factory=dict)  # By node and job.


@dataclass
class _Due:
    resync: bool = True
    reports: int = 0
    figures: list[tuple[dict[str, int], Basis]] | None = None
    unsettled: int = 0


class Translator:
    def __init__(self, told: Told | None = None, seen: SeenRuns | None = None) -> None:
        """With nothing told, as for a saved snapshot, the log may already hold any of it."""
        self._is_live, self._told = told is not None, told or Told()
        self._seen: SeenRuns = {} if seen is None else seen
        self._due: dict[str, _Due] = defaultdict(_Due)
        workers = self._told.workers.values()
        self.at = Micros(max((one.reported_at for one in workers), default=NEVER))
        self._before = self._recalled_at = self.at  # The time of the snapshot before.
        self._starts = {id_: max(runs) for id_, runs in self._seen.items() if runs}

    def lost_contact(self, at: Micros) -> Iterator[Event]:
        for told in self._told.workers.values():
            if told.declared and (told.status or ("OK",))[0] not in FROZEN_STATUSES:
                yield from told.set_status(max(at, self.at), "RECONCILING", "Slurm gives no answer")

    def translate(
        self, snapshot: Snapshot, at: Micros, everything: bool, context: Context | None = None
    ) -> Iterator[Event]:
        """`at` is when the snapshot was begun. With `everything`, nothing is taken as known."""
        context = context or Context()
        self._advance(snapshot, at)
        observed = {**nodes.observe(snapshot), **context.counters}
        yield from self._drop_aliases(snapshot)
        fresh, missed = self._note_runs(snapshot, observed)
        for name in sorted(self._told.workers.keys() - observed.keys() - snapshot.doubts.keys()):
            told = self._told.workers[name]
            for id_, job in list(told.jobs.items()):
                yield from told.finish(self._end(name, job, snapshot, context), id_)
            if name in context.hidden:
                yield from told.set_status(
                    self.at, "CLOSED", "Slurm hides it: powered down or FUTURE"
                )
            else:
                yield from self._told.remove(self.at, name)
                self._due.pop(name, None)
        for name in sorted(snapshot.doubts.keys() - observed.keys()):
            if everything and (name in self._told.workers or name not in snapshot.unsettled):
                yield ReportWithheld(self.at, name, snapshot.doubts[name])
        for name, seen in observed.items():
            told = self._told.worker(name)
            stories = [
                self._follow(told, id_, seen, snapshot, context, id_ in fresh, missed.get(id_))
                for id_ in dict.fromkeys([*told.jobs, *seen.jobs])
                if id_ not in snapshot.unreadable
            ]
            changes = list(heapq.merge(*filter(None, stories), key=_order))
            yield from changes
            yield from self._levels(told, seen, bool(changes), everything)

    def _advance(self, snapshot: Snapshot, at: Micros) -> None:
        """A snapshot is dated no earlier than anything in it, though our clock may be slow."""
        jobs = snapshot.jobs.values()
        times = [job.start for job in jobs if job.holding]
        times += [job.end for job in jobs if _just_ended(job, at)]
        latest = max((one for one in times if one and one <= at + _MUNGE_SKEW), default=at)
        self._before, self.at = self.at, Micros(max(at, latest, min(self.at, at + _MUNGE_SKEW) + 1))

    def _drop_aliases(self, snapshot: Snapshot) -> Iterator[Event]:
        """A running job that an import told under its alias is told again under its id."""
        for job in snapshot.jobs.values():
            if job.holding and job.alias in self._seen and job.start:
                del self._seen[job.alias]
                for told in map(self._told.worker, job.allocations):
                    yield from told.finish(job.start, job.alias)
                    yield JobAccounted(job.start, told.name, job.alias, job.start, job.start, {})

    def _note_runs(
        self, snapshot: Snapshot, observed: Mapping[str, Observed]
    ) -> tuple[set[str], dict[str, Suspension]]:
        """The jobs that began and ended unseen, and the suspensions that did."""
        listed = snapshot.jobs.keys() | snapshot.unreadable.keys()
        listed |= {job.alias for job in snapshot.jobs.values() if job.alias}
        self._starts = {id_: start for id_, start in self._starts.items() if id_ in listed}
        fresh, missed = set(), {}
        for id_, job in snapshot.jobs.items():
            if not job.start or not (job.holding or _just_ended(job, self.at)):
                continue
            is_new, self._starts[id_] = self._starts.get(id_) != job.start, job.start
            # An import may have told it under its alias.
            is_new = is_new and self._starts.get(job.alias or "") != job.start
            if is_new and not job.holding and (job.end or 0) + SECOND > self._recalled_at:
                fresh.add(id_)
            if self._is_live and (job.holding or job.alias not in self._seen):
                run = self._seen.setdefault(id_, {}).setdefault(job.start, SeenRun(job.start))
                for name in job.allocations.keys() & observed.keys():
                    run.note_share(name, observed[name].jobs[id_].reserved)
                if job.holding and (suspension := run.note_suspension(job)):
                    missed[id_] = suspension
        for id_, runs in self._seen.items():
            now = snapshot.jobs.get(id_)
            for run in runs.values() if id_ not in snapshot.unreadable else ():
                if run.gone_at is None and not (now and now.holding and now.start == run.start):
                    run.gone_at = self.at
        return fresh, missed

    def _follow(
        self,
        told: ToldWorker,
        id_: str,
        seen: Observed,
        snapshot: Snapshot,
        context: Context,
        is_fresh: bool,
        missed: Suspension | None,
    ) -> list[Event]:
        """One job's events on one worker."""
        before, share, job = told.jobs.get(id_), seen.jobs.get(id_), snapshot.jobs.get(id_)
        events: list[Event] = []
        if share and (share.started_at is None or share.started_at > self.at):
            share = replace(share, started_at=(before and before.started_at) or self.at)
        if before and not (share and job and job.holding and _is_same_run(before, share)):
            events += told.finish(self._end(told.name, before, snapshot, context), id_)
            began = before.started_at
            if share and job and began and job.holding and (job.submitted or self.at) <= began:
                # With no requeue: Slurm starts the clock again once a job's nodes have booted.
                events.append(JobAccounted(events[-1].at, told.name, id_, began, began, {}))
            before = None
        if share and job and job.holding:
            floor = self._before + 1 if before else share.started_at or 0
            for at, state in self._states(job, share, seen, before, missed):
                events += told.hold(Micros(min(max(at, floor), self.at)), state)
        elif share and is_fresh:
            events += told.hold(self.at, share)
            events += told.finish(self._end(told.name, share, snapshot, context), id_)
        return events

    def _states(
        self,
        job: SlurmJob,
        share: ListedJob,
        seen: Observed,
        before: ListedJob | None,
        missed: Suspension | None,
    ) -> Iterator[tuple[int, ListedJob]]:
        """What a job has held since the last snapshot, and from when."""
        is_machine = seen.kind == "machine"  # A counter takes no notice of suspension.
        now = _suspended(share, job.by_admin) if job.suspended and is_machine else share
        if is_machine and self._is_live:
            if before is None and (missed or job.suspended):
                yield NEVER, share
            if missed and not (before and (before.suspended or missed.end <= self._before)):
                yield missed.start, _suspended(share, True)
                yield missed.end, share
        if now.suspended != bool(before and before.suspended):
            yield job.suspended_or_resumed or self.at, now
        else:
            yield (
                job.resized if job.resized and job.resized + SECOND > self._before else self.at,
                now,
            )

    def _end(self, name: str, told: ListedJob, snapshot: Snapshot, context: Context) -> Micros:
        """By Slurm's own word if it has one, and otherwise when the job was last seen."""
        job, start = snapshot.jobs.get(told.job), told.started_at or 0
        recorded = [end for end in context.ends.get((name, told.job), ()) if end >= start]
        end = min(recorded, default=self._before + 1)
        if job and job.start and abs(job.start - start) < SECOND:
            end = (job.resized if job.holding else job.end) or self.at
            end = self.at if job.holding and end + SECOND <= self._before else end
        elif job:
            if not recorded and job.submitted and job.submitted >= start:  # It was requeued then.
                end = job.submitted
            if job.start and job.start > start:  # The next run must start later than this ends.
                end = min(end, job.start - 1)
        # It was there at the last report, though Slurm may date its end at its suspension.
        reported_at = self._told.worker(name).reported_at
        return Micros(min(end if end + SECOND > reported_at else reported_at + 1, self.at))

    def _levels(
        self, told: ToldWorker, seen: Observed, changed: bool, everything: bool
    ) -> Iterator[Event]:
        at, due = self.at, self._due[told.name]
        if everything:
            told.forget_level()
            due.resync = True
        if changed or due.resync or (seen.reports or due.figures) != due.figures:
            due.reports, due.figures = _REPORTS_PER_CHANGE, seen.reports or due.figures
        yield from told.declare(at, seen.capacity, seen.devices, seen.kind)
        if seen.status in FROZEN_STATUSES:
            yield from told.set_status(at, seen.status, seen.reason)
        if due.resync and seen.settled:
            due.resync = False
            yield from told.resync(at)
        yield from told.set_status(at, seen.status, seen.reason)
        if seen.reports is None or not due.reports or seen.status in FROZEN_STATUSES:
            return
        due.unsettled = 0 if seen.settled else due.unsettled + 1
        if seen.doubt or due.unsettled == _PATIENCE:
            due.reports, due.unsettled, due.resync = due.reports - bool(seen.doubt), 0, False
            yield ReportWithheld(at, told.name, seen.doubt or "it kept changing while it was read")
        elif seen.settled:
            told.reported_at = at
            due.reports -= due.reports > 1 or _agrees(told, seen.reports)
            for figures, basis in seen.reports:  # A live bridge has checked that nothing moved.
                yield PoolReported(at, told.name, figures, basis, in_order=self._is_live)


def _agrees(told: ToldWorker, reports: list[tuple[dict[str, int], Basis]]) -> bool:
    """One that differs is reported at every poll, since poor timing takes many to prove it."""
    pool = Pool(Worker(), {}, Counter())
    rules.apply(
        pool.worker, 0, Resync(Micros(END_OF_TIME), told.name, True, (*told.jobs.values(),)), pool
    )
    return all(
        pool.figure(basis, resource) == fixed(resource, figure)
        for figures, basis in reports
        for resource, figure in figures.items()
    )


def _just_ended(job: SlurmJob, at: int) -> bool:
    """Until its epilog ends, a requeued job shows its next run's times and its last run's nodes."""
    if job.holding or not job.allocations or job.end is None:
        return False
    only_planned = job.state == "COMPLETING" and job.end > at + _FAR_AHEAD
    return at - job.end < _RECENT and not only_planned


def _is_same_run(told: ListedJob, now: ListedJob) -> bool:
    """Slurm's starts are whole seconds. Any other was told by the clock of a poll."""
    start, slurms = told.started_at, now.started_at or 0
    return (
        start is None or start == slurms or (start % SECOND > 0 and 0 < slurms - start < MAX_SKEW)
    )


def _suspended(share: ListedJob, by_admin: bool) -> ListedJob:
    """Suspended by an admin, a job gives up its CPUs. Suspended by preemption, it keeps them."""
    if not by_admin:
        return replace(share, suspended=True)
    reserved = {name: amount for name, amount in share.reserved.items() if name != "cpu"}
    devices = {name: ids for name, ids in (share.devices or {}).items() if name != "cpu"}
    return replace(share, reserved=reserved, devices=devices, suspended=True, double_booked=False)


def _order(event: Event) -> tuple[int, int]:
    """Within a second resizes come first, so that a job that resumed is seen to share its cores."""
    rank = 0 if isinstance(event, JobResized) else 1 if isinstance(event, JobFinished) else 2
    return event.at // SECOND, rank
