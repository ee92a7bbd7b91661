"""One worker's timeline, event by event."""

import re
from collections import deque
from collections.abc import Callable
from datetime import datetime
from typing import Final, NamedTuple

from msgspec import Struct

from resledger.projections.fold.fixed_point import exact_all
from resledger.projections.fold.rules import Refusal
from resledger.projections.shard.shard import Shard
from resledger.schemas.amounts import Amount, difference
from resledger.schemas.events import (
    TYPE_NAMES,
    Basis,
    Event,
    PoolReported,
    Resync,
    Round,
    Rusage,
    Status,
    WorkerEvent,
    WorkerStatus,
)
from resledger.schemas.partitioning import partition_of
from resledger.schemas.rows import Episode, EventRef
from resledger.schemas.times import as_datetime, micros
from resledger.streams.replay.reader import LogSource, Source
from resledger.streams.replay.replay import ReplayBound, StopReplay, each_event, replay
from resledger.streams.replay.seek import restore_shards

_SEEKS: Final = 4


class Focus(NamedTuple):
    """What to show: an episode, else a job's life, else the events around a time or the end."""

    worker: str
    episode: Episode | None = None
    job: str | None = None
    around: int | None = None
    context: int = 10  # Events to show on each side.
    fold_rounds: bool = False  # Then a run of rounds is one entry, and counts as one event.
    most: int | None = None  # Entries.
    to_export: bool = False


class TimelineEntry(Struct):
    """An event, and the worker as it left it."""

    offset: int
    at: datetime
    type: str
    event: WorkerEvent | Round
    status: Status
    in_use: dict[str, Amount]
    ledger: dict[str, Amount]  # On the basis of this report, or else of the episode.
    reported: dict[str, Amount] | None
    basis: Basis | None
    refused: str | None
    culprit: bool


class Timeline(NamedTuple):
    entries: list[TimelineEntry]
    agreed_at: int | None  # The offset of the last agreeing report before them, on no freeze.
    folded: dict[int, tuple[int, TimelineEntry]]  # By a run's first offset: its length, and last.
    is_cut_short: bool


Visitor = Callable[[Shard, int, WorkerEvent | Round, Refusal], None]


async def walk(
    source: Source, bound: ReplayBound, worker: str, visit: Visitor, start: Shard | None = None
) -> None:
    """Fold one worker's events and the rounds, and show the shard to `visit` after each."""
    shard = start or Shard(partition_of(worker, source.partitions))
    if start and isinstance(source, LogSource):
        source = source.only([shard.partition], {shard.partition: shard.offset})

    def apply(partition: int, offset: int, event: Event) -> None:
        if partition == shard.partition and isinstance(event, WorkerEvent | Round):
            visit(shard, offset, event, shard.apply(offset, event))

    await replay(source, each_event(apply), bound, [worker])


async def saved_shard(
    source: Source, bound: ReplayBound, worker: str, at: int | None, offset: int | None = None
) -> Shard | None:
    """That worker alone, as last saved by this time, or by an offset."""
    if not isinstance(source, LogSource) or bound.stops:
        return None
    partition = partition_of(worker, source.partitions)
    at = min((one for one in (at, bound.at) if one is not None), default=None)
    stops = {} if offset is None else {partition: offset}
    shard = (await restore_shards(source.only([partition]), at, stops)).get(partition)
    if shard is None or (at is not None and shard.latest_at > at):
        return None
    for other in shard.pools.keys() - {worker}:
        del shard.pools[other], shard.rebuild.workers[other], shard.drift.watches[other]
    return shard


async def job_with_alias(source: Source, bound: ReplayBound, worker: str, alias: str) -> str:
    """The id of the job that users know by that name, or else the name itself."""
    found = alias
    if not re.search(r"[_+]", alias):
        return found

    def look(partition: int, offset: int, event: Event) -> None:
        nonlocal found
        for one in getattr(event, "jobs", [event]):
            if getattr(one, "alias", None) == alias:
                found = one.job
                raise StopReplay

    await replay(source, each_event(look), bound, [worker])
    return found


async def read_timeline(source: Source, bound: ReplayBound, focus: Focus) -> Timeline:
    """From a saved state, if there is one far enough before it to give the same."""
    before, offset = focus.around, None
    if episode := focus.episode:
        before = micros(min([episode.first_seen, *(one.at for one in _suspects(episode))]))
    for _ in range(0 if before is None and focus.job else _SEEKS):
        at = None if before is None else before - 1
        if not (start := await saved_shard(source, bound, focus.worker, at, offset)):
            break
        offset = start.offset - 1
        timeline, has_lead = await _read_from(source, bound, focus, start)
        if has_lead and (timeline.agreed_at is not None or not focus.to_export):
            return timeline
    return (await _read_from(source, bound, focus, None))[0]


