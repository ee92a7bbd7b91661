"""How far a worker's events can be trusted to be in order, as learnt from the events themselves.

A worker that has shown no flaw gets no allowance. Once one event overtakes another, every event
within the *allowance* of a report may have been on either side of it.

Most flaws are steady: one clock is 2 s slow, or reports show a snapshot that is 1 s old. A `Shift`
is one such guess, and those that fail to predict a report are struck out. After a few reports the
rest predict the next one exactly, so that even a leak of one task on a busy worker stands out.
"""

from collections.abc import Iterator
from math import log2
from typing import Final, final

from resledger.projections.drift.journal import Amounts, Entry
from resledger.projections.drift.state import Comparison, Reading, Record, Shift, Timing
from resledger.projections.fold.arithmetic import by_name
from resledger.projections.fold.rules import MAX_SKEW
from resledger.schemas.events import Basis
from resledger.schemas.rows import TimingRow
from resledger.schemas.times import END_OF_TIME, HOUR, SECOND

NEAR: Final = 5 * SECOND  # The least allowance.
APART: Final = 4 * SECOND  # Reports that are closer share their excuses, and count as one.
MAX_DISORDER: Final = 60 * SECOND  # Past that, a report that differs cannot be judged.
BACKFILL: Final = 900 * SECOND  # An event this late is history being filled in, and not lag.

# The types of event that may share a clock or a queue.
SHIFTED_TYPES: Final = (
    frozenset({"job_finished", "rusage"}),
    frozenset({"job_started", "job_resized", "resync", "job_finished", "rusage"}),
    frozenset({"job_started", "job_resized", "resync", "job_finished"}),
    frozenset({"job_started", "job_finished", "rusage"}),
    frozenset({"job_finished"}),
    frozenset({"rusage"}),
)
_TRUSTED_ODDS: Final = 2.5
_SURE_ODDS: Final = 3.2
_REMEMBERED_REPORTS: Final = 64
_MOST_SHIFTS: Final = 192
_STRIKES: Final = 3
_HITS_TO_SETTLE: Final = 16
_REPORTS_TO_FORGIVE: Final = 8

Tried = tuple[Shift, Amounts]  # With what it leaves of a report's difference.


def allowance(timing: Timing, basis: Basis) -> int:
    """Only the order of reports matters on a basis that has no freeze and no samples."""
    disorder: int = timing.disorder if timing.lag or basis == "charged" else 0
    return NEAR + min(disorder, MAX_DISORDER) if disorder else 0


def reach(timing: Timing) -> int:
    """How near a freeze or a thaw a tick may have been on its other side."""
    return max(MAX_SKEW, allowance(timing, "charged"))


def overtaken_by(at: int, later: int) -> int:
    """A time in whole seconds may have been rounded down, so it stands for all of that second."""
    return later - at if later >= at + (1 if at % SECOND else SECOND) else 0


def note_flaw(timing: Timing, disorder: int, lag: int, now: int) -> None:
    if 2 * disorder >= timing.disorder:  # A smaller one lets the greater be forgotten.
        timing.shown_at = now
    timing.worst = max(timing.worst, disorder)
    timing.disorder, timing.lag = max(timing.disorder, disorder), max(timing.lag, lag)


