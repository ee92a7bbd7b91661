"""What drift keeps for one worker, and what it takes back when a flaw of timing shows."""

from collections.abc import Sequence
from typing import Protocol, final

from resledger.projections.drift import timing
from resledger.projections.drift.case import effect
from resledger.projections.drift.journal import Entry, Journal, Thaw, is_unmistakable
from resledger.projections.drift.state import (
    Comparison,
    Ended,
    Reading,
    Run,
    Series,
)
from resledger.projections.fold.log_point import LogPoint
from resledger.schemas.events import Basis


class Outlet(Protocol):
    """What a watch needs of its partition."""

    @property
    def rounds(self) -> Sequence[LogPoint]: ...

    def end_run(
        self, watch: "Watch", series: Series, run: Run, resolved_at: int | None
    ) -> None: ...

    def skip(self, worker: str, reading: Reading) -> None: ...

    def withdraw(self, worker: str, ended: Ended) -> None: ...


@final
class Watch:
    __slots__ = ("is_recording", "journal", "name", "size", "state")

    def __init__(self, name: str, journal: Journal, state: Comparison) -> None:
        self.name = name
        self.journal = journal
        self.state = state
        self.size = sum([size_of(entry) for entry in journal.entries])
        self.is_recording: bool = bool(state.series) or journal.lost is None

    def stop_recording(self, offset: int, at: int) -> None:
        """Until there is a report, if ever."""
        self.journal, self.size, self.is_recording = Journal(lost=LogPoint(offset, at)), 0, False

    def resume_recording(self, offset: int, at: int) -> None:
        self.journal = Journal(kept_after=offset, lost=LogPoint(offset, at))
        self.is_recording = True

    def series(self, basis: Basis, resource: str, most: int) -> Series | None:
        """It is made if need be, unless the worker has too many."""
        known = self.state.series
        for one in known:
            if one.resource == resource and one.basis == basis:
                return one
        if len(known) >= most:
            return None
        known.append(Series(resource, basis))
        return known[-1]

    def blurs_reports(self, at: int, lag: int) -> bool:
        """Whether a great lag matters. A clock can be far off while the log's order is right."""
        known = self.state.timing
        if lag > timing.BACKFILL or 2 * lag <= 3 * known.harmless_skew:
            return False
        if self.state.differed_at < at:
            known.harmless_skew = lag
        return self.state.differed_at >= at

    def open_runs(self) -> list[tuple[Series, Run]]:
        return [(one, one.run) for one in self.state.series if one.run is not None]

    def note_agreement(self, thaw: Thaw, offset: int, at: int) -> None:
        """It is not waiting for a rebuild, unless small amounts and poor timing made it agree."""
        known, near = self.state.timing, timing.allowance(self.state.timing, "charged")
        exact = timing.is_trusted(known) or is_unmistakable(thaw.stale)
        if not near or (exact and at > thaw.point.at):
            thaw.ended, thaw.agreed = thaw.ended or LogPoint(offset, at), True

    def show_lag(self, lag: int, now: int, outlet: Outlet) -> None:
        lag = min(lag, timing.MAX_DISORDER)
        self.show_flaw(lag, lag, now, outlet)

    def show_flaw(self, disorder: int, lag: int, now: int, outlet: Outlet) -> None:
        """Take back whatever rested on the log's order being right."""
        state = self.state
        was_waiting = bool(state.timing.lag), bool(state.timing.disorder)
        timing.note_flaw(state.timing, disorder, lag, now)
        if was_waiting == (bool(state.timing.lag), True):
            return
        for series, run in self.open_runs():
            if timing.allowance(state.timing, series.basis):
                self._weaken(series, run, run.lenient, outlet)
        for ended in list(state.ended):
            if ended.strict_only and timing.allowance(state.timing, ended.basis):
                self._withdraw(ended, outlet)
        for change in state.changes:
            near = timing.allowance(state.timing, change.basis)
            if near and change.at >= now - 2 * near:
                change.confirmed = change.likely = False

    def show_late_event(self, entry: Entry, lag: int, outlet: Outlet) -> None:
        """It came after reports that lacked it had been judged, so it may be all their drift."""

        def explains(resource: str, basis: Basis, first_seen: int, peak: int) -> bool:
            return entry.at <= first_seen and effect(entry, basis, resource) * peak > 0

        for series, run in self.open_runs():
            if lag > run.allowance and explains(
                series.resource, series.basis, run.first_seen, run.peak
            ):
                self._weaken(series, run, 0.0, outlet)
                run.allowance = lag
        for one in list(self.state.ended):
            if lag > one.allowance and explains(one.resource, one.basis, one.first_seen, one.peak):
                self._withdraw(one, outlet)

    def _weaken(self, series: Series, run: Run, lenient: float, outlet: Outlet) -> None:
        was_episode = run.is_episode
        run.unexcused, run.strict, run.lenient = 0, 0.0, lenient
        if was_episode and not run.is_episode:
            outlet.withdraw(self.name, as_ended(series, run))

    def _withdraw(self, ended: Ended, outlet: Outlet) -> None:
        self.state.ended.remove(ended)
        for series in self.state.series:
            series.unconfirmed += (series.resource, series.basis) == (ended.resource, ended.basis)
        outlet.withdraw(self.name, ended)


def size_of(entry: Entry) -> int:
    return max(1, len(entry.changes) + len(entry.samples))


def as_ended(series: Series, run: Run) -> Ended:
    return Ended(
        series.resource, series.basis, run.first_seen, run.peak, run.allowance, not run.is_proven
    )
