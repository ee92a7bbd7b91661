"""Accounting's runs as events, given what the log already holds.

A run that has ended gets a record, which is what bills it. A run that the log has never seen also
gets a start and a finish, so that the pools of the past show it. The importer reads the log first:
to leave out what is there, to keep the split over nodes that a bridge saw, and to find runaways.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, NamedTuple

from msgspec import structs

from resledger.projections.fold.tracker import FactTracker
from resledger.schemas.errors import BadInput
from resledger.schemas.events import (
    Amounts,
    Event,
    JobAccounted,
    JobFinished,
    JobResized,
    JobStarted,
    ListedJob,
    Resync,
    Round,
    Suspension,
    WorkerEvent,
    is_of_worker,
)
from resledger.schemas.times import END_OF_TIME, HOUR, SECOND, Micros
from resledger.streams.bridges.slurm.model import Labels
from resledger.streams.bridges.slurm.records import (
    AccountedRun,
    beside,
    key_of,
    linked,
    records,
    shares,
)

_ACCOUNTING_LAG: Final = 60 * SECOND


class Runaway(NamedTuple):
    """Accounting calls it running, and the controller no longer knows it."""

    run: AccountedRun
    last_seen: int
    certain: bool  # False if the dump is the older of the two, so that it may simply have ended.


@dataclass
class Plan:
    events: list[Event] = field(default_factory=list)
    new: int = 0
    known: int = 0
    corrected: int = 0  # Of the known, those that get a record.
    running: int = 0  # Of the new, those that say for how long.
    split: int = 0  # Evenly over several nodes.
    billed_twice: list[str] = field(default_factory=list)
    runaways: list[Runaway] = field(default_factory=list)


@dataclass
class _Life:
    """A run on one node, as the log's starts, resizes and finishes have it."""

    start: int
    first: Amounts
    last: Amounts
    alive_at: int
    end: int | None = None
    suspensions: list[Suspension] = field(default_factory=list)
    suspended_at: Micros | None = None


@dataclass
class _Held:
    """What the log has of one job on one node."""

    lives: list[_Life] = field(default_factory=list)
    records: dict[tuple[int, int | None], JobAccounted] = field(default_factory=dict)


_NOTHING_HELD: Final = _Held()


def _second_name(run: AccountedRun) -> str:
    """What the first release called a run that followed another of its job."""
    return f"{run.id}@{run.start // SECOND}"


