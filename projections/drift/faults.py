"""Faults: episodes that are one mistake, seen in several resources or on two workers."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Final, NamedTuple

from msgspec.structs import replace

from resledger.projections.drift.episodes import Shared, share
from resledger.projections.drift.mistakes import HARMLESS, UNEXPLAINED, WRONG_WORKER
from resledger.projections.drift.timing import NEAR
from resledger.schemas.amounts import Amount
from resledger.schemas.events import Basis
from resledger.schemas.rows import Episode, Explanation, Step

_NEAR: Final = timedelta(microseconds=NEAR)
_MISSED: Final = ("missed-charge", "missed-release")
_MOST_RIVALS: Final = 256  # Among more steps of one size, a pair could be chance.

Amounts = dict[str, Amount]
Place = tuple[str, Basis, datetime]  # Of a report.


class FaultStep(NamedTuple):
    """A step, in all of its report's resources."""

    worker: str
    amounts: Amounts
    step: Step


class Fault(NamedTuple):
    episodes: list[Episode]
    steps: list[FaultStep]
    shared: Shared

    @property
    def workers(self) -> list[str]:
        return sorted({one.worker for one in self.episodes})

    @property
    def first_seen(self) -> datetime:
        return min(one.first_seen for one in self.episodes)

    @property
    def resolved_at(self) -> datetime | None:
        ends = [one.resolved_at for one in self.episodes]
        return None if None in ends else max(filter(None, ends))

    def moves(self) -> dict[tuple[str, str], list[str]]:
        """The jobs that moved while their charges stayed, by the workers from and to."""
        halves = [one for one in self.steps if one.step.cause == WRONG_WORKER and one.step.event]
        left: dict[tuple[str, ...], FaultStep] = {}
        moves: dict[tuple[str, str], list[str]] = defaultdict(list)
        for one in halves:
            first = left.pop(jobs := tuple(sorted(one.step.jobs)), None)
            if first is None:
                left[jobs] = one
            elif jobs and first.step.event != one.step.event:
                source, target = (first, one) if max(first.amounts.values()) > 0 else (one, first)
                moves[source.worker, target.worker] += jobs
        return moves

    def peaks(self, worker: str) -> Amounts:
        mine = [one for one in self.episodes if one.worker == worker]
        mine.sort(key=lambda one: (one.resource, abs(one.peak)))
        return {one.resource: one.peak for one in mine}