def forget_old_flaws(timing: Timing, now: int) -> None:
    if now - timing.shown_at > (BACKFILL if timing.disorder > MAX_DISORDER else HOUR):
        # By halves, down to a second: a flaw may show only now and then.
        disorder = min(timing.disorder // 2, MAX_DISORDER)
        if disorder >= SECOND:
            timing.disorder, timing.lag = disorder, min(timing.lag, disorder)
        timing.shown_at = now


def odds(record: Record) -> float:
    """In bits, against a miss."""
    return log2((record.hits + record.misses + 2) / (record.misses + 1))


def best(timing: Timing) -> Record:
    return timing.steady if odds(timing.steady) > odds(timing.in_log_order) else timing.in_log_order


def is_trusted(timing: Timing) -> bool:
    return odds(best(timing)) >= _TRUSTED_ODDS


def is_sure(timing: Timing) -> bool:
    """Then a report that agrees only under another timing does so by chance."""
    return odds(best(timing)) >= _SURE_ODDS


def score(record: Record, hit: bool) -> None:
    if hit:
        record.hits += 1
    else:
        record.misses += 1
    if record.hits + record.misses > _REMEMBERED_REPORTS:
        record.hits, record.misses = record.hits * 3 // 4, record.misses * 3 // 4


@final
class Dates:
    """Some entries' dates, relative to a report's."""

    def __init__(self, entries: list[Entry], reading: Reading) -> None:
        at: int = reading.at
        self._types: list[str] = [one.type for one in entries]
        # The greatest shift that leaves each before the report. A skipped tick is never seen.
        self._limits: list[int] = [
            -END_OF_TIME
            if one.frozen and one.samples
            else at - one.at - (one.offset > reading.offset)
            for one in entries
        ]

    def seen(self, types: int, shift: int) -> list[bool]:
        """Which a scheduler had applied at the report, under one shift."""
        shifted = SHIFTED_TYPES[types]
        return [
            limit >= (shift if kind in shifted else 0)
            for kind, limit in zip(self._types, self._limits)
        ]


def learnt_shift(timing: Timing) -> Shift | None:
    """The likeliest, once it has predicted so many reports that the others need not be tried."""
    if timing.steady.hits < _HITS_TO_SETTLE or best(timing) is not timing.steady:
        return None
    standing = [one for one in timing.shifts if not one.failed and not one.residual]
    return max(standing, key=lambda one: one.high - one.low, default=None)


def shifts_to_try(timing: Timing, entries: list[Entry], at: int, reach: int) -> Iterator[Shift]:
    """The shifts still standing, cut wherever an entry would cross the report."""
    for shift in timing.shifts or [Shift(n, -reach, reach) for n in range(len(SHIFTED_TYPES))]:
        types, low, high = shift.types, shift.low, shift.high
        crossings = {at - one.at for one in entries if one.type in SHIFTED_TYPES[types]}
        for crossing in sorted([one for one in crossings if low <= one < high]):
            yield Shift(types, low, crossing, shift.residual, shift.failed)
            low = crossing + 1
        yield Shift(types, low, high, shift.residual, shift.failed)


def score_shifts(timing: Timing, hit: bool) -> None:
    score(timing.steady, hit)
    timing.strikes += not hit
    if hit and timing.steady.hits % _REPORTS_TO_FORGIVE == 0:
        timing.strikes = max(0, timing.strikes - 1)


def learn(timing: Timing, tried: list[Tried], kept: list[Tried], hit: bool | None) -> None:
    """Strike out the shifts that are not `kept`. If none is, it may be the report that is wrong."""
    if hit is not None:
        score_shifts(timing, hit)
    right, shifts = {id(one) for one, _ in kept or tried}, []
    # A leak can make the wrong shift look right for one report, so each gets a second chance.
    for one, left in tried:
        if id(one) in right or not one.failed:
            failed = id(one) not in right or (one.failed and not (kept and one.residual == left))
            shifts.append(
                Shift(one.types, one.low, one.high, left if any(left.values()) else {}, failed)
            )
    timing.shifts = shifts[:_MOST_SHIFTS]
    if timing.strikes >= _STRIKES:
        timing.shifts, timing.strikes, timing.steady.hits = [], 0, 0


def forgive(timing: Timing) -> None:
    """The last miss has stood, so it was the scheduler's and not the timing's."""
    record = best(timing)
    record.misses, timing.strikes = max(0, record.misses - 1), max(0, timing.strikes - 1)


def _skew(timing: Timing) -> int | None:
    """How far ahead the dates of finishes or ticks are, if a steady shift has shown that."""
    if not timing.shifts or best(timing) is not timing.steady or not is_trusted(timing):
        return None
    shifts = [one for one in timing.shifts if not one.failed] or timing.shifts
    if any(one.low <= 0 <= one.high for one in shifts):
        return 0
    return -(shifts[0].low + shifts[0].high) // 2


def timing_row(worker: str, state: Comparison) -> TimingRow | None:
    """None unless a flaw bears on the worker's reports."""
    timing, skew = state.timing, _skew(state.timing)
    if not any(timing.dropped or allowance(timing, one.basis) for one in state.series):
        return None
    seconds = timing.worst / SECOND, None if skew is None else round(skew / SECOND, 2)
    return TimingRow(worker, *seconds, by_name(timing.dropped), timing.unjudged)
