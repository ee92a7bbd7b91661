"""The one translation from snapshots to events: what changed since the last, or all of it.

Everything that it says is a fact with Slurm's own date, so saying it again does no harm.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from resledger.projections.fold.rules import FROZEN_STATUSES
from resledger.schemas.events import (
    Event,
    JobFinished,
    JobResized,
    JobStarted,
    ListedJob,
    PoolReported,
    Resync,
    Status,
    WorkerDeclared,
    WorkerStatus,
)
from resledger.schemas.times import HOUR, SECOND, Micros
from resledger.streams.bridges.slurm.model import Share, SlurmJob, SlurmNode, Snapshot

# Well inside the hour for which the ledger remembers an end, and so knows a repeat.
_RECENT: Final = HOUR // 2
# A real end may fall just after a snapshot was begun. A planned one is at least a minute away.
_FAR_AHEAD: Final = 30 * SECOND
# A difference is an episode only once it has been reported twice.
_REPORTS_PER_CHANGE: Final = 2


class _Running(NamedTuple):
    job: SlurmJob
    share: Share
    started_at: Micros


@dataclass
class _Published:
    """What the log has been told of a node."""

    node: SlurmNode | None = None
    status: Status | None = None
    running: dict[str, _Running] = field(default_factory=dict)
    resync_due: bool = True
    reports_due: int = 0


class Translator:
    def __init__(self, known_nodes: Iterable[str] = ()) -> None:
        self._published: dict[str, _Published] = defaultdict(
            _Published, {name: _Published() for name in known_nodes}
        )
        self._starts: dict[str, int | None] = {}  # Of each job's latest run that was told.

    def running_where_reachable(self) -> set[str]:
        return {job for published in self._published.values() for job in published.running} - {
            job
            for published in self._published.values()
            if published.status in FROZEN_STATUSES
            for job in published.running
        }

    def lost_contact(self, at: Micros) -> Iterator[Event]:
        for name, published in self._published.items():
            if published.status != "UNAVAIL":
                yield from _set_status(name, published, "RECONCILING", at)

    def translate(self, snapshot: Snapshot, at: Micros, everything: bool) -> Iterator[Event]:
        """`at` is when the snapshot was begun. With `everything`, nothing is taken as known."""
        by_node: dict[str, list[SlurmJob]] = defaultdict(list)
        listed = snapshot.jobs.keys() | snapshot.unreadable
        self._starts = {id_: start for id_, start in self._starts.items() if id_ in listed}
        for job in snapshot.jobs.values():
            if job.holding or (_just_ended(job, at) and self._starts.get(job.id) != job.start):
                self._starts[job.id] = job.start
                for name in job.shares:
                    by_node[name].append(job)
        for name in self._published.keys() - snapshot.nodes.keys():
            yield from _set_status(name, self._published[name], "UNAVAIL", at)
        for name, node in snapshot.nodes.items():
            published = self._published[name]
            if everything:
                published.status, published.resync_due = None, True
            if everything or not published.node or _hardware(published.node) != _hardware(node):
                yield WorkerDeclared(at, name, *_hardware(node))
            if node.status in FROZEN_STATUSES:
                yield from _set_status(name, published, node.status, at)
            changes = list(_job_changes(name, published, by_node[name], snapshot, at))
            yield from changes
            if (
                changes
                or published.resync_due
                or not published.node
                or published.node.allocated != node.allocated
            ):
                published.reports_due = _REPORTS_PER_CHANGE
            published.node = node
            if published.resync_due and name not in snapshot.unsettled:
                published.resync_due = False
                yield Resync(at, name, True, tuple(map(_listed, published.running.values())))
            yield from _set_status(name, published, node.status, at)
            settled = not (
                node.status in FROZEN_STATUSES or published.resync_due or name in snapshot.unsettled
            )
            if published.reports_due and settled:
                published.reports_due -= 1
                yield from _reports(node, at)


def _just_ended(job: SlurmJob, at: Micros) -> bool:
    """Until its epilog ends, a requeued job shows its next run's times and its last run's nodes."""
    if not job.shares or job.end is None:
        return False
    only_planned = job.state == "COMPLETING" and job.end > at + _FAR_AHEAD
    return at - job.end < _RECENT and not only_planned


def _hardware(node: SlurmNode) -> tuple[dict[str, int], dict[str, tuple[str, ...]]]:
    counts = {"cpu": node.cpu_ids, "gpu": node.capacity.get("gpu", 0)}
    return node.capacity, {name: tuple(map(str, range(n))) for name, n in counts.items() if n}


def _set_status(name: str, published: _Published, status: Status, at: Micros) -> Iterator[Event]:
    if published.status != status:
        published.status = status
        yield WorkerStatus(at, name, status)


def _reports(node: SlurmNode, at: Micros) -> Iterator[Event]:
    counted = {name: amount for name, amount in node.allocated.items() if name != "cpu"}
    yield PoolReported(at, node.name, counted, "reserved")
    yield PoolReported(at, node.name, {"cpu": node.allocated["cpu"]}, "distinct")


def _listed(running: _Running) -> ListedJob:
    job, share, started_at = running
    labels = job.account, job.user, job.partition
    return ListedJob(job.id, share.reserved, started_at, *labels, share.devices)


def _job_changes(
    node: str, published: _Published, jobs: list[SlurmJob], snapshot: Snapshot, at: Micros
) -> Iterator[Event]:
    """Resizes come before ends, so that a job that resumed is seen to share the other's cores."""
    before, holding = dict(published.running), {job.id: job for job in jobs if job.holding}
    gone = {}
    for id_, running in before.items():
        job = holding.get(id_)
        if job and job.start == running.job.start:
            published.running[id_] = running._replace(job=job, share=(share := job.shares[node]))
            if share != running.share:
                yield JobResized(at, node, id_, share.reserved, share.devices)
        elif id_ not in snapshot.unreadable:
            gone[id_] = published.running.pop(id_)
    changes: list[JobStarted | JobFinished] = [
        JobFinished(_end(running, snapshot.jobs, at), node, id_) for id_, running in gone.items()
    ]
    for job in jobs:
        # Never after `at`, or a clock that is ahead would make the next snapshot look stale.
        running = _Running(job, job.shares[node], Micros(min(job.start or at, at)))
        if job.holding and job.id not in published.running:
            published.running[job.id] = running
            changes.append(_started(node, running))
        elif not job.holding:
            changes += (
                _started(node, running),
                JobFinished(_end(running, snapshot.jobs, at), node, job.id),
            )
    yield from sorted(changes, key=lambda change: (change.at, isinstance(change, JobStarted)))


def _started(node: str, running: _Running) -> JobStarted:
    job, share, at = running
    labels = job.account, job.user, job.partition
    return JobStarted(at, node, job.id, share.reserved, *labels, share.devices)


def _end(running: _Running, jobs: Mapping[str, SlurmJob], at: Micros) -> Micros:
    job = jobs.get(running.job.id)
    if job and not job.holding and job.end and job.start == running.job.start:
        end = min(job.end, at)
    else:
        # Requeued, shrunk or forgotten. Slurm's times are whole seconds, and the next run's start
        # must come out later than this end.
        again = job.start if job and job.start and job.start != running.job.start else at
        end = min(again, at // SECOND * SECOND) - 1
    return Micros(max(end, running.started_at))
