"""A run as the row that users see: its steps, and what those share."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Final, NamedTuple

from msgspec.structs import replace

from resledger.projections.drift.mistakes import HARMLESS, MISTAKES, SEVERAL, UNEXPLAINED
from resledger.projections.drift.removal import ended_by_removal
from resledger.projections.drift.residue import is_residue
from resledger.projections.drift.state import (
    Change,
    Comparison,
    Effect,
    EventPoint,
    Fit,
    Run,
    Series,
)
from resledger.projections.drift.timing import APART, NEAR
from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.fixed_point import exact
from resledger.schemas.rows import Cause, Episode, EventRef, Explanation, Step
from resledger.schemas.times import as_datetime

_LISTED_EXPLANATIONS: Final = 10
_STEPS_FOR_A_RULE: Final = 3
_LATE: Final = {one.if_undone for one in MISTAKES.values()}


class Shared(NamedTuple):
    cause: Cause
    job: str | None
    event: EventRef | None


def episode_row(
    worker: str,
    partition: int,
    series: Series,
    run: Run,
    state: Comparison,
    resolved_at: int | None,
) -> Episode:
    mine = [
        one
        for one in state.changes
        if one.basis == series.basis
        and run.first_seen <= one.at <= run.last_seen
        and one.amounts.get(series.resource)
    ]
    shown = [_shown(one) for one in mine]
    causes = {fit.cause for some in shown for fit in some[:1]}
    late = bool(causes & _LATE) or any(one.undone for one in mine)
    doubtful = state.timing.lag or late or not all(shown) or len(causes) > 1
    for number, change in enumerate(mine):
        # Where all the steps fit one cause, each is borne out by the next.
        if doubtful or (change is mine[-1] and change.seen_until == NEVER):
            shown[number] = _past_lag(shown[number], change, mine[number - 1] if number else None)
    fits = _by_rule(shown, orderly=not any(one.near for one in mine))
    steps = tuple(_step(one, some, series.resource, partition) for one, some in zip(mine, fits))
    listed = (
        Explanation(fit.cause, effect.job, _ref(effect.event, partition))
        for some in fits
        for fit in some
        for effect in fit.possible
    )
    removed_at = ended_by_removal(state, run, resolved_at)
    resolved_at = resolved_at if removed_at is None else removed_at
    return Episode(
        worker,
        series.resource,
        series.basis,
        as_datetime(run.first_seen),
        as_datetime(run.last_seen),
        None if resolved_at is None else as_datetime(resolved_at),
        exact(series.resource, run.peak),
        run.reports,
        *share(steps, run.is_drift),
        sum(fit.count for some in fits for fit in some),
        tuple(islice(listed, _LISTED_EXPLANATIONS)),
        steps,
        state.kind,
        removed_at is not None,
    )


def share(steps: Sequence[Step], harmful: bool) -> Shared:
    """Whether it is `harmful` is the run's verdict, which its steps cannot overrule."""
    shared = _share(steps)
    if (shared.cause == HARMLESS) == harmful:
        return Shared(UNEXPLAINED if harmful else HARMLESS, None, None)
    return shared


def _share(steps: Sequence[Step]) -> Shared:
    """A cause stands for the episode if it is the only one found, and explains most steps."""
    steps = [one for one in steps if one.cause != HARMLESS] or steps
    causes = Counter(one.cause for one in steps if one.cause != UNEXPLAINED)
    for cause in list(causes):  # The latest of a series of late events may be still to come.
        if (late := MISTAKES[cause].if_undone) and late in causes:
            causes[late] += causes.pop(cause)
    named = {one.jobs for one in steps}
    job = steps[0].jobs[0] if len(named) == 1 and len(steps[0].jobs) == 1 else None
    events = {one.event for one in steps}
    event = steps[0].event if len(events) == 1 else None
    if 2 * causes.total() <= len(steps):
        return Shared(UNEXPLAINED, job, event)
    if len(causes) > 1:
        return Shared(SEVERAL, job, event)
    (cause,) = causes
    return Shared(cause, job, steps[0].event if MISTAKES[cause].guard else event)


def _shown(change: Change) -> list[Fit]:
    if change.harmless:
        thaw = [Effect(one, None, {}) for one in change.window]
        return [Fit(HARMLESS, thaw, thaw, 1, True, True, True)]
    sure = change.confirmed or change.likely
    return (
        change.fits if sure or not any(MISTAKES[one.cause].like_lag for one in change.fits) else []
    )


