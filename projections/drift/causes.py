"""Which mishandled events account for a run of differences.

The only evidence is the amount. An explanation is one event, every event of a kind, or some of
them: a stretch, several alike, or any two. It must account for all the report's resources at once.
Only if none does, one event or every event of a kind may account for this resource alone.

A scheduler that lags looks just like one that missed its last events. So an explanation must also
*last*: the difference that it predicts must stand until a report that lag cannot account for.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, combinations, groupby
from operator import add, sub
from typing import Final, NamedTuple

from resledger.projections.drift.evidence import Clue, Reading, Suspect, Trail
from resledger.projections.fold.arithmetic import minus
from resledger.schemas.events import Basis
from resledger.schemas.rows import Cause

Vector = tuple[int, ...]

_OPPOSITES: Final[Mapping[Cause, Cause]] = {
    "double-charge": "missed-charge",
    "missed-release": "double-release",
}
# A guard is missing for every tick or for none. The last tick alone would always fit as well.
_GUARDS: Final = ("tick-while-frozen", "sentinel-charged")
# These say what the difference is, not how it moved, so doing one again changes nothing.
_IDEMPOTENT: Final = ("reset-while-frozen", "usage-reset-by-resync", "awaiting-rebuild")


class Case(NamedTuple):
    resource: str
    basis: Basis
    trail: Trail
    earlier: int  # The offset of the report before `before`.
    before: Reading  # The last report before the run.
    readings: Sequence[Reading]
    may_lag: bool  # This scheduler has been seen to lag.


class _Search(NamedTuple):
    resources: tuple[str, ...]
    partial: bool


class _Move(NamedTuple):
    vector: Vector
    clue: Clue


def explain(case: Case) -> list[Suspect]:
    readings = case.readings
    confirming = next((n for n, one in enumerate(readings) if one.beyond_lag), len(readings) - 1)
    if saturated := next((one for one in readings[: confirming + 1] if one.saturated), None):
        return _sentinels(case, saturated)
    joint = _Search(tuple(readings[0].differences), partial=True)
    alone = _Search((case.resource,), partial=False)
    for search in (joint,) if case.may_lag else (joint, alone):
        suspects: set[Suspect] = set()
        for first in range(confirming + 1):
            # One figure in one report is not enough, unless nothing before it needs excusing.
            lone = (
                first == confirming
                and len(search.resources) == 1
                and (first > 0 or search is alone)
            )
            if (last := confirming + lone) == len(readings):
                continue
            found = _fitting(case, search, first)
            lasting = {
                c for c in {one.cause for one in found} if _lasts(case, search, c, first, last)
            }
            suspects.update(one for one in found if one.cause in lasting)
            if suspects and search is joint and not case.may_lag:
                break
        if suspects:
            return sorted(suspects, key=lambda one: (one.offset, one.cause, one.job or ""))
    return []


def _sentinels(case: Case, reading: Reading) -> list[Suspect]:
    """A saturated figure hides the amount, so any job's sentinels that are large enough fit."""
    moves = _moves(case, (case.resource,), case.before.offset, reading.offset)["sentinel-charged"]
    series = [move for move in moves if move.clue.adds_up]
    by_job = defaultdict(list)
    for move in series:
        by_job[move.clue.job].append(move)
    large = [[move for move in some if move.vector[0] > 0] for some in (*by_job.values(), series)]
    *single, together = (
        some if _sum(some) >= (reading.differences[case.resource],) else [] for some in large
    )
    # Failing those, a null or negative one: to an unsigned counter, it is the largest of all.
    unsigned = ([move for move in some if move.vector[0] < 0] for some in by_job.values())
    fitting = [*filter(None, single)] or [*filter(None, [together])] or [*filter(None, unsigned)]
    return [_suspect("sentinel-charged", some) for some in fitting]


def _fitting(case: Case, search: _Search, number: int) -> list[Suspect]:
    """What accounts for the difference at one of the run's reports."""
    reading, before = case.readings[number], case.before
    targets = [(before.offset, minus(reading.differences, before.differences))]
    if before.differences.get(case.resource):
        # The difference before may have been lag, or been wiped by a rebuild since.
        targets.append((case.earlier, reading.differences))
    return [
        suspect
        for after, target in targets
        for suspect in _accounting_for(case, search, target, after, reading.offset)
    ]


