"""Accounting's runs as events, leaving out what the log already holds.

A bridge may have published the same run with other times or sizes, and an earlier import may have
been cut short. So the importer reads the log first, and that also shows it the runaway jobs.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, NamedTuple

from resledger.projections.fold.tracker import FactTracker
from resledger.schemas.errors import BadInput
from resledger.schemas.events import (
    Event,
    JobFinished,
    JobStarted,
    Resync,
    WorkerEvent,
)
from resledger.schemas.times import SECOND, Micros
from resledger.streams.bridges.slurm.sacct import AccountedRun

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
    estimated: int = 0
    runaways: list[Runaway] = field(default_factory=list)


def _alias(run: AccountedRun) -> str:
    """For a run that the fold would take for a stale repeat of another with the same id."""
    return f"{run.id}@{run.start // SECOND}"


class ImportPlanner:
    """What a log says of the jobs in a dump. Give it each of the log's events."""

    def __init__(self, runs: Sequence[AccountedRun]) -> None:
        self._runs = sorted(
            {(run.id, run.start): run for run in runs}.values(), key=lambda r: r.start
        )
        self._ids = {name for run in runs for name in (run.id, _alias(run))}
        self._by_place = {(run.nodes[0], run.start): run.id for run in runs}
        self._watched = {node for run in runs if run.end is None for node in run.nodes}
        self._facts = FactTracker()
        self._starts: dict[str, set[int]] = defaultdict(set)
        self._started_on: set[tuple[str, str, int]] = set()
        self._listed: set[tuple[str, int | None]] = set()  # Each run that a resync has listed.
        self._ends: dict[str, list[int]] = defaultdict(list)
        self._seen: dict[str, int] = {}
        self._seen_on: dict[tuple[str, str], int] = {}
        self._resyncs: dict[str, list[int]] = defaultdict(list)
        self._respelt: dict[str, str] = {}

    def apply(self, partition: int, offset: int, event: Event) -> None:
        if not isinstance(event, WorkerEvent) or self._facts.apply(offset, event):
            return
        if isinstance(event, Resync):
            for listed in event.jobs:
                self._note(event, listed.job, listed.started_at)
                if listed.job in self._ids:
                    self._listed.add((listed.job, listed.started_at))
            if event.complete and event.worker in self._watched:
                self._resyncs[event.worker].append(event.at)
        elif isinstance(event, JobStarted):
            self._note(event, event.job, event.at)
            if event.job in self._ids:
                self._started_on.add((event.worker, event.job, event.at))
            twin = self._by_place.get((event.worker, event.at))
            if twin and event.job not in self._ids and _is_raw(twin) != _is_raw(event.job):
                self._respelt[twin] = event.job
        elif isinstance(event, JobFinished) and event.job in self._ids:
            self._note(event, event.job, None)
            self._ends[event.job].append(event.at)

    def _note(self, event: WorkerEvent, job: str, start: int | None) -> None:
        at, place = event.at, (event.worker, job)
        if job in self._ids:
            self._seen_on[place] = max(at, self._seen_on.get(place, 0))
            self._seen[job] = max(at, self._seen.get(job, 0))
            self._starts[job].update([] if start is None else [start])

    def plan(self, dumped_at: int) -> Plan:
        for ours, theirs in self._respelt.items():
            if ours not in self._starts:
                raise BadInput(
                    f"job {ours} may be the log's {theirs}, as JobID and JobIDRaw spell array "
                    "tasks differently. Dump again with the one that the log has"
                )
        plan = Plan()
        by_job = defaultdict(list)
        for run in self._runs:
            by_job[run.id].append(run)
        for runs in by_job.values():
            for run in self._joined(runs):
                plan.events += self._events(plan, run, dumped_at)
        plan.events.sort(key=lambda event: (event.at, type(event) is not JobFinished))
        return plan

    def _joined(self, runs: list[AccountedRun]) -> list[AccountedRun]:
        """Accounting splits a job at a resize. A bridge that followed it across did not."""
        joined = runs[:1]
        for run in runs[1:]:
            kept = set(run.nodes).intersection(joined[-1].nodes)
            seen = any(self._seen_on.get((node, run.id), 0) > run.start for node in kept)
            followed = seen and not self._began(run.id, run)
            if joined[-1].end == run.start and followed and self._began(run.id, joined[-1]):
                joined[-1] = replace(joined[-1], end=run.end)
            else:
                joined.append(run)
        return joined

    def _began(self, job: str, run: AccountedRun) -> bool:
        # A bridge dates a start a little early if it saw it in the same instant.
        starts = self._starts.get(job, ())
        return any(run.start - SECOND < start < (run.end or start + 1) for start in starts)

    def _events(self, plan: Plan, run: AccountedRun, dumped_at: int) -> Iterator[Event]:
        job = run.id
        if not self._began(job, run) and self._seen.get(job, -1) >= run.start:
            job = _alias(run)
        known = self._began(job, run)
        on = [node for node in run.nodes if self._tracks(node, job, run)]
        if run.end is None and not on and (gone_at := self._gone_at(job, run)):
            certain = gone_at < dumped_at + _ACCOUNTING_LAG
            ended = any(end > dumped_at - _ACCOUNTING_LAG for end in self._ends.get(job, ()))
            if not ended:
                plan.runaways.append(Runaway(run, self._seen.get(job, run.start), certain))
                return
        missing = self._unwritten(job, run) if known else set(run.nodes)
        plan.known += not missing
        if missing:
            plan.new += 1
            plan.estimated += len(run.nodes) > 1
            on = [node for node in run.nodes if node in missing or node in on]
            labels = run.account, run.user, run.partition
            for node, share in run.shares():
                if node in missing:
                    yield JobStarted(Micros(run.start), node, job, share, *labels)
        if run.end is not None:
            self._seen[job] = max(run.end, self._seen.get(job, 0))
            yield from (JobFinished(Micros(run.end), node, job) for node in on)

    def _unwritten(self, job: str, run: AccountedRun) -> set[str]:
        """The nodes that an interrupted import did not reach. A bridge's run has none."""
        written = {node for node in run.nodes if (node, job, run.start) in self._started_on}
        cut_short = written and (job, run.start) not in self._listed
        return set(run.nodes) - written if cut_short else set()

    def _tracks(self, node: str, name: str, run: AccountedRun) -> bool:
        worker = self._facts.workers.get(node)
        job = worker and worker.jobs.get(name)
        return bool(job and (run.end is None or job.started_at < run.end))

    def _gone_at(self, job: str, run: AccountedRun) -> int | None:
        """When the controller was first heard from without it."""
        seen = max(run.start, self._seen.get(job, 0))
        heard = [at for node in run.nodes for at in self._resyncs.get(node, ()) if at > seen]
        return min([*heard, *(end for end in self._ends.get(job, ()) if end >= seen)], default=None)


def _is_raw(job: str) -> bool:
    return "_" not in job and "+" not in job
