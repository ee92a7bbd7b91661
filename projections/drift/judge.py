"""Whether any plausible timing makes a report right, and if none does, by how much it is off.

The *difference* is the reported figure minus the ledger's, at the report's place in the log. The
*residual* is what remains of that under the worker's usual timing. Drift is a residual that stands.
"""

from typing import NamedTuple

from resledger.projections.drift import timing
from resledger.projections.drift.case import Case, is_deep_in_freeze
from resledger.projections.drift.journal import Amounts
from resledger.projections.drift.residue import without_residue
from resledger.projections.drift.state import Series, Timing
from resledger.projections.drift.timing import Tried


class Judgement(NamedTuple):
    residual: Amounts
    stands: bool = False  # The usual timing gives the same residual as last time.
    grows: bool = False  # Or one that is greater.
    exact: bool = False  # It agrees with no benefit of any doubt.
    odds: float = 0.0  # Against a miss, by the worker's record before this report.


def judge(case: Case, series: list[Series], known: Timing, learning: bool) -> Judgement | None:
    """None if the report is so close to a freeze or a thaw that it could show either side of it."""
    differences, odds = case.reading.differences, timing.odds(timing.best(known))
    previous = {one.resource: one.residual for one in series}
    if not case.near:
        none = dict.fromkeys(previous, 0)
        agrees = differences != previous and case.equals(differences, none)
        residual = none if agrees else case.beyond_doubt(differences, previous)
        return Judgement(residual, residual == previous, exact=differences == none, odds=odds)
    if case.is_at_edge:
        if case.reading.frozen_since is not None:
            return None
        found = _despite_timing(case, known, series, previous, False)
        return found._replace(odds=odds) if found.stands or found.exact else None
    if case.reading.frozen_since is not None:
        return _while_frozen(case, series, previous)._replace(odds=odds)
    return _despite_timing(case, known, series, previous, learning)._replace(odds=odds)


def _while_frozen(case: Case, series: list[Series], previous: Amounts) -> Judgement:
    """The first report settles what the scheduler froze at. After that the figure must not move."""
    differences = case.reading.differences
    if all(is_deep_in_freeze(case, one) for one in series):
        moved = {
            one.resource: one.residual + differences[one.resource] - one.difference
            for one in series
        }
        return Judgement(without_residue(moved))
    if differences == previous:
        return Judgement(previous, stands=not case.equals(differences, {}))
    return _plausible(case, previous) or Judgement(case.beyond_doubt(differences, previous))


def _plausible(case: Case, previous: Amounts) -> Judgement | None:
    none = dict.fromkeys(previous, 0)
    if case.equals(case.reading.differences, none):
        return Judgement(none)
    for residual in [previous, none] if previous != none else [none]:
        if case.allows_all(residual):
            return Judgement(residual)
    return None


def _despite_timing(
    case: Case, known: Timing, series: list[Series], previous: Amounts, learning: bool
) -> Judgement:
    in_log, none = case.reading.differences, dict.fromkeys(previous, 0)
    by_log, trusted = timing.best(known) is known.in_log_order, timing.is_trusted(known)
    learning = learning and bool(case.entries)
    if by_log and trusted and in_log in (none, previous):  # No need to try the shifts.
        if learning and in_log == none:
            timing.score(known.in_log_order, True)
        return Judgement(in_log, stands=not case.equals(in_log, none), exact=in_log == none)
    if previous == none and (shift := timing.learnt_shift(known)) and case.agrees_under(shift):
        if learning:
            timing.score(known.in_log_order, in_log == none)
            timing.score_shifts(known, True)
        return Judgement(none, exact=True)
    trial = _try_shifts(case, known)
    usual = (
        [in_log]
        if by_log
        else [left for _, left in trial.right + trial.steady or trial.nearly or trial.tried]
    )
    by_date = case.under(0, 0)
    stands = any(
        case.equals(one, previous) and not case.equals(one, none)
        for one in ([*usual, by_date] if by_log else usual)
    )
    agrees = any(case.equals(one, none) for one in usual) and not (stands and trusted)
    stands = stands and not agrees
    others = [one for one in (in_log, by_date) if case.equals(one, none)]
    residual = previous if stands else case.beyond_doubt(usual[0], previous)
    # A leak stands or grows. What does neither, or vanishes in another order, is the timing's.
    grows = (
        trusted
        and not (agrees or stands or others)
        and previous != none
        and _has_grown(previous, residual)
    )
    if learning:
        last = {one.resource: one.difference for one in series}
        if not (stands or grows):
            timing.score(known.in_log_order, case.equals(in_log, none) or in_log == last)
        predicting = trial.right + trial.steady
        unscored = (stands and trusted) or grows or (trial.nearly and not predicting)
        timing.learn(
            known, trial.tried, predicting or trial.nearly, None if unscored else bool(predicting)
        )
    if agrees or (others and not timing.is_sure(known) and not (stands and trusted)):
        return Judgement(none, exact=none in others or none in usual)
    if (
        not trusted
        and not stands
        and (by_log or not trial.steady)
        and (plausible := _plausible(case, previous))
    ):
        return plausible
    return Judgement(residual, stands, grows)


class _Trial(NamedTuple):
    """The shifts, with what each leaves of the difference. The likeliest come first."""

    tried: list[Tried]
    right: list[Tried]  # They leave nothing.
    steady: list[Tried]  # They leave what they left last time, which is as good.
    nearly: list[Tried]  # They do either in all resources but one.


def _try_shifts(case: Case, known: Timing) -> _Trial:
    shifts = timing.shifts_to_try(known, case.entries, case.reading.at, case.near)
    tried = [(one, case.under(one.types, (one.low + one.high) // 2)) for one in shifts]
    tried.sort(key=lambda one: (one[0].failed, one[0].low - one[0].high))
    trial = _Trial(tried, [], [], [])
    for one in tried:
        shift, left = one
        if case.equals(left, {}):
            trial.right.extend([one] if shift.failed == tried[0][0].failed else [])
        elif shift.residual and case.equals(left, shift.residual):
            trial.steady.append(one)
        elif len(left) > 1 and not shift.failed:
            off = [name for name, by in left.items() if by not in (0, shift.residual.get(name))]
            trial.nearly.extend([one] if len(off) == 1 else [])
    return trial


def _has_grown(previous: Amounts, residual: Amounts) -> bool:
    return all(by * residual[name] >= by * by for name, by in previous.items())
