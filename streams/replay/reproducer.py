"""A small log that reproduces one episode, for a bug report."""

from collections.abc import Iterator

from resledger.projections.fold.facts import NEVER, Worker
from resledger.projections.fold.fixed_point import exact_all
from resledger.projections.fold.rules import Refusal
from resledger.projections.shard.shard import Shard
from resledger.projections.testing import audit_events
from resledger.schemas.amounts import Amount
from resledger.schemas.events import (
    Event,
    ListedJob,
    Resync,
    Round,
    Rusage,
    WorkerDeclared,
    WorkerEvent,
    WorkerStatus,
)
from resledger.schemas.rows import Episode
from resledger.schemas.times import END_OF_TIME, Micros
from resledger.streams.replay.reader import Source
from resledger.streams.replay.replay import ReplayBound, StopReplay
from resledger.streams.replay.timeline import Focus, Timeline, saved_shard, walk


async def reproduce(
    source: Source, bound: ReplayBound, focus: Focus, timeline: Timeline
) -> list[Event]:
    """The worker's events up to the timeline's end, with those before an agreeing report summed up.

    If that would change what an audit says of the episode, the earlier events are given as they
    were, and then the later ones too: they may be what shows the worker's timing.
    """
    last = timeline.entries[-1].offset if timeline.entries else END_OF_TIME
    for start, end in (timeline.agreed_at, last), (None, last), (None, END_OF_TIME):
        events = await _events(source, bound, focus.worker, start, end)
        found = map(_verdict, audit_events(events).episodes)
        if focus.episode is None or _verdict(focus.episode) in found:
            break
    return events


def _verdict(episode: Episode) -> tuple[object, ...]:
    blamed = episode.event and (episode.event.type, episode.event.at)
    span = episode.first_seen, episode.last_seen, episode.resolved_at
    steps = [(one.at, one.amount, one.cause, one.jobs) for one in episode.steps]
    return episode.resource, episode.basis, span, episode.peak, episode.cause, blamed, steps


async def _events(
    source: Source, bound: ReplayBound, worker: str, start: int | None, end: int
) -> list[Event]:
    kept: list[Event] = []

    def visit(shard: Shard, offset: int, event: WorkerEvent | Round, refusal: Refusal) -> None:
        if offset > end:
            raise StopReplay
        if offset == start:
            kept.extend(_summary(worker, shard.pools[worker].worker, event.at))
        if (start is None or offset >= start) and worker in shard.pools:
            kept.append(event)

    saved = None if start is None else await saved_shard(source, bound, worker, None, start)
    await walk(source, bound, worker, visit, saved)
    return kept


def _summary(name: str, worker: Worker, at: Micros) -> Iterator[Event]:
    """Events that bring an unfrozen worker to this state."""
    if worker.declared_at != NEVER:
        yield WorkerDeclared(
            Micros(worker.declared_at),
            name,
            exact_all(worker.capacity),
            worker.devices or None,
            worker.kind,
        )
    if worker.status_at != NEVER:
        yield WorkerStatus(Micros(worker.status_at), name, worker.status)
    listed, usage = [], dict[str, dict[str, Amount]]()
    for job_id, job in worker.jobs.items():
        started_at = None if job.started_at == NEVER else Micros(job.started_at)
        listed.append(
            ListedJob(
                job_id,
                exact_all(job.reserved),
                started_at,
                devices=job.devices,
                suspended=job.suspended,
                double_booked=job.double_booked,
            )
        )
        for resource, sample in exact_all(job.samples).items():
            usage.setdefault(resource, {})[job_id] = sample
    yield Resync(at, name, False, tuple(listed))
    yield Rusage(at, name, usage)
