"""How to predict a mistake's effect, for those in `mistakes` that take more than one line.

Each predictor yields *variants*. A variant is a list of effects, any of which may have happened.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Final

from resledger.projections.drift.journal import Amounts, Entry, is_unmistakable
from resledger.projections.drift.scene import Move, Scene, point
from resledger.projections.drift.state import Effect
from resledger.projections.fold.arithmetic import minus, total
from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.fixed_point import is_measured, is_saturated, scale
from resledger.schemas.events import Basis

Variants = Iterable[list[Effect]]
Predictor = Callable[[Scene], Variants]

_RATIOS: Final = [
    ratio
    for power in (1, 2, 3)
    for pair in ((1000**power, 1024**power), (1024**power, 1), (1000**power, 1))
    for ratio in (pair, pair[::-1])
]


def negated(amounts: Amounts) -> Amounts:
    return {name: -n for name, n in amounts.items() if n}


def each(kinds: str, *formulas: Callable[[Move], Amounts]) -> Predictor:
    """A variant for each formula, with an effect for each move of these kinds."""

    wanted = kinds.split(", ")

    def predict(scene: Scene) -> Variants:
        moves = [move for move in scene.moves if move.kind in wanted]
        return [[Effect(one.event, one.job, formula(one)) for one in moves] for formula in formulas]

    return predict


def each_resync(*formulas: Callable[[Move], Amounts]) -> Predictor:
    """The same for the jobs that resyncs list: each resync alone, and all of them together."""

    def predict(scene: Scene) -> Iterator[list[Effect]]:
        for effects in each("listed", *formulas)(scene):
            alone = [list(some) for _, some in groupby(effects, lambda one: one.event)]
            yield from alone
            if len(alone) > 1:
                yield [Effect(effects[0].event, None, total(one.amounts for one in effects))]

    return predict


def on(basis: Basis, predict: Predictor) -> Predictor:
    return lambda scene: predict(scene) if scene.basis == basis else ()


def some_resources(kind: str) -> Predictor:
    """The move is left out in the resources that changed, and made in the others."""

    def predict(scene: Scene) -> Variants:
        def left_out(move: Move) -> Amounts:
            whole = {name: n for name, n in move.amounts.items() if name in scene.target}
            part = {name: -n for name, n in whole.items() if scene.target[name]}
            return part if len(part) < len(whole) else {}

        return () if all(scene.target.values()) else each(kind, left_out)(scene)

    return predict


def first_size(scene: Scene) -> Variants:
    def excess(move: Move) -> Amounts:
        release = scene.journal.released.get(move.job)
        return minus(move.before, release.first_size) if release and release.first_size else {}

    return each("end", excess)(scene)


def other_unit(scene: Scene) -> Iterator[list[Effect]]:
    changed = [name for name, amount in scene.target.items() if amount]
    for resource in changed if len(changed) == 1 else ():
        is_whole = scene.target[resource] % scale(resource) == 0
        for kinds in ("start",), ("end",), ("resize",), ("start", "end", "resize"):
            moves = [
                (one, one.amounts.get(resource, 0)) for one in scene.moves if one.kind in kinds
            ]
            for times, per in _RATIOS if moves else ():
                yield [
                    Effect(move.event, move.job, {resource: error})
                    for move, n in moves
                    if (error := _scaling_error(resource, n, times, per, is_whole))
                ]


def _scaling_error(resource: str, amount: int, times: int, per: int, is_whole: bool) -> int:
    """Zero if too little would be left to tell a wrong unit from an event that was left out."""
    unit = scale(resource) if is_whole and amount % scale(resource) == 0 else 1
    count = abs(amount) // unit
    scaled = count * times // per
    if not scaled or (scaled < 1000 and (count * times % per or unit < scale(resource))):
        return 0
    return (scaled - count) * unit * (1 if amount > 0 else -1)


def ticks_while_frozen(scene: Scene) -> Iterator[list[Effect]]:
    """Each sample adds its growth since the last, or since a resync set that to nothing."""
    frozen = [one for one in scene.entries if one.frozen and one.samples]
    if frozen and scene.basis == "charged":
        whole = [*scene.freeze_before(frozen[-1]), frozen[-1]]
        recent = [one for one in whole if not one.samples or one.offset >= frozen[0].offset]
        for entries in whole, recent:
            for forgets in True, False:
                effects, _ = _unguarded(entries, forgets)
                yield [one for one in effects if one.event and one.event.offset >= frozen[0].offset]
    yield from _samples_left_from_freeze(scene)


def _samples_left_from_freeze(scene: Scene) -> Iterator[list[Effect]]:
    """Such a scheduler still holds those samples after the thaw, until the next tick."""
    journal, jobs = scene.journal, scene.worker.jobs
    thaw = next((one for one in reversed(journal.entries) if one.jump is not None), None)
    if thaw is None or scene.basis != "charged" or scene.reading.frozen_since:
        return
    for forgets in True, False:
        effects, held = _unguarded(scene.freeze_before(thaw), forgets)
        residual = total(
            {resource: max(sample, job.reserved.get(resource, 0)) - job.charge().get(resource, 0)}
            for (name, resource), sample in held.items()
            if (job := jobs.get(name))
        )
        if effects:
            only = effects[0].job if len({one.job for one in effects}) == 1 else None
            yield [Effect(effects[0].event, only, scene.leaving(residual))]


def _unguarded(
    entries: list[Entry], forgets: bool
) -> tuple[list[Effect], dict[tuple[str, str], int]]:
    effects, held = [], dict[tuple[str, str], int]()
    for entry in entries:
        for change in entry.changes if forgets and entry.type == "resync" else ():
            sizes = change.after.charged if change.after else {}
            held.update({(change.job, resource): 0 for resource in sizes})
        for one in entry.samples:
            if one.reserved is not None and is_measured(one.resource, one.after):
                previous = held.get((one.job, one.resource), one.before)
                held[one.job, one.resource] = one.after
                if growth := max(one.reserved, one.after) - max(one.reserved, previous):
                    effects.append(Effect(point(entry), one.job, {one.resource: growth}))
    return effects, held


def sentinels(scene: Scene) -> Iterator[list[Effect]]:
    found = [
        (point(entry), sample)
        for entry in scene.entries
        for sample in entry.samples
        if sample.reserved is not None and not is_measured(sample.resource, sample.after)
    ]
    added = [Effect(event, one.job, {one.resource: one.after}) for event, one in found]
    saturated = [name for name in scene.target if is_saturated(name, scene.reading.reported[name])]
    if not saturated:
        yield added
        yield [Effect(at, one.job, {one.resource: one.after - one.before}) for at, one in found]
        return
    # The figure hides the amount, so any job's values that are large enough fit. Failing those,
    # all jobs' together, or a negative one: to an unsigned counter, that is the largest of all.
    resource, by_job = saturated[0], defaultdict(list)
    for one in added:
        by_job[one.job].append((one, one.amounts.get(resource, 0)))
    large = [
        some[0][0]
        for some in by_job.values()
        if sum(max(0, amount) for _, amount in some) >= scene.target[resource]
    ]
    positive = [one for one in added if one.amounts.get(resource, 0) > 0]
    if (
        positive
        and not large
        and sum(one.amounts[resource] for one in positive) >= scene.target[resource]
    ):
        large = [Effect(positive[0].event, None, {})]
    for one in large or [one for one in added if one.amounts.get(resource, 0) < 0]:
        yield [Effect(one.event, one.job, scene.target)]


def forgotten_usage(scene: Scene) -> Iterator[list[Effect]]:
    """It shows at once, or when the scheduler next sums its jobs, or when a tick adds it again."""
    if scene.basis != "charged":
        return
    yield from each_resync(lambda move: minus(move.reserved, move.before))(scene)
    resync, resampled = scene.journal.resync, scene.journal.resampled
    if resync is None:
        return
    event, listed = point(resync), [one for one in resync.changes if one.before and one.after]
    if resampled == NEVER or resampled > scene.reading.offset:
        jobs = {one.job: job for one in listed if (job := scene.worker.jobs.get(one.job))}
        over = {
            name: lost for name, job in jobs.items() if (lost := minus(job.reserved, job.charge()))
        }
        only = next(iter(over)) if len(over) == 1 else None
        yield [Effect(event, only, scene.leaving(total(over.values())))]
    elif resampled > scene.since:
        sizes = [(one.job, one.before) for one in listed if one.before]
        yield [Effect(event, job, minus(size.charged, size.reserved)) for job, size in sizes]


def reset_while_frozen(scene: Scene) -> Iterator[list[Effect]]:
    for entry, held in scene.figures if scene.basis == "charged" else ():
        if entry and entry.type == "round" and entry.frozen:
            changes = [
                one
                for frozen in scene.freeze_before(entry)
                if not frozen.repeat
                for one in frozen.changes
            ]
            summed = total(
                minus(
                    one.after.charged if one.after else {}, one.before.charged if one.before else {}
                )
                for one in changes
            )
            for residual in negated(held), summed:
                yield [Effect(point(entry), None, scene.leaving(residual))]
            return


def missed_thaw(scene: Scene) -> Variants:
    thaws = [one for one in scene.entries if one.jump and scene.basis == "charged"]
    return [[Effect(point(one), None, negated(one.jump or {}))] for one in thaws]


def falling(predict: Predictor) -> Predictor:
    return lambda scene: predict(scene) if max(scene.target.values()) <= 0 else ()


def whole_pool(residual: Callable[[Amounts], Amounts]) -> Predictor:
    """It can happen between any two events, and is put down only to one that is about the pool."""

    def predict(scene: Scene) -> Variants:
        effects: dict[str, Effect] = {}
        for entry, figure in scene.figures:
            event = point(entry) if entry and entry.type in _OF_THE_POOL else None
            if event or str(figure) not in effects:
                effects[str(figure)] = Effect(event, None, scene.leaving(residual(figure)))
        return [[one] for one in effects.values()]

    return predict


_OF_THE_POOL: Final = ("round", "resync", "worker_status")


def stuck(scene: Scene) -> Variants:
    (_, first), (_, last) = scene.figures[0], scene.figures[-1]
    return [[Effect(None, None, minus(first, last))]]


def freed_others(scene: Scene) -> Iterator[list[Effect]]:
    """Any drop comes after some event. So this needs a finish that stands alone, on a small worker
    that has hardly been seen to release rightly, or that has done this before.
    """
    finishes = [(one, left) for one, left in scene.figures if one and one.type == "job_finished"]
    new = scene.reports <= 20 and scene.journal.finishes <= 4 and len(scene.worker.jobs) <= 8
    alone = sum(bool(one.changes or one.samples) for one in scene.entries) == 1
    for entry, left in finishes if (new and alone) or "freed-others" in scene.last_causes else ():
        others = [_size(scene, name) for name in scene.worker.jobs]
        for change in entry.changes:
            for amounts in scene.leaving(negated(left)), *map(negated, others):
                yield [Effect(point(entry), change.job, amounts)]


def dropped_unasked(scene: Scene) -> Variants:
    """A running job's size is gone. Unless it is an odd one, any event nearby is likelier."""
    kinds = {move.kind for move in scene.moves} - {"sample"}
    if scene.reading.frozen_since or (kinds and not is_unmistakable(scene.target)):
        return ()
    beside_finish = "end" in kinds
    sizes = {name: negated(_size(scene, name)) for name in scene.worker.jobs}
    return [[Effect(None, None if beside_finish else name, size)] for name, size in sizes.items()]


def unknown_job(scene: Scene) -> Variants:
    """Its size is known only on its own worker, so any fall fits."""
    ends = [move for move in scene.moves if move.kind == "unknown end"]
    ends = [move for move in ends if move.job not in scene.worker.losses]
    fell = max(scene.target.values()) <= 0 and not any(scene.previous.values())
    return [[Effect(move.event, move.job, scene.target)] for move in ends if fell]


def _size(scene: Scene, name: str) -> Amounts:
    job = scene.worker.jobs[name]
    return job.charge() if scene.basis == "charged" else job.reserved
