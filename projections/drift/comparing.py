"""Taking one worker's reports in order: each is judged, and then extends or ends its runs."""

from functools import partial
from typing import Final

from resledger.projections.drift import doubts, runs, timing
from resledger.projections.drift.case import Case, is_deep_in_freeze
from resledger.projections.drift.changes import Inquiry, note_later_event, thaw_point
from resledger.projections.drift.journal import Amounts, Entry
from resledger.projections.drift.judge import Judgement, judge
from resledger.projections.drift.state import (
    Observation,
    Reading,
    Run,
    Series,
)
from resledger.projections.drift.watch import Outlet, Watch, as_ended
from resledger.projections.fold.facts import NEVER, Worker
from resledger.projections.fold.fixed_point import is_saturated
from resledger.projections.fold.log_point import LogPoint
from resledger.schemas.events import Basis
from resledger.schemas.times import END_OF_TIME

_KEPT_ENDED: Final = 16
_MOST_PENDING: Final = 256


def take_agreeing(watch: Watch, offset: int, at: int, basis: Basis, series: list[Series]) -> None:
    """Nearly all reports come this way."""
    journal, here = watch.journal, LogPoint(offset, at)
    for one in series:
        one.judged, one.difference, one.judged_figure = here, 0, one.reported
    known = watch.state.timing
    if journal.entries and journal.entries[-1].at >= at - timing.NEAR:
        timing.score(known.in_log_order, True)
    if known.disorder:
        timing.forget_old_flaws(known, at)
    if journal.thaws and basis == "charged" and series and not journal.thaws[-1].agreed:
        watch.note_agreement(journal.thaws[-1], offset, at)


def take(watch: Watch, reading: Reading, worker: Worker, outlet: Outlet) -> None:
    """A report that differs, or that comes while others do."""
    state = watch.state
    if any(reading.differences.values()):
        state.differed_at = reading.at
    timing.forget_old_flaws(state.timing, reading.at)
    state.pending.append(reading)
    judge_ripe(watch, reading.at, worker, outlet)


def take_event(watch: Watch, entry: Entry, outlet: Outlet) -> None:
    """One that comes while reports differ. They may have shown it before the log did."""
    note_later_event(watch.state.changes, entry)
    for series, run in watch.open_runs():
        if _has_lost_devices(watch, series, run, entry.at):
            continue  # Each job that is given the freed devices moves the figure back and forth.
        was_episode = run.is_episode
        is_lag = runs.excuse_if_ahead(run, watch, entry.at)
        if was_episode and not run.is_episode:
            outlet.withdraw(watch.name, as_ended(series, run))
        if is_lag:
            watch.show_lag(1, entry.at, outlet)


def _has_lost_devices(watch: Watch, series: Series, run: Run, now: int) -> bool:
    """By a known mistake, or for longer than a report could be ahead."""
    if series.basis != "distinct" or run.peak > 0:
        return False
    changes = watch.state.changes
    return now - run.first_seen > timing.NEAR or any(one.victims for one in changes)


def judge_ripe(watch: Watch, now: int, worker: Worker, outlet: Outlet) -> None:
    """Judge the reports whose nearby events have had time to arrive."""
    state, has_rounds = watch.state, bool(outlet.rounds)
    for series, run in watch.open_runs():
        if run.ungraded:
            near = timing.allowance(state.timing, series.basis) or timing.NEAR
            runs.weigh_leniently(run, series.resource, watch, near, now - near, has_rounds)
    while state.pending:
        reading = state.pending[0]
        near = timing.allowance(state.timing, reading.basis)
        if near and reading.at + near > now and len(state.pending) < _MOST_PENDING:
            break
        if _judge(watch, Case(watch.journal, reading, near, has_rounds), worker, outlet):
            del state.pending[0]
    if state.ungraded:
        wanted = {seen.offset for _, run in watch.open_runs() for seen in run.ungraded}
        state.ungraded = {offset: one for offset, one in state.ungraded.items() if offset in wanted}


def _judge(watch: Watch, case: Case, worker: Worker, outlet: Outlet) -> bool:
    """False if the report shows lag for the first time, and so must wait like any other."""
    state, reading = watch.state, case.reading
    series = [
        one
        for one in state.series
        if one.basis == reading.basis and one.resource in reading.differences
    ]
    differs = any(reading.differences.values())
    if state.timing.disorder > timing.MAX_DISORDER and differs:
        state.timing.unjudged += 1
        outlet.skip(watch.name, reading)
        return True
    if differs and series and not case.near and all(one.run is None for one in series):
        excuse = case.matches_earlier_figure(series[0])
        if excuse and excuse.only_ticks:  # No mistake undoes just the last ticks.
            watch.show_lag(excuse.age, reading.at, outlet)
            return False
    learning = not any(one.run is not None and one.run.is_episode for one in series)
    judgement = judge(case, series, state.timing, learning and not case.awaits_rebuild())
    if judgement is not None:
        _follow(watch, case, series, judgement, worker, outlet)
    return True