def _past_lag(fits: list[Fit], change: Change, previous: Change | None) -> list[Fit]:
    """An event that is close to a report may be only late. It is blamed if the residual stood."""
    if change.harmless or change.lag_free:
        return fits
    # The reports whose residuals may have been blurred.
    unsure = [one.at for one in (change, previous) if one and one.seen_until - one.at < APART]
    if (change.undone and change.at in unsure) or any(one.cause in _LATE for one in fits):
        unsure.append(change.since.at)
    if change.near and not (previous and previous.fits):  # Then what it moved from is a guess.
        unsure.append(previous.at if previous else change.since.at)

    def is_close(effect: Effect) -> bool:
        if change.at in unsure and (effect.event is None or effect.job in change.overtaken):
            return True
        return effect.event is not None and (
            any(abs(effect.event.at - at) <= max(NEAR, change.near) for at in unsure)
            or (change.near > 0 and effect.event.at > change.at)
        )

    def may_be_lag(fit: Fit) -> bool:
        mistake = MISTAKES[fit.cause]
        return (mistake.like_lag or not mistake.guard) and any(map(is_close, fit.possible))

    return [replace(one, convincing=False, exact=False) if may_be_lag(one) else one for one in fits]


def _by_rule(fits: list[list[Fit]], orderly: bool) -> list[list[Fit]]:
    """One cause that accounts for many steps is far stronger evidence than any one fit.

    Conversely, where most steps fit nothing, those that do are likely to be chance.
    """
    explained = [some for some in fits if some and some[0].cause != HARMLESS]
    if 2 * sum(not some for some in fits) > len(fits):
        return [[one for one in some if one.exact] for some in fits]
    if not all(fits):
        fits = [[replace(one, convincing=one.exact) for one in some] for some in fits]
    common = set.intersection(*({one.cause for one in some} for some in explained or [[]]))
    if len(common) != 1 or len(explained) < 2:
        return fits
    narrowed = [[one for one in some if one.cause in common] or some for some in fits]
    always = orderly and len(explained) >= _STEPS_FOR_A_RULE
    always = always and all(some[0].whole for some in narrowed if some)
    return [
        [replace(one, convincing=always or (one.convincing and len(some) == 1)) for one in rule]
        for some, rule in zip(fits, narrowed)
    ]


def _step(change: Change, fits: list[Fit], resource: str, partition: int) -> Step:
    cause = fits[0].cause if len(fits) == 1 else UNEXPLAINED
    if change.undone and cause != UNEXPLAINED:
        cause = MISTAKES[cause].if_undone or cause
    blamed = [_blamed(fit, resource) for fit in fits]
    first = blamed[0] if blamed else []
    jobs = [one.job for one in first if all(one.job in [e.job for e in some] for some in blamed)]
    events = {some[0].event if some else None for some in blamed}
    suspects = dict.fromkeys(
        one.job for fit in fits for one in fit.possible if one.amounts.get(resource)
    )
    return Step(
        as_datetime(change.at),
        exact(resource, _as_meant(resource, change.amounts[resource], fits)),
        cause,
        tuple(filter(None, dict.fromkeys(jobs))),
        _ref(events.pop(), partition) if len(events) == 1 else None,
        as_datetime(change.since.at) if change.since.at >= 0 else None,
        tuple(job for job in suspects if job and job not in jobs),
        () if fits else tuple(filter(None, (_ref(one, partition) for one in change.window))),
        tuple(change.victims) if jobs else (),
    )


def _as_meant(resource: str, amount: int, fits: list[Fit]) -> int:
    """What the mistake comes to, if the rest is the residue of other jobs."""
    meant = sum(one.amounts.get(resource, 0) for fit in fits[:1] for one in fit.certain)
    return meant if is_residue(resource, amount - meant) else amount


def _blamed(fit: Fit, resource: str) -> list[Effect]:
    if not fit.convincing:
        return []
    if fit.certain:
        return [one for one in fit.certain if one.amounts.get(resource) or not one.job]
    jobs, events = {one.job for one in fit.possible}, {one.event for one in fit.possible}
    last = fit.possible[-1]  # Of an event and its repeat, the repeat is the one counted twice.
    repeats = len(jobs) == 1 and len({one and (one.type, one.at) for one in events}) == 1
    if len(fit.possible) < fit.count:
        return []
    return [
        Effect(
            last.event if len(events) == 1 or repeats else None,
            last.job if len(jobs) == 1 else None,
            {},
        )
    ]


def _ref(event: EventPoint | None, partition: int) -> EventRef | None:
    return (
        None
        if event is None
        else EventRef(event.type, as_datetime(event.at), partition, event.offset)
    )