async def _read_from(
    source: Source, bound: ReplayBound, focus: Focus, start: Shard | None
) -> tuple[Timeline, bool]:
    """And whether more events came before the focus than it shows."""
    episode = focus.episode
    blamed = [episode.event, *(step.event for step in episode.steps)] if episode else []
    culprits = {event.offset for event in blamed if event}
    basis: Basis = episode.basis if episode else "charged"
    lead: deque[TimelineEntry] = deque(maxlen=focus.context)
    entries: list[TimelineEntry] = []
    begun, has_lead = False, not focus.context
    saved = start and start.pools.get(focus.worker)
    running = bool(saved and focus.job in saved.worker.jobs)
    following: int | None = None
    agreed_at: int | None = None
    folded: dict[int, tuple[int, TimelineEntry]] = {}

    def visit(shard: Shard, offset: int, event: WorkerEvent | Round, refusal: Refusal) -> None:
        nonlocal begun, following, agreed_at, running, has_lead
        if not (pool := shard.pools.get(focus.worker)):
            return
        report = event if isinstance(event, PoolReported) and not refusal else None
        entry = TimelineEntry(
            offset=offset,
            at=as_datetime(event.at),
            type=TYPE_NAMES[type(event)],
            event=event,
            status=pool.worker.status,
            in_use=exact_all(pool.in_use),
            ledger=exact_all(pool.figures(report.basis if report else basis)),
            reported=dict(report.in_use) if report else None,
            basis=report.basis if report else None,
            refused=refusal,
            culprit=offset in culprits,
        )
        named = focus.job is not None and _names(event, focus.job)
        was_running, running = running, focus.job in pool.worker.jobs
        begun = begun or _begins(focus, entry, named)
        if not begun and report and not pool.worker.frozen and _agrees(entry):
            agreed_at = offset
        general = isinstance(event, WorkerStatus | PoolReported) and (running or episode)
        shown = entries if begun else lead
        if focus.fold_rounds and shown and _is_idle(shown[-1]) and _is_idle(entry):
            first = shown[-1].offset
            folded[first] = folded.get(first, (1,))[0] + 1, entry
        elif focus.job is None or named or general or running != was_running:
            if not begun and lead and len(lead) == lead.maxlen:
                folded.pop(lead[0].offset, None)
                has_lead = True
            shown.append(entry)
            following = None if following is None else following - 1
        if begun and following is None and _ends(focus, entry):
            following = focus.context
        if following == 0 or len(entries) == focus.most:
            raise StopReplay

    await walk(source, bound, focus.worker, visit, start)
    return Timeline([*lead, *entries], agreed_at, folded, len(entries) == focus.most), has_lead


def _suspects(episode: Episode) -> list[EventRef]:
    events = [one.event for one in episode.explanations]
    events += [event for step in episode.steps[:1] for event in (step.event, *step.window)]
    return [event for event in events if event]


def _is_idle(entry: TimelineEntry) -> bool:
    return isinstance(entry.event, Round) and not entry.culprit


def _begins(focus: Focus, entry: TimelineEntry, names_the_job: bool) -> bool:
    if episode := focus.episode:
        suspected = any(event.offset == entry.offset for event in _suspects(episode))
        return suspected or (entry.basis == episode.basis and entry.at == episode.first_seen)
    if focus.around is not None:
        return entry.event.at >= focus.around
    return names_the_job


def _ends(focus: Focus, entry: TimelineEntry) -> bool:
    if episode := focus.episode:
        is_removal = episode.worker_removed and isinstance(entry.event, WorkerStatus)
        return (is_removal or entry.basis == episode.basis) and entry.at == episode.resolved_at
    return focus.around is not None


def _names(event: Event, job: str) -> bool:
    if isinstance(event, Rusage):
        return any(job in samples for samples in event.usage.values())
    if isinstance(event, Resync):
        return any(listed.job == job for listed in event.jobs)
    return getattr(event, "job", None) == job


def _agrees(entry: TimelineEntry) -> bool:
    reported = (entry.reported or {}).items()
    return not any(difference(told, entry.ledger.get(name, 0)) for name, told in reported)