def _follow(
    watch: Watch,
    case: Case,
    series: list[Series],
    judgement: Judgement,
    worker: Worker,
    outlet: Outlet,
) -> None:
    state, reading, residual = watch.state, case.reading, judgement.residual
    agrees, here = not any(residual.values()), LogPoint(reading.offset, reading.at)
    if not agrees and (thaw := case.open_thaw()) and case.has_moved_since(thaw, series):
        thaw.ended, thaw.agreed = here, True
    harmless = not agrees and case.awaits_rebuild() and not _predates_freeze(case, series, residual)
    if agrees and judgement.exact and (thaw := case.open_thaw()):
        watch.note_agreement(thaw, reading.offset, reading.at)
    if agrees and judgement.exact and not reading.frozen_since:
        doubts.refute(
            watch.journal,
            reading.at - timing.reach(state.timing),
            reading.at,
            partial(_rules_out, case, worker),
        )
    for one in series:  # A figure that has saturated no longer follows the ledger's.
        figure = reading.reported[one.resource]
        if one.residual and figure == one.judged_figure and is_saturated(one.resource, figure):
            one.residual = residual[one.resource]
    lag = 0
    for since in sorted({one.judged for one in series}):
        together = [one for one in series if one.judged == since]
        inquiry = Inquiry(case, together, state, worker, outlet.rounds)
        if all(residual[one.resource] == one.residual for one in together):
            _note_standing(watch, case, harmless, judgement.stands)
        elif not any(residual[one.resource] for one in together):
            inquiry.note_end()
        elif harmless or case.is_in_order or not inquiry.drop_blip(residual):
            inquiry.note(residual, harmless)
        elif not case.near and not inquiry.has_recount():
            lag = 1
        for one in together:
            lag = max(lag, _advance(watch, case, one, judgement, harmless, inquiry, outlet))
    for one in series:
        one.judged, one.residual = here, residual[one.resource]
        one.difference, one.judged_figure = (
            reading.differences[one.resource],
            reading.reported[one.resource],
        )
    if (
        judgement.stands
        and case.near
        and any(
            one.run and one.run.counted == 3 and one.run.counted_at == reading.at for one in series
        )
    ):
        timing.forgive(state.timing)
    if judgement.stands or not case.near:
        _share_evidence([one.run for one in series if one.run is not None])
    if lag and not case.is_in_order:
        watch.show_lag(lag, reading.at, outlet)
    began = min([run.first_seen for _, run in watch.open_runs()], default=END_OF_TIME)
    state.changes = [one for one in state.changes if one.at >= began]


def _rules_out(case: Case, worker: Worker, name: str, resource: str, amount: int) -> bool:
    """In a charge, a sample can hide what the reservation is."""
    job = worker.jobs.get(name)
    hidden = case.reading.basis == "charged" and job is not None and job.sample(resource) > 0
    return not hidden and case.rules_out(resource, amount)


def _predates_freeze(case: Case, series: list[Series], residual: Amounts) -> bool:
    """The same residual as before the freeze is no sign of waiting for a rebuild."""
    thaw = case.open_thaw()
    return thaw is not None and any(
        one.run is not None
        and not one.run.waiting
        and one.run.first_seen < thaw.froze.at - case.near
        and one.residual == residual[one.resource]
        for one in series
    )


def _note_standing(watch: Watch, case: Case, harmless: bool, exactly: bool) -> None:
    reading = case.reading
    for change in reversed(watch.state.changes):
        if change.basis == reading.basis:
            if exactly or not case.near:
                change.seen_until = reading.at
            if change.harmless and not harmless:  # It has outlasted the rebuild.
                change.harmless, change.window = False, []
                continue
            if not case.near or (
                reading.at - change.at > case.near and (exactly or not case.entries)
            ):
                change.confirmed = True
            break


