"""Weighing a run of differing reports: is it too long, or too far off, to be chance?

Evidence is in bits, and is kept twice. The *strict* account takes the log's order at its word. It
is what makes two reports an episode on a worker whose events have always been in order, and it is
wiped when a flaw of timing shows. The *lenient* account holds whatever the timing, so it waits for
the events near each report.

In both, a report that no timing accounts for weighs much. One that timing could excuse weighs only
if the residual stood, and then by how seldom this worker's reports have missed before.
"""

from typing import Final

from msgspec.structs import replace

from resledger.projections.drift.case import Case
from resledger.projections.drift.journal import is_unmistakable
from resledger.projections.drift.state import LENIENT_PROOF, Observation, Run
from resledger.projections.drift.timing import APART, NEAR
from resledger.projections.drift.watch import Watch

_IMPOSSIBLE: Final = LENIENT_PROOF / 3 + 0.01
_IMPOSSIBLE_AND_QUIET: Final = LENIENT_PROOF / 2 + 0.01
_WAVERINGS_FOR_LAG: Final = 2
_MOST_UNGRADED: Final = 256


def weigh_strictly(run: Run, excused: bool, stands: bool) -> None:
    if not excused:
        run.unexcused += 1
    elif stands or run.reports == 1:
        run.strict += run.odds


def looks_like_lag(run: Run) -> bool:
    graded = run.reports > len(run.ungraded)
    return run.wavered >= _WAVERINGS_FOR_LAG and ((run.excusable and graded) or not run.is_drift)


def weigh_leniently(
    run: Run, resource: str, watch: Watch, near: int, until: int, has_rounds: bool
) -> None:
    """Grade the reports dated by `until`."""
    while run.ungraded:
        reading = watch.state.ungraded[run.ungraded[0].offset]
        if reading.at > until and len(run.ungraded) <= _MOST_UNGRADED:
            break
        case = Case(watch.journal, reading, near, has_rounds)
        grade(run, resource, run.ungraded.pop(0), case, usual=False)


def excuse_if_ahead(run: Run, watch: Watch, now: int) -> bool:
    """Excuse the recent reports that the ledger has now caught up with. Is that a sign of lag?"""
    is_lag = False
    for number, seen in enumerate(run.ungraded):
        reading = watch.state.ungraded[seen.offset]
        recent = run.unexcused and not seen.excused and now - reading.at <= NEAR
        if recent and Case(watch.journal, reading, 0, False).matches_later_figure():
            run.ungraded[number] = replace(seen, excused=True)
            run.unexcused, run.ran_ahead = run.unexcused - 1, run.ran_ahead + 1
            is_lag |= run.ran_ahead > 1 or is_unmistakable(reading.differences)
    return is_lag


def grade(run: Run, resource: str, seen: Observation, case: Case, usual: bool) -> None:
    """`usual`: the residual is under the worker's usual timing, and not just in log order."""
    at, frozen_since = case.reading.at, case.reading.frozen_since
    # A residual that no timing excused before the freeze is no sign of waiting after it.
    waits = case.awaits_rebuild() and not (usual and seen.stands and not run.excusable)
    if waits or (case.is_at_edge and not (seen.stands and usual)):
        return
    moved = frozen_since is not None and frozen_since.offset == run.moved_in_freeze
    possible = case.is_at_edge or (not moved and case.allows(resource))
    run.excusable &= possible
    if not possible and not seen.excused:
        quiet = moved or case.window(resource).is_quiet()
        run.lenient += _IMPOSSIBLE_AND_QUIET if quiet else _IMPOSSIBLE
    elif (
        (seen.stands or seen.grows or at == run.first_seen)
        and at >= run.counted_at + APART
        and (
            # However often a frozen figure is reported, it was set once.
            frozen_since is None or run.counted_at <= frozen_since.at + case.near
        )
    ):
        run.lenient, run.counted_at, run.counted = (
            run.lenient + run.odds + seen.stands,
            at,
            run.counted + 1,
        )
    if at - run.first_seen < APART:
        run.lenient = min(run.lenient, LENIENT_PROOF - 1)