def _lasts(case: Case, search: _Search, cause: Cause, first: int, last: int) -> bool:
    """Whether the difference then stood, but for a thaw or more mistakes of the same kind."""
    for before, reading in zip(case.readings[first:last], case.readings[first + 1 :], strict=False):
        step = minus(reading.differences, before.differences)
        if any(step.get(resource) for resource in search.resources):
            window = before.offset, reading.offset
            thawed = any(clue.cause == "awaiting-rebuild" for clue in case.trail.between(*window))
            if thawed and not case.may_lag:
                continue
            more = _accounting_for(case, search._replace(partial=True), step, *window)
            if cause in _IDEMPOTENT:
                more += _accounting_for(case, search, reading.differences, *window)
            if all(suspect.cause != cause for suspect in more):
                return False
    return True


def _accounting_for(
    case: Case, search: _Search, difference: Mapping[str, int], after: int, until: int
) -> list[Suspect]:
    target = tuple(difference.get(resource, 0) for resource in search.resources)
    if not any(target):
        return []
    return [
        suspect
        for cause, moves in _moves(case, search.resources, after, until).items()
        for suspect in _of_one_cause(cause, moves, target, search.partial)
    ]


def _moves(
    case: Case, resources: Sequence[str], after: int, until: int
) -> dict[Cause, list[_Move]]:
    moves: dict[Cause, list[_Move]] = defaultdict(list)
    for clue in case.trail.between(after, until):
        move = _move_on(case.basis, clue)
        vector = tuple(move.get(resource, 0) for resource in resources)
        if any(vector):
            moves[clue.cause].append(_Move(vector, clue))
            if clue.adds_up and clue.cause in _OPPOSITES:
                moves[_OPPOSITES[clue.cause]].append(_Move(tuple(-n for n in vector), clue))
    if case.basis == "distinct":  # A device that counts once cannot be charged or freed twice.
        moves["double-charge"] = moves["double-release"] = []
    return moves


def _move_on(basis: Basis, clue: Clue) -> Mapping[str, int]:
    if clue.cause == "shared-release":
        return clue.move if basis == "distinct" else {}
    return clue.move if basis == "charged" else clue.move_reserved or {}


def _of_one_cause(cause: Cause, moves: list[_Move], target: Vector, partial: bool) -> list[Suspect]:
    suspects = []
    series = [move for move in moves if move.clue.adds_up]
    types = sorted({move.clue.type for move in series})
    for count in range(1, len(types) + 1):  # Each type of event has a code path of its own.
        for chosen in combinations(types, count):
            some = [move for move in series if move.clue.type in chosen]
            if _sum(some) == target:
                suspects.append(_suspect(cause, some))
    if suspects and cause in _GUARDS:
        return suspects
    suspects += [_suspect(cause, [move]) for move in moves if move.vector == target]
    if cause in _IDEMPOTENT:
        return list({suspect.job: suspect for suspect in reversed(suspects)}.values())
    for adds_up in True, False:
        alike = (move for move in moves if move.clue.adds_up == adds_up)
        for _, group in groupby(alike, lambda move: move.clue.offset):
            if _sum(of_one_event := list(group)) == target:
                suspects.append(_suspect(cause, of_one_event))
    return [*suspects, *_some(cause, series, target)] if partial else suspects


def _some(cause: Cause, series: list[_Move], target: Vector) -> Iterator[Suspect]:
    places: dict[Vector, list[int]] = defaultdict(list)
    for place, move in enumerate(series):
        places[move.vector].append(place)
    sums = list(accumulate((move.vector for move in series), _plus, initial=(0,) * len(target)))
    last_with_sum = {vector: place for place, vector in enumerate(sums)}
    for place, move in enumerate(series):
        begins_stretch = last_with_sum.get(_plus(sums[place], target), 0) > place
        begins_pair = places.get(tuple(map(sub, target, move.vector)), [0])[-1] > place
        alike, times = places[move.vector], _times(target, move.vector)
        if begins_stretch or begins_pair or (1 < times <= len(alike) and place <= alike[-times]):
            yield _suspect(cause, [move])


def _times(target: Vector, part: Vector) -> int:
    """How many of `part` make up `target`, or 0 if no number does."""
    times = next(whole // one for whole, one in zip(target, part, strict=True) if one)
    return times if tuple(times * one for one in part) == target else 0


def _plus(one: Vector, other: Vector) -> Vector:
    return tuple(map(add, one, other))


def _sum(moves: Iterable[_Move]) -> Vector:
    return tuple(map(sum, zip(*(move.vector for move in moves), strict=True)))


def _suspect(cause: Cause, moves: Sequence[_Move]) -> Suspect:
    first = moves[0].clue
    jobs = {move.clue.job for move in moves if move.clue.offset == first.offset}
    return Suspect(cause, first.job if len(jobs) == 1 else None, first.type, first.at, first.offset)