def _advance(
    watch: Watch,
    case: Case,
    series: Series,
    judgement: Judgement,
    harmless: bool,
    inquiry: Inquiry,
    outlet: Outlet,
) -> int:
    """Bring one resource's run up to the report. Returns the lag that this shows, if any."""
    known, reading, resource = watch.state.timing, case.reading, series.resource
    residual, run, lag = judgement.residual[resource], series.run, 0
    if run is not None and residual * run.peak <= 0:
        lag = _end(watch, case, series, run, inquiry, outlet)
        run = None
    if not residual:
        return lag
    if run is None:
        run = series.run = Run(
            reading.at, reading.at, residual, judgement.odds, case.near or timing.NEAR
        )
    run.last_seen, run.reports = reading.at, run.reports + 1
    run.peak = residual if abs(residual) > abs(run.peak) else run.peak
    run.evidence_lost |= inquiry.lacks_evidence
    if harmless:
        run.waiting |= not case.near or not case.allows(resource)
        return lag
    if run.is_proven:
        return lag
    frozen_since = reading.frozen_since
    if frozen_since and residual != series.residual and is_deep_in_freeze(case, series):
        run.moved_in_freeze = frozen_since.offset
    is_first = series.judged.offset == NEVER  # What went before it is not known.
    excused = (
        is_first
        or case.is_excused(series)
        or (run.waiting and case.is_excused(series, series.residual))
    )
    stands = judgement.stands or (not case.near and residual == series.residual)
    seen = Observation(reading.offset, stands, judgement.grows, excused)
    if case.near:
        run.odds = max(run.odds, judgement.odds)
        runs.grade(run, resource, seen, case, usual=True)
        return lag
    run.ungraded.append(seen)
    watch.state.ungraded[reading.offset] = reading
    runs.weigh_strictly(run, seen.excused, stands)
    if run.reports == 1:
        return lag
    # A leak does not shrink by itself. With no record to go by, any recent figure may be lag.
    moved = reading.reported[resource] != series.judged_figure
    excuse = None if timing.is_trusted(known) or not moved else case.matches_earlier_figure(series)
    shrank = abs(residual) < abs(series.residual) and not inquiry.has_recount()
    run.wavered += shrank or excuse is not None
    return max(lag, excuse.age if excuse else 1) if runs.looks_like_lag(run) else lag


def _end(
    watch: Watch, case: Case, series: Series, run: Run, inquiry: Inquiry, outlet: Outlet
) -> int:
    state, near = watch.state, case.near or timing.NEAR
    # Late events may yet account for its last few reports.
    ended, has_rounds = as_ended(series, run), bool(outlet.rounds)
    runs.weigh_leniently(run, series.resource, watch, near, END_OF_TIME, has_rounds)
    if run.waiting and ended.strict_only:
        _excuse_late_rebuild(watch, series, run)
    record, lag = state.timing.in_log_order, int(run.ran_ahead > 0 and not run.is_drift)
    if not case.near and not run.waiting and not run.is_proven and not inquiry.has_recount():
        timing.score(record, False)
        # It passed by itself, as lag does. One report of a recent figure is no pattern yet.
        pattern = run.unexcused or record.misses > 2 * len(case.reading.reported)
        lag += bool(run.excusable and pattern)
    series.run = None
    series.unconfirmed += not run.is_episode
    outlet.end_run(watch, series, run, case.reading.at)
    if run.is_drift:
        state.ended.append(as_ended(series, run) if case.near else ended)
        del state.ended[:-_KEPT_ENDED]
    return lag


def _excuse_late_rebuild(watch: Watch, series: Series, run: Run) -> None:
    """The run has ended just after the round that it waited for, so its reports only lagged."""
    for thaw in watch.journal.thaws[-1:]:
        if thaw.ended and thaw.point.at <= run.first_seen <= thaw.ended.at:
            if run.last_seen - thaw.ended.at > timing.NEAR:
                return
            run.unexcused, run.strict, run.lenient = 0, 0.0, 0.0
            for change in watch.state.changes:
                if change.basis == series.basis and change.at >= run.first_seen:
                    change.harmless = True
                    change.window = [thaw_point(thaw)]


def _share_evidence(open_runs: list[Run]) -> None:
    """Runs that began together and go on together are one fault, seen in several resources."""
    proofs: dict[int, tuple[float, float, int]] = {}
    for run in open_runs:
        if run.is_drift:
            lenient, strict, unexcused = proofs.get(run.first_seen, (0.0, 0.0, 0))
            proofs[run.first_seen] = (
                max(lenient, run.lenient),
                max(strict, run.strict),
                max(unexcused, min(1, run.unexcused)),
            )
    for run in open_runs:
        lenient, strict, unexcused = proofs.get(run.first_seen, (0.0, 0.0, 0))
        run.lenient, run.strict = max(run.lenient, lenient), max(run.strict, strict)
        run.unexcused = max(run.unexcused, unexcused)
