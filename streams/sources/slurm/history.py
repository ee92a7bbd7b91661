"""Accounting's runs as events, leaving out what the log already holds.

The fold forgets an end after an hour, so it cannot know an old run that is imported twice.
The importer reads the log first instead, and that also shows it the runaway jobs.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from resledger.projections.rebuild import Rebuild
from resledger.schemas.events import (
    Event,
    JobFinished,
    JobResized,
    JobStarted,
    Resync,
    WorkerEvent,
)
from resledger.schemas.times import SECOND, Micros
from resledger.streams.sources.slurm.sacct import Run

_ACCOUNTING_LAG: Final = 60 * SECOND


class Runaway(NamedTuple):
    """Accounting calls it running, and the controller no longer knows it."""

    run: Run
    last_seen: int | None  # By the log. None if it never was.


@dataclass
class Plan:
    events: list[Event] = field(default_factory=list)
    new: int = 0
    known: int = 0
    estimated: int = 0
    runaways: list[Runaway] = field(default_factory=list)


class Known:
    """What a log says of the jobs in a dump. Give it each of the log's events."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = sorted(
            {(run.id, run.start): run for run in runs}.values(), key=lambda r: r.start
        )
        self._ids = {run.id for run in runs}
        self._facts = Rebuild()
        self._starts: dict[str, set[int]] = defaultdict(set)
        self._ends: dict[str, list[int]] = defaultdict(list)
        self._seen: dict[str, int] = {}

    def apply(self, partition: int, offset: int, event: Event) -> None:
        if not isinstance(event, WorkerEvent) or self._facts.apply(offset, event):
            return
        if isinstance(event, Resync):
            for listed in event.jobs:
                self._note(listed.job, event.at, listed.started_at)
        elif isinstance(event, JobStarted | JobResized):
            self._note(event.job, event.at, event.at)
        elif isinstance(event, JobFinished) and event.job in self._ids:
            self._note(event.job, event.at, None)
            self._ends[event.job].append(event.at)

    def _note(self, job: str, at: int, start: int | None) -> None:
        if job in self._ids:
            self._seen[job] = max(at, self._seen.get(job, 0))
            self._starts[job].update([] if start is None else [start])

    def plan(self, dumped_at: int) -> Plan:
        plan = Plan()
        by_job = defaultdict(list)
        for run in self._runs:
            by_job[run.id].append(run)
        for runs in by_job.values():
            for before, run, after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
                joined_before = before if before and before.end == run.start else None
                joined_after = after if after and after.start == run.end else None
                plan.events += self._events(plan, run, joined_before, joined_after, dumped_at)
        plan.events.sort(key=lambda event: (event.at, type(event) is not JobFinished))
        return plan

    def _events(
        self, plan: Plan, run: Run, before: Run | None, after: Run | None, dumped_at: int
    ) -> Iterator[Event]:
        """`before` and `after` are the same job's runs on the other side of a resize."""
        workers = {node: self._facts.workers.get(node) for node in run.nodes}
        tracked = [
            node
            for node, derived in workers.items()
            if derived
            and (job := derived.worker.jobs.get(run.id))
            and job.started_at <= run.start + _ACCOUNTING_LAG
        ]
        # A bridge dates a start a little early or late if it saw it in the same instant.
        known = any(
            run.start - SECOND < start < (run.end or start + 1)
            for start in self._starts.get(run.id, ())
        )
        if run.end is None and not tracked:
            resynced = any(one and one.worker.resynced_at > run.start for one in workers.values())
            ended_since = any(
                end > dumped_at - _ACCOUNTING_LAG for end in self._ends.get(run.id, ())
            )
            if resynced and not ended_since:
                plan.runaways.append(Runaway(run, self._seen.get(run.id)))
                return
        if known or (before and tracked and run.start <= self._seen.get(run.id, 0)):
            plan.known += 1
        else:
            plan.new += 1
            plan.estimated += len(run.nodes) > 1
            tracked = list(run.nodes)
            at, labels = Micros(run.start), (run.account, run.user, run.partition)
            for node, share in run.shares():
                if before and node in before.nodes:
                    yield JobResized(at, node, run.id, share)
                else:
                    yield JobStarted(at, node, run.id, share, *labels)
        if run.end is not None:
            for node in tracked:
                if not (after and node in after.nodes):
                    yield JobFinished(Micros(run.end), node, run.id)
