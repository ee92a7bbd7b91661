"""One worker's timeline, event by event, and a small log that reproduces part of it."""

from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct

from resledger.projections.fold.facts import NEVER, Worker
from resledger.projections.ledger import Ledger
from resledger.projections.shard.shard import Shard
from resledger.projections.tables.catalog import DRIFT
from resledger.schemas.events import (
    TYPE_NAMES,
    Basis,
    Event,
    ListedJob,
    PoolReported,
    Resync,
    Round,
    Rusage,
    Status,
    WorkerDeclared,
    WorkerEvent,
    WorkerStatus,
)
from resledger.schemas.rows import Episode
from resledger.schemas.times import END_OF_TIME, Micros, as_datetime
from resledger.streams.log.routing import partition_of
from resledger.streams.replay.reader import Source
from resledger.streams.replay.replay import ReplayBound, read_until


class Focus(NamedTuple):
    """What to show: an episode, else a job's life, else the events around a time or the end."""

    worker: str
    episode: Episode | None = None
    job: str | None = None
    around: int | None = None
    context: int = 10  # Events to show on each side.


class TimelineEntry(Struct):
    """An event, and the worker as it left it."""

    offset: int
    at: datetime
    type: str
    event: WorkerEvent | Round
    status: Status
    in_use: dict[str, int]
    ledger: dict[str, int]  # On the basis of this report, or else of the episode.
    reported: dict[str, int] | None
    basis: Basis | None
    refused: str | None
    culprit: bool


class Timeline(NamedTuple):
    entries: list[TimelineEntry]
    agreed_at: int | None  # The offset of the last agreeing report before them, on no freeze.


async def _walk(
    source: Source, bound: ReplayBound, worker: str, shard: Shard
) -> AsyncGenerator[tuple[int, WorkerEvent | Round, str | None], None]:
    async with aclosing(read_until(source, bound, [worker])) as batches:
        async for batch in batches:
            for offset, event in batch.events if batch.partition == shard.partition else ():
                if isinstance(event, WorkerEvent | Round):
                    yield offset, event, shard.apply(offset, event)


async def read_timeline(source: Source, bound: ReplayBound, focus: Focus) -> Timeline:
    shard = Shard(partition_of(focus.worker, source.partitions))
    episode = focus.episode
    culprit = episode.event.offset if episode and episode.event else None
    basis: Basis = episode.basis if episode else "charged"
    lead: deque[TimelineEntry] = deque(maxlen=focus.context)
    entries: list[TimelineEntry] = []
    begun, following, agreed_at, running = False, None, None, False
    async with aclosing(_walk(source, bound, focus.worker, shard)) as events:
        async for offset, event, refusal in events:
            if not (pool := shard.pools.get(focus.worker)):
                continue
            report = event if isinstance(event, PoolReported) and not refusal else None
            entry = TimelineEntry(
                offset=offset,
                at=as_datetime(event.at),
                type=TYPE_NAMES[type(event)],
                event=event,
                status=pool.worker.status,
                in_use=pool.in_use,
                ledger=pool.figures(report.basis if report else basis),
                reported=report.in_use if report else None,
                basis=report.basis if report else None,
                refused=refusal,
                culprit=offset == culprit,
            )
            named = focus.job is not None and _names(event, focus.job)
            was_running, running = running, focus.job in pool.worker.jobs
            begun = begun or _begins(focus, entry, named)
            if not begun and report and not pool.worker.frozen and _agrees(entry):
                agreed_at = offset
            general = isinstance(event, WorkerStatus | PoolReported) and (running or episode)
            if focus.job is None or named or general or running != was_running:
                (entries if begun else lead).append(entry)
                following = None if following is None else following - 1
            if begun and following is None and _ends(focus, entry):
                following = focus.context
            if following == 0:
                break
    return Timeline([*lead, *entries], agreed_at)


def _begins(focus: Focus, entry: TimelineEntry, names_the_job: bool) -> bool:
    if episode := focus.episode:
        suspected = any(
            one.event and one.event.offset == entry.offset for one in episode.explanations
        )
        return suspected or (entry.basis == episode.basis and entry.at == episode.first_seen)
    if focus.around is not None:
        return entry.event.at >= focus.around
    return names_the_job


def _ends(focus: Focus, entry: TimelineEntry) -> bool:
    if episode := focus.episode:
        return entry.basis == episode.basis and entry.at == episode.resolved_at
    return focus.around is not None


def _names(event: Event, job: str) -> bool:
    if isinstance(event, Rusage):
        return any(job in samples for samples in event.usage.values())
    if isinstance(event, Resync):
        return any(listed.job == job for listed in event.jobs)
    return getattr(event, "job", None) == job


def _agrees(entry: TimelineEntry) -> bool:
    return all(told == entry.ledger.get(name, 0) for name, told in (entry.reported or {}).items())


async def reproduce(
    source: Source, bound: ReplayBound, focus: Focus, timeline: Timeline
) -> list[Event]:
    """The worker's events up to the timeline's end, with those before an agreeing report summed up.

    If the summary would change what an audit says of the episode, all are given as they were.
    """
    end = timeline.entries[-1].offset if timeline.entries else END_OF_TIME
    short = await _events(source, bound, focus.worker, timeline.agreed_at, end)
    if focus.episode is None or _verdict(focus.episode) in map(
        _verdict, Ledger().fold(short).rows(DRIFT)
    ):
        return short
    return await _events(source, bound, focus.worker, None, end)


def _verdict(episode: Episode) -> tuple[object, ...]:
    blamed = episode.event and (episode.event.type, episode.event.at)
    span = episode.first_seen, episode.last_seen, episode.resolved_at
    return episode.resource, episode.basis, span, episode.peak, episode.cause, episode.job, blamed


async def _events(
    source: Source, bound: ReplayBound, worker: str, start: int | None, end: int
) -> list[Event]:
    shard = Shard(partition_of(worker, source.partitions))
    kept: list[Event] = []
    async with aclosing(_walk(source, bound, worker, shard)) as events:
        async for offset, event, _ in events:
            if offset > end:
                break
            if offset == start:
                kept += _summary(worker, shard.pools[worker].worker, event.at)
            if (start is None or offset >= start) and worker in shard.pools:
                kept.append(event)
    return kept


def _summary(name: str, worker: Worker, at: Micros) -> Iterator[Event]:
    """Events that bring an unfrozen worker to this state."""
    if worker.declared_at != NEVER:
        yield WorkerDeclared(
            Micros(worker.declared_at), name, worker.capacity, worker.devices or None
        )
    if worker.status_at != NEVER:
        yield WorkerStatus(Micros(worker.status_at), name, worker.status)
    listed, usage = [], dict[str, dict[str, int]]()
    for job_id, job in worker.jobs.items():
        started_at = None if job.started_at == NEVER else Micros(job.started_at)
        listed.append(ListedJob(job_id, job.reserved, started_at, devices=job.devices))
        for resource, sample in job.samples.items():
            usage.setdefault(resource, {})[job_id] = sample
    yield Resync(at, name, False, tuple(listed))
    yield Rusage(at, name, usage)
