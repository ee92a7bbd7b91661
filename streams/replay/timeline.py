"""One worker's story, event by event, and a small log that reproduces part of it."""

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
from resledger.streams.replay.replay import Cut, read_until


class Focus(NamedTuple):
    """What to tell: an episode, else a job's life, else the events around a time or the end."""

    worker: str
    episode: Episode | None = None
    job: str | None = None
    around: int | None = None
    context: int = 10  # Events to show on each side.


class Step(Struct):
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


class Story(NamedTuple):
    steps: list[Step]
    calm_at: int | None  # The offset of the last agreeing report before them, on no freeze.


async def _walk(
    source: Source, cut: Cut, worker: str, shard: Shard
) -> AsyncGenerator[tuple[int, WorkerEvent | Round, str | None], None]:
    async with aclosing(read_until(source, cut, [worker])) as batches:
        async for batch in batches:
            for offset, event in batch.events if batch.partition == shard.partition else ():
                if isinstance(event, WorkerEvent | Round):
                    yield offset, event, shard.apply(offset, event)


async def tell(source: Source, cut: Cut, focus: Focus) -> Story:
    shard = Shard(partition_of(focus.worker, source.partitions))
    episode = focus.episode
    culprit = episode.event.offset if episode and episode.event else None
    basis: Basis = episode.basis if episode else "charged"
    lead: deque[Step] = deque(maxlen=focus.context)
    steps: list[Step] = []
    begun, following, calm_at, running = False, None, None, False
    async with aclosing(_walk(source, cut, focus.worker, shard)) as events:
        async for offset, event, refusal in events:
            if not (pool := shard.pools.get(focus.worker)):
                continue
            report = event if isinstance(event, PoolReported) and not refusal else None
            step = Step(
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
            begun = begun or _begins(focus, step, named)
            if not begun and report and not pool.worker.frozen and _agrees(step):
                calm_at = offset
            general = isinstance(event, WorkerStatus | PoolReported) and (running or episode)
            if focus.job is None or named or general or running != was_running:
                (steps if begun else lead).append(step)
                following = None if following is None else following - 1
            if begun and following is None and _ends(focus, step):
                following = focus.context
            if following == 0:
                break
    return Story([*lead, *steps], calm_at)


def _begins(focus: Focus, step: Step, names_the_job: bool) -> bool:
    if episode := focus.episode:
        suspected = any(
            one.event and one.event.offset == step.offset for one in episode.explanations
        )
        return suspected or (step.basis == episode.basis and step.at == episode.first_seen)
    if focus.around is not None:
        return step.event.at >= focus.around
    return names_the_job


def _ends(focus: Focus, step: Step) -> bool:
    if episode := focus.episode:
        return step.basis == episode.basis and step.at == episode.resolved_at
    return focus.around is not None


def _names(event: Event, job: str) -> bool:
    if isinstance(event, Rusage):
        return any(job in samples for samples in event.usage.values())
    if isinstance(event, Resync):
        return any(listed.job == job for listed in event.jobs)
    return getattr(event, "job", None) == job


def _agrees(step: Step) -> bool:
    return all(told == step.ledger.get(name, 0) for name, told in (step.reported or {}).items())


async def reproduce(source: Source, cut: Cut, focus: Focus, story: Story) -> list[Event]:
    """The worker's events up to the story's end, with those before a calm moment summed up.

    If the summary would change what an audit says of the episode, all are given as they were.
    """
    end = story.steps[-1].offset if story.steps else END_OF_TIME
    short = await _events(source, cut, focus.worker, story.calm_at, end)
    if focus.episode is None or _verdict(focus.episode) in map(
        _verdict, Ledger().fold(short).rows(DRIFT)
    ):
        return short
    return await _events(source, cut, focus.worker, None, end)


def _verdict(episode: Episode) -> tuple[object, ...]:
    blamed = episode.event and (episode.event.type, episode.event.at)
    span = episode.first_seen, episode.last_seen, episode.resolved_at
    return episode.resource, episode.basis, span, episode.peak, episode.cause, episode.job, blamed


async def _events(
    source: Source, cut: Cut, worker: str, start: int | None, end: int
) -> list[Event]:
    shard = Shard(partition_of(worker, source.partitions))
    kept: list[Event] = []
    async with aclosing(_walk(source, cut, worker, shard)) as events:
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