def group(episodes: Sequence[Episode]) -> list[Fault]:
    """Episodes that share a step are one fault. Each fault keeps the place of its first."""
    leaders, owners = list(range(len(episodes))), dict[object, int]()

    def leader(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = number = leaders[leaders[number]]
        return number

    for number, episode in enumerate(episodes):
        for link in _links(episode):
            first, second = sorted((leader(number), leader(owners.setdefault(link, number))))
            leaders[second] = first
    groups = defaultdict(list)
    for number, episode in enumerate(episodes):
        groups[leader(number)].append(episode)
    return [_fault(some) for some in groups.values()]


def _links(episode: Episode) -> Iterator[object]:
    for at in episode.first_seen, *(step.at for step in episode.steps):
        yield episode.worker, episode.basis, at, episode.cause == HARMLESS
    for step in episode.steps:
        if step.cause == WRONG_WORKER:
            for shared in filter(None, (step.event or step.suspects, step.jobs)):
                yield episode.kind, episode.basis, shared


def _fault(episodes: list[Episode]) -> Fault:
    steps = sorted(_whole_steps(episodes).values(), key=lambda one: (one.step.at, one.worker))
    harmful = episodes[0].cause != HARMLESS
    return Fault(episodes, steps, share([one.step for one in steps], harmful))


def _whole_steps(episodes: Sequence[Episode]) -> dict[Place, FaultStep]:
    whole: dict[Place, FaultStep] = {}
    for episode in sorted(episodes, key=lambda one: one.resource):
        for step in episode.steps:
            place = episode.worker, episode.basis, step.at
            _, amounts, other = whole.get(place) or (None, {}, step)
            both = other if step.cause == UNEXPLAINED else step
            if step.cause == other.cause:
                jobs = tuple(dict.fromkeys(other.jobs + step.jobs))
                suspects = dict.fromkeys(other.suspects + step.suspects)
                both = replace(
                    step,
                    jobs=jobs,
                    event=other.event or step.event,
                    suspects=tuple(job for job in suspects if job not in jobs),
                )
            whole[place] = FaultStep(
                episode.worker, {**amounts, episode.resource: step.amount}, both
            )
    return whole


def pair_workers(episodes: Sequence[Episode]) -> list[Episode]:
    """An event that one worker missed, while another moved by just its amount, went to that one.

    Each worker is judged alone, so this is for an audit, which sees them all. A job counts on a
    machine and on its counters at once, so only workers of one kind can be mistaken for each other.
    """
    blamed: dict[Place, Step] = {}
    for kind in {one.kind for one in episodes}:
        whole = _whole_steps([one for one in episodes if one.kind == kind])
        moved = _moved(whole)
        blamed |= moved | _strayed({at: one for at, one in whole.items() if at not in moved})
    return [_reblamed(one, blamed) for one in episodes]


def _moved(whole: dict[Place, FaultStep]) -> dict[Place, Step]:
    """A job left one worker for another, and neither counter followed. Each keeps its own event."""
    arrivals = defaultdict(list)
    for place, (_, amounts, step) in whole.items():
        if step.cause == "missed-charge" and step.jobs:
            arrivals[place[1], frozenset(step.jobs), _size(amounts, -1)].append(place)
    moved = {}
    for place, (_, amounts, step) in whole.items():
        fitting = arrivals[place[1], frozenset(step.jobs), _size(amounts, 1)]
        if step.cause != "missed-release" or len(fitting) > _MOST_RIVALS:
            continue
        for _, other in sorted((abs(one[2] - step.at), one) for one in fitting):
            if other[0] != place[0] and other not in moved and _overlap(step, whole[other].step):
                moved[place], moved[other] = step, whole[other].step
                break
    return moved


def _strayed(whole: dict[Place, FaultStep]) -> dict[Place, Step]:
    """Pairs that only their amounts and times make."""
    by_size = defaultdict(list)
    for place, one in whole.items():
        if one.step.cause != HARMLESS:
            by_size[place[1], _size(one.amounts, 1)].append(place)
    mirrors: dict[Place, set[Place]] = defaultdict(set)
    for place, (_, amounts, step) in whole.items():
        rivals = by_size.get((place[1], _size(amounts, -1)), [])
        for rival in rivals if step.cause in _MISSED and len(rivals) <= _MOST_RIVALS else ():
            other = whole[rival].step
            if rival[0] != place[0] and _overlap(step, other):
                mirrors[place].add(rival)
                mirrors[rival].add(place)
    times = sorted(at for _, _, at in whole)

    def is_no_chance(missed: Step, other: Step) -> bool:
        """Two mistakes on tasks of one size can meet, where many workers err."""
        first = min(one.since or one.at for one in (missed, other))
        steps = bisect_right(times, max(missed.at, other.at)) - bisect_right(times, first)
        return bool(missed.jobs) or not (other.jobs or other.suspects) or steps <= 2

    blamed: dict[Place, Step] = {}
    for place, (mirror, *more) in mirrors.items():
        missed = whole[place].step
        alone = not more and len(mirrors[mirror]) == 1
        if (
            missed.cause in _MISSED
            and alone
            and place not in blamed
            and is_no_chance(missed, whole[mirror].step)
        ):
            blamed[place] = blamed[mirror] = _either(missed, whole[mirror].step)
    return blamed


def _size(amounts: Amounts, sign: int) -> frozenset[tuple[str, int]]:
    """In thousandths, since each worker's figure has a residue of its own."""
    return frozenset((name, round(sign * by * 1000)) for name, by in amounts.items())


def _either(missed: Step, other: Step) -> Step:
    """If the other worker has a job of that size too, it may be that one which strayed."""
    if not (other.jobs or other.suspects):
        return missed
    suspects = missed.jobs + missed.suspects + other.jobs + other.suspects
    return replace(missed, jobs=(), event=None, suspects=suspects)


def _overlap(missed: Step, other: Step) -> bool:
    first, last = missed.since or missed.at, missed.at
    if missed.event:
        first = last = missed.event.at
    return (other.since or other.at) - _NEAR <= last and first <= other.at + _NEAR


def _reblamed(episode: Episode, blamed: dict[Place, Step]) -> Episode:
    found = [blamed.get((episode.worker, episode.basis, step.at)) for step in episode.steps]
    if not any(found):
        return episode
    steps = tuple(
        replace(missed, at=step.at, since=step.since, amount=step.amount, cause=WRONG_WORKER)
        if missed
        else step
        for step, missed in zip(episode.steps, found)
    )
    listed = tuple(
        Explanation(step.cause, job, step.event) for step in steps for job in step.jobs[:1]
    )
    shared = share(steps, harmful=True)._asdict()
    return replace(episode, steps=steps, explanations=listed, candidates=len(listed), **shared)