class ImportPlanner:
    """What a log says of the jobs in a dump. Give it each of the log's events."""

    def __init__(self, runs: Sequence[AccountedRun]) -> None:
        self._runs = linked(runs)
        self._places = {(node, run.start): run.id for run in runs for node in run.nodes[:1]}
        self._names = {name for run in runs for name in (run.id, run.alias, _second_name(run))}
        self._watched = {node for run in runs if run.end is None for node in run.nodes}
        self._facts = FactTracker()
        self._held: dict[tuple[str, str], _Held] = defaultdict(_Held)
        self._resyncs: dict[str, list[int]] = defaultdict(list)
        self._ids: dict[str, str] = {}  # By alias.
        self._respelt: dict[str, str] = {}

    def apply(self, partition: int, offset: int, event: Event) -> None:
        if not is_of_worker(event) or self._facts.apply(offset, event):
            return
        if isinstance(event, Resync):
            for listed in event.jobs:
                self._note(event, listed, listed.started_at)
            if event.complete and event.worker in self._watched:
                self._resyncs[event.worker].append(event.at)
        elif isinstance(event, JobStarted):
            self._note(event, event, event.at)
        elif isinstance(event, JobResized):
            self._note(event, event, None)
        elif isinstance(event, JobAccounted) and self._is_ours(event, event, event.start):
            self._held[event.worker, event.job].records[key_of(event)] = event
        elif isinstance(event, JobFinished) and (held := self._held.get((event.worker, event.job))):
            for life in held.lives[-1:]:
                life.end = event.at if life.end is None else life.end

    def _is_ours(
        self,
        event: WorkerEvent,
        job: JobStarted | JobResized | JobAccounted | ListedJob,
        start: int | None,
    ) -> bool:
        if (alias := getattr(job, "alias", None)) and alias in self._names:
            self._ids[alias] = job.job
            self._names.add(job.job)
        elif job.job not in self._names and not alias:
            twin = self._places.get((event.worker, Micros(start or 0)))
            if twin and _is_raw(twin) != _is_raw(job.job):
                self._respelt[twin] = job.job
        return job.job in self._names

    def _note(
        self, event: WorkerEvent, job: JobStarted | JobResized | ListedJob, start: int | None
    ) -> None:
        if not self._is_ours(event, job, start):
            return
        lives = self._held[event.worker, job.job].lives
        if not lives or (start is not None and abs(start - lives[-1].start) >= SECOND):
            lives.append(_Life(event.at if start is None else start, job.reserved, {}, event.at))
        life = lives[-1]
        life.alive_at = max(life.alive_at, event.at)
        if job.suspended:
            life.suspended_at = life.suspended_at or event.at
            return
        if life.suspended_at:
            life.suspensions.append(Suspension(life.suspended_at, event.at))
        life.last, life.suspended_at = job.reserved, None

    def plan(self, dumped_at: int) -> Plan:
        self._check_zone()
        plan, before = Plan(), None
        for run in map(self._as_named, self._runs):
            if run.id in self._respelt and not self._is_known(run.id, run):
                raise BadInput(
                    f"job {run.id} may be the log's {self._respelt[run.id]}, as JobID and JobIDRaw "
                    "spell array tasks differently. Dump again with both columns"
                )
            after_resize = (
                before if before and before.continues_on and before.id == run.id else None
            )
            if after_resize and after_resize.start == run.start:
                plan.billed_twice.append(run.id)
            plan.events += self._events(plan, self._unless_cut(run), after_resize, dumped_at)
            before = run
        if plan.running:  # A running job is billed up to the latest round.
            plan.events.append(Round(Micros(dumped_at), 0))
        plan.events.sort(key=lambda event: (event.at, type(event) is JobStarted))
        return plan

    def _as_named(self, run: AccountedRun) -> AccountedRun:
        """Under the name that the log already has for it."""
        if run.id in self._ids:
            return replace(run, id=self._ids[run.id], alias=run.id)
        if not self._held:
            return run
        others = filter(None, (_second_name(run), run.id, run.alias))
        name = next((one for one in others if self._is_known(one, run)), None)
        return replace(run, id=name) if name else run

    def _is_known(self, name: str, run: AccountedRun) -> bool:
        return any((node, name) in self._held for node in run.nodes)

    def _life(self, node: str, run: AccountedRun) -> _Life | None:
        lives = self._held.get((node, run.id), _NOTHING_HELD).lives
        for life in lives:
            is_open = life is lives[-1] and self._is_tracked(node, run.id)
            until = END_OF_TIME if is_open else life.end or life.alive_at
            began_with = run.start - SECOND < life.start <= run.start
            if began_with or (life.start < (run.end or END_OF_TIME) and run.start < until):
                return life
        return None

    def _is_tracked(self, node: str, job: str) -> bool:
        return node in self._facts.workers and job in self._facts.workers[node].jobs

    def _unless_cut(self, run: AccountedRun) -> AccountedRun:
        """`sacct -T`, or `-E` at a resize, gives an End to a run that the log saw go on."""
        lives = {node: life for node in run.nodes if (life := self._life(node, run))}
        end = (run.end or END_OF_TIME) + _ACCOUNTING_LAG
        outlived = frozenset(node for node, life in lives.items() if life.alive_at > end)
        if run.continues_on or not outlived:
            return run
        is_resized = run.state == "RESIZING" or len(outlived) < len(run.nodes)
        return replace(run, continues_on=outlived) if is_resized else replace(run, end=None)

    def _events(
        self, plan: Plan, run: AccountedRun, after_resize: AccountedRun | None, dumped_at: int
    ) -> list[Event]:
        lives = {node: life for node in run.nodes if (life := self._life(node, run))}
        recorded = {node for node in run.nodes if self._covering(node, run)}
        if run.end is None and not recorded and (runaway := self._runaway(run, lives, dumped_at)):
            plan.runaways.append(runaway)
            return []
        unseen = set(run.nodes) - lives.keys() - recorded
        events = list(self._in_pools(run, after_resize, unseen, lives))
        billing = list(self._billing(run, lives)) if run.end is not None else []
        plan.new += bool(unseen)
        plan.split += bool(unseen) and len(run.nodes) > 1
        plan.running += bool(unseen and run.end is None and run.elapsed)
        plan.known += not unseen
        plan.corrected += not unseen and bool(billing)
        return [*events, *billing]

    def _in_pools(
        self,
        run: AccountedRun,
        after_resize: AccountedRun | None,
        unseen: set[str],
        lives: dict[str, _Life],
    ) -> Iterator[Event]:
        account, user, partition, qos = run.labels
        for node, share in shares(run):
            held = self._held.get((node, run.id), _NOTHING_HELD).lives
            if node in unseen and (run.start == run.end or (held and held[-1].start > run.start)):
                continue  # It held nothing, or its finish could end a later run.
            billed = {name: n for name, n in share.items() if name == "billing" or "/" in name}
            reserved = {name: n for name, n in share.items() if name not in billed}
            if node in unseen and after_resize and node in after_resize.continues_on:
                yield JobResized(
                    after_resize.end or run.start, node, run.id, reserved, None, billed or None
                )
            elif node in unseen:
                follows = any(life.end == run.start for life in held)  # It would count as stale.
                start = JobStarted(
                    Micros(run.start + follows), node, run.id, reserved, account, user
                )
                more = {"billed": billed or None, "qos": qos, "alias": run.alias, "estimated": True}
                yield structs.replace(start, partition=partition, **more)
            if node in unseen and run.state == "SUSPENDED" and run.end is None:
                paused_at = Micros(run.start + max(run.elapsed or 0, 1))
                yield JobResized(paused_at, node, run.id, reserved, suspended=True)
            is_open = node in lives and lives[node] is held[-1] and self._is_tracked(node, run.id)
            if run.end and node not in run.continues_on and (node in unseen or is_open):
                yield JobFinished(run.end, node, run.id)

    def _covering(self, node: str, run: AccountedRun) -> list[JobAccounted]:
        """The log's records that already bill all of the run's time."""
        return [
            one
            for one in self._held.get((node, run.id), _NOTHING_HELD).records.values()
            if one.start <= run.start and (run.end or run.start + 1) <= one.end
        ]

    def _billing(self, run: AccountedRun, lives: dict[str, _Life]) -> Iterator[JobAccounted]:
        same = {
            node: old
            for node in run.nodes
            for old in self._covering(node, run)
            if (old.start, old.end) == (run.start, run.end)
        }
        splits = [
            {node: old.reserved for node, old in same.items()},
            {node: life.first for node, life in lives.items()},
            {node: life.last for node, life in lives.items()},
        ]
        pauses = [old.suspensions or () for old in same.values()]
        pauses += [tuple(life.suspensions) for life in lives.values()]
        for record in records(run, run.end or run.start, splits, pauses[0] if pauses else ()):
            old = same.get(record.worker)
            if old is None or (record := _completed(record, old, run)) != old:
                held = self._held.get((record.worker, run.id), _NOTHING_HELD).records.values()
                yield from beside(structs.replace(record, at=run.end), held)

    def _check_zone(self) -> None:
        """In another zone each run would be billed again, as another life of its job."""
        ended, shifts = [run for run in self._runs if run.end], Counter[int]()
        overlapping: set[int] = set()
        for run in ended:
            length = (run.end or 0) - run.start
            held = self._held.get((run.nodes[0], run.id), _NOTHING_HELD).records.values()
            mine = {one.start - run.start for one in held if one.end - one.start == length}
            shifts.update(mine - {length, -length})  # Those are pieces that `sacct -T` has cut.
            overlapping.update(shift for shift in mine if abs(shift) < length)
        for shift, count in shifts.most_common(1):
            # One or two jobs may well have been requeued and run as long again.
            is_no_chance = 2 * count > len(ended) and (count > 2 or shift in overlapping)
            if is_no_chance and 0 < abs(shift) <= 26 * HOUR and shift % (HOUR // 4) == 0:
                raise BadInput(
                    f"the log has these runs shifted by {shift / HOUR:+g} h: "
                    "give the --zone that they were imported with, or import into a new log"
                )

    def _runaway(
        self, run: AccountedRun, lives: dict[str, _Life], dumped_at: int
    ) -> Runaway | None:
        if any(self._is_tracked(node, run.id) for node in lives):
            return None
        ends = [life.end for life in lives.values() if life.end]
        seen = max([run.start, *ends, *(life.alive_at for life in lives.values())])
        heard = [at for node in run.nodes for at in self._resyncs.get(node, ()) if at > seen]
        gone_at = min([*heard, *ends], default=None)  # When the controller first lacked it.
        if gone_at is None or any(end > dumped_at - _ACCOUNTING_LAG for end in ends):
            return None
        return Runaway(run, seen, gone_at < dumped_at + _ACCOUNTING_LAG)


def _completed(record: JobAccounted, old: JobAccounted, run: AccountedRun) -> JobAccounted:
    """A dump with fewer columns takes nothing away."""
    labels = {
        name: getattr(record, name) or getattr(old, name) for name in (*Labels._fields, "alias")
    }
    return structs.replace(
        record,
        at=old.at,
        reserved={**old.reserved, **record.reserved},
        suspensions=old.suspensions if run.elapsed is None else record.suspensions,
        continued=record.continued or old.continued,
        **labels,
    )


def _is_raw(job: str) -> bool:
    return "_" not in job and "+" not in job
