"""Which mistakes account for a change in the difference, and whether that could be chance.

The only evidence is the amount, in all of a report's resources at once. Say it rose by 5 CPUs, and
between the two reports a (2 CPUs) and b (3) ended and c (5) started. Then `missed-release` fits,
with a and b certain, and `double-charge` fits with c. Nothing is certain in both, so no job is
named. Had the report also given memory, one of the two would almost surely have failed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, groupby
from math import gcd, log2
from operator import add, sub
from typing import Final, NamedTuple

from resledger.projections.drift.journal import Amounts, significant_bits
from resledger.projections.drift.mistakes import MISTAKES, RESET, Mistake
from resledger.projections.drift.residue import coarse
from resledger.projections.drift.scene import Scene
from resledger.projections.drift.state import Effect, Fit

Vector = tuple[int, ...]

KEPT_EFFECTS: Final = 100
_MOST_FOR_TRIPLES: Final = 40
_CHANCE_BITS: Final = 6  # An amount must be this much more exact than all the tries could hit.
_REPEATS: Final = 4
_STOCK_BITS: Final = 12
_FEW_JOBS: Final = 3  # A small amount names a job only among so few.


def explain(scenes: list[Scene], orderly: bool) -> list[Fit]:
    """A fit for each cause that accounts for any of the scenes."""

    def fits(mistakes: Iterable[Mistake]) -> list[Fit]:
        return [fit for one in mistakes if (fit := _fit(one, scenes, orderly))]

    common = fits(one for one in MISTAKES.values() if not one.rare)
    if decisive := [one for one in common if MISTAKES[one.cause].decisive]:
        return decisive
    # One reset is simpler than many mistakes, and may hide any in a counter that was already off.
    if common and (scenes[0].previous or any(len(one.certain) > 1 for one in common)):
        reset = fits([MISTAKES[RESET]])
        return [one for one in common if not (reset and MISTAKES[one.cause].like_reset)] + reset
    return common or fits(one for one in MISTAKES.values() if one.rare)


class _Way(NamedTuple):
    """One way for a mistake to account for a scene."""

    certain: list[Effect]
    possible: list[Effect]  # More than those where some of several equal effects are taken.
    whole: bool
    exact: bool
    stands_out: bool


def _fit(mistake: Mistake, scenes: list[Scene], orderly: bool) -> Fit | None:
    ways = [
        way
        for scene in scenes
        for variant in mistake.predict(scene)
        if scene.is_rounded or _may_reach(variant, scene.target)
        for way in _ways(mistake, scene, variant, orderly)
    ]
    if not ways:
        return None
    in_all = set.intersection(*({(one.event, one.job) for one in way.certain} for way in ways))
    certain = [one for one in ways[0].certain if (one.event, one.job) in in_all]
    possible = list({(one.event, one.job): one for way in ways for one in way.possible}.values())
    return Fit(
        mistake.cause,
        certain[:KEPT_EFFECTS],
        possible[:KEPT_EFFECTS],
        len(possible),
        exact=all(way.exact for way in ways),
        # With mistimed events, the true culprit may lie outside the scene.
        convincing=all(way.exact or (orderly and way.stands_out) for way in ways),
        whole=any(way.whole for way in ways) and possible[0].event is not None,
    )


def _may_reach(variant: list[Effect], target: Amounts) -> bool:
    """Most mistakes end here: all their effects are too small, or have no sum that divides so."""
    for name, wanted in target.items():
        if wanted:
            amounts: list[int] = [one.amounts.get(name, 0) for one in variant]
            reach = sum([abs(n) for n in amounts if (n > 0) == (wanted > 0)])
            if abs(wanted) > reach or wanted % gcd(*amounts):
                return False
    return True


def _ways(mistake: Mistake, scene: Scene, variant: list[Effect], orderly: bool) -> Iterator[_Way]:
    every = [tuple([one.amounts.get(name, 0) for name in scene.target]) for one in variant]
    effects = [one for one, vector in zip(variant, every) if any(vector)]
    vectors, target = list(filter(any, every)), tuple(scene.target.values())

    def key(vector: Vector) -> Vector:
        return tuple(map(coarse, scene.target, vector)) if scene.is_rounded else vector

    for counts in _subsets(effects, vectors, target, mistake.guard, key) if effects else ():
        alike = Counter(vectors)
        possible = [one for one, vector in zip(effects, vectors) if vector in counts]
        certain = [
            one for one, vector in zip(effects, vectors) if counts.get(vector) == alike[vector]
        ]
        whole, blamed = len(certain) == len(effects), certain or possible
        tries = 1 if whole else len(effects) ** min(len(counts), 3)
        # With mistimed events, a sum that needs any common size may be two steps taken as one.
        exact = not mistake.any_amount and _is_exact(scene, blamed if orderly else possible, tries)
        exact = exact or mistake.decisive
        stands_out = _stands_out(mistake, scene, blamed, whole)
        if (whole or mistake.guard) and len({one.job for one in blamed}) > mistake.most_jobs:
            certain = possible = [Effect(blamed[0].event, None, {})]
        yield _Way(certain, possible, whole, exact, stands_out)


def _subsets(
    effects: list[Effect],
    vectors: list[Vector],
    target: Vector,
    guard: bool,
    key: Callable[[Vector], Vector],
) -> Iterator[dict[Vector, int]]:
    """How many effects of each size add up to the target. Equal ones cannot be told apart.

    It tries them all, those of one event, a stretch of them, and any few sizes. Two sums are the
    same if they have the same `key`.
    """
    wanted = key(target)
    if key(_sum(vectors)) == wanted:
        yield Counter(vectors)
        if guard or len(vectors) == 1:
            return
    for _, group in groupby(zip(effects, vectors), lambda pair: pair[0].event):
        if (
            len(of_event := [vector for _, vector in group]) > (not guard)
            and key(_sum(of_event)) == wanted
        ):
            yield Counter(of_event)
    if guard:
        return
    multiples: dict[Vector, list[tuple[Vector, int]]] = defaultdict(list)
    parts: list[tuple[Vector, tuple[Vector, int]]] = []  # Each sum, with one way to make it.
    for vector, count in Counter(vectors).items():
        for times in range(1, count + 1):
            multiple = tuple([times * n for n in vector])
            if not (ways := multiples[key(multiple)]):
                parts.append((multiple, (vector, times)))
            ways.append((vector, times))
    found = [[one] for one in multiples.get(wanted, ())]
    for number, (first_sum, first) in enumerate(parts):
        rest = tuple(map(sub, target, first_sum))
        found += [[first, last] for last in multiples.get(key(rest), ())]
        for second_sum, second in parts[number + 1 :] if len(parts) <= _MOST_FOR_TRIPLES else ():
            for last in multiples.get(key(tuple(map(sub, rest, second_sum))), ()):
                found.append([first, second, last])
    unique = {frozenset(some) for some in found if len(dict(some)) == len(some)}
    yield from map(dict, sorted(map(sorted, unique))[:KEPT_EFFECTS])
    running = list(
        accumulate(vectors, lambda a, b: tuple(map(add, a, b)), initial=(0,) * len(target))
    )
    ends = {key(vector): place for place, vector in enumerate(running)}
    for start, before in enumerate(running if not unique else ()):
        if (end := ends.get(key(tuple(map(add, before, target))), 0)) > start:
            yield Counter(vectors[start:end])
            return


def _sum(vectors: list[Vector]) -> Vector:
    return tuple(map(sum, zip(*vectors)))


def _is_exact(scene: Scene, blamed: list[Effect], tries: int) -> bool:
    enough = significant_bits(scene.target) >= log2(tries) + _CHANCE_BITS
    return enough and not _is_stock_size(scene) and not _have_twins(scene, blamed)


def _stands_out(mistake: Mistake, scene: Scene, blamed: list[Effect], whole: bool) -> bool:
    kinds = {"start", "end", "resize", "frozen"}
    jobs = {one.job for one in scene.moves if one.kind in kinds} | {one.job for one in blamed}
    if any(one.event and one.event.type == "resync" for one in blamed):
        jobs |= {one.job for one in scene.moves if one.kind == "listed"}
    jobs.discard(None)
    if whole and not mistake.loose and (len(blamed) >= _FEW_JOBS or blamed[0].job is None):
        return True
    if scene.reading.in_order and len(jobs) == 1 and blamed[0].event and not mistake.loose:
        return True
    if _is_stock_size(scene):
        return False
    if _have_twins(scene, blamed):  # With no event of its own, it is no likelier than they are.
        return len(jobs) <= 1 and blamed[0].event is not None
    return len(jobs) <= (1 if mistake.loose else _FEW_JOBS)


def _is_stock_size(scene: Scene) -> bool:
    """Where sizes repeat, a round amount could as well be a job's that is not in sight."""
    sizes = [frozenset(one.size.reserved.items()) for one in scene.journal.released.values()]
    return len(sizes) - len(set(sizes)) >= _REPEATS and significant_bits(scene.target) < _STOCK_BITS


def _have_twins(scene: Scene, blamed: list[Effect]) -> bool:
    """Whether any has the size of another job. An amount that many share is not rare."""
    names = {one.job for one in blamed}
    sizes = {one.job: one.reserved for one in scene.moves if one.kind != "sample"}
    for one in blamed:
        if one.event is None and one.job is not None and one.job in scene.worker.jobs:
            sizes[one.job] = scene.worker.jobs[one.job].reserved
    theirs = [size for name, size in sizes.items() if name in names]
    if len({frozenset(size.items()) for size in theirs}) < len(theirs):
        return True
    sizes |= {name: job.reserved for name, job in scene.worker.jobs.items()}
    sizes |= {name: one.size.reserved for name, one in scene.journal.released.items()}
    return any(size in theirs for name, size in sizes.items() if name not in names)
