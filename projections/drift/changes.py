"""Noting each change in a worker's residual, with the mistakes that would account for it.

A change that lag could have made is *unconfirmed* until it has stood. If the residual changes again
first, the two are taken as one, so that a passing blur is never blamed on a job.
"""

from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from resledger.projections.drift import timing
from resledger.projections.drift.attribution import explain
from resledger.projections.drift.case import Case, is_deep_in_freeze
from resledger.projections.drift.journal import Amounts, Entry, Thaw
from resledger.projections.drift.mistakes import MISTAKES, SHARED_RELEASE
from resledger.projections.drift.residue import without_residue
from resledger.projections.drift.scene import Scene, point
from resledger.projections.drift.state import Change, Comparison, Effect, EventPoint, Fit, Series
from resledger.projections.fold.arithmetic import minus, total
from resledger.projections.fold.facts import NEVER, Worker
from resledger.projections.fold.log_point import LogPoint
from resledger.schemas.times import SECOND

KEPT_CHANGES: Final = 64
LONGEST_BLUR: Final = 120 * SECOND
_LISTED_EVENTS: Final = 8
_MOST_UNDONE: Final = 32


class Inquiry:
    """Into one report's change, in the resources that were last reported together."""

    def __init__(
        self,
        case: Case,
        series: list[Series],
        state: Comparison,
        worker: Worker,
        rounds: Sequence[LogPoint],
    ) -> None:
        self._case, self._series, self._state = case, series, state
        self._worker, self._rounds = worker, rounds
        self._mine = [one for one in state.changes if one.basis == case.reading.basis]
        self.lacks_evidence = False

    def note(self, residual: Amounts, harmless: bool) -> None:
        case, state, since = self._case, self._state, self._series[0].judged
        amounts = {one.resource: residual[one.resource] - one.residual for one in self._series}
        last = self._mine[-1] if self._mine else None
        blurred = last if last and not last.confirmed and not last.harmless else None
        if harmless:
            self._note_harmless(since, amounts, residual)
            return
        fits = None if blurred and case.near else self._explain(since, amounts, residual)
        was_lag = blurred and blurred.undone and _fits_lag(blurred, timing.NEAR)
        if blurred and fits and not MISTAKES[fits[0].cause].rare and not was_lag:
            blurred.confirmed = True
        elif blurred and case.reading.at - blurred.since.at <= LONGEST_BLUR:
            state.changes.remove(blurred)
            self._mine.pop()
            since, blurred = blurred.since, None
            amounts = {
                name: n + (last.amounts.get(name, 0) if last else 0) for name, n in amounts.items()
            }
            fits = None
        amounts = without_residue(amounts)
        if not any(amounts.values()):
            return
        if fits is None:
            fits = self._explain(since, amounts, residual)
        if blurred and not blurred.confirmed:
            fits = [one for one in fits if not MISTAKES[one.cause].like_lag]
        if state.baffled:  # It makes mistakes that are not on the list, which could be any amount.
            fits = [replace(one, convincing=one.exact) for one in fits]
        state.baffled |= not fits and not case.near
        confirmed = not self._may_be_lag(fits)
        likely = not case.near and timing.is_trusted(state.timing)
        entries = [] if fits else self._entries(since)
        window = [point(one) for one in entries] if len(entries) <= _LISTED_EVENTS else []
        basis, at = case.reading.basis, case.reading.at
        self._add(
            Change(basis, since, at, amounts, fits, window, confirmed, likely, False, case.near)
        )
        state.changes[-1].lag_free = case.is_in_order or is_deep_in_freeze(case, self._series[0])
        state.causes = [one.cause for one in fits]
        if state.causes == [SHARED_RELEASE]:
            finishes = [one.event.offset for one in fits[0].certain if one.event]
            sharers = [one for offset in finishes for one in case.journal.sharers.get(offset, [])]
            state.changes[-1].victims = list(dict.fromkeys(sharers))
        for entry in case.journal.entries if case.near else ():
            if entry.at > case.reading.at:
                note_later_event(state.changes[-1:], entry)

    def drop_blip(self, residual: Amounts) -> bool:
        """If the residual is back where it was within moments, what came between was only lag."""
        amounts = {one.resource: residual[one.resource] - one.residual for one in self._series}
        reach, last_seen = self._case.near or timing.NEAR, self._series[0].judged.at
        for count, change in enumerate(reversed(self._mine), 1):
            if change.harmless or last_seen - change.at > reach:
                break
            amounts = without_residue(total([amounts, change.amounts]))
            if not any(amounts.values()):
                if not _fits_lag(change, reach):
                    break
                for blip in self._mine[-count:]:
                    self._state.changes.remove(blip)
                del self._mine[-count:]
                for last in self._mine[-1:]:  # It may have been lag too, and the mistake later.
                    if last.seen_until == NEVER and _fits_lag(last, reach):
                        last.fits = [
                            replace(one, convincing=False, exact=False) for one in last.fits
                        ]
                return True
        return False

    def note_end(self) -> None:
        """The report agrees. If nothing made the scheduler recount, it caught up by itself."""
        entries = self._entries(self._series[0].judged)
        if not self.has_recount() and not self._follows_one_event(entries):
            for change, effect in self._outstanding(entries):
                if effect.event:
                    change.undone.append(effect.event.offset)

    def has_recount(self) -> bool:
        """A worker that was removed since the last report has a new counter, if any."""
        since, removal = self._series[0].judged, self._state.removal
        if removal and since.at <= removal.grace_until and removal.at <= self._case.reading.at:
            return True
        return any(map(_is_recount, self._entries(since)))

    def _follows_one_event(self, entries: list[Entry]) -> bool:
        """Then that event is the suspect, and not some earlier one that is applied late."""
        return self._case.is_in_order and [len(one.changes) for one in entries] == [1]

    def _note_harmless(self, since: LogPoint, amounts: Amounts, residual: Amounts) -> None:
        """The fits are for the case that it outlasts the rebuild."""
        case, thaw = self._case, self._case.open_thaw()
        if thaw and thaw.point.offset > since.offset:
            fits = self._explain(since, amounts, residual)
        else:
            fits = []
        edge = [thaw_point(thaw)] if thaw else []
        basis, at = case.reading.basis, case.reading.at
        self._add(Change(basis, since, at, amounts, fits, edge, not case.near, False, True))

    def _add(self, change: Change) -> None:
        changes = self._state.changes
        changes.append(change)
        if len(self._mine) >= KEPT_CHANGES:  # The first is kept, and the latest.
            old, next_ = self._mine[1:3]
            causes = {one.cause for one in old.fits}
            next_.fits = [
                Fit(one.cause, [], [], 0, False, False, False)
                for one in next_.fits
                if one.cause in causes
            ]
            next_.since, next_.amounts = old.since, total([old.amounts, next_.amounts])
            changes.remove(old)

    def _may_be_lag(self, fits: list[Fit]) -> bool:
        case = self._case
        if fits and all(one.convincing and not MISTAKES[one.cause].like_lag for one in fits):
            return False
        if not case.near:
            return any(
                case.is_excused(one, one.residual)
                for one in self._series
                if one.residual != self._case.reading.differences[one.resource]
            )
        return bool(case.entries) and not is_deep_in_freeze(case, self._series[0])

    def _entries(self, since: LogPoint) -> list[Entry]:
        """Between the two reports, and with mistimed events, near either. With the rounds."""
        reading, near, kept = self._case.reading, self._case.near, self._case.journal.entries

        def is_between(offset: int, at: int) -> bool:
            after = offset > since.offset or (near > 0 and at >= since.at - near)
            return after and (offset < reading.offset or (near > 0 and at <= reading.at + near))

        entries = [one for one in kept if is_between(one.offset, one.at)]
        for marker in reversed(self._rounds):
            if marker.offset < since.offset and marker.at < since.at - near:
                break
            if is_between(marker.offset, marker.at):
                before = next((one for one in reversed(kept) if one.offset < marker.offset), None)
                entries.append(
                    Entry("round", marker.offset, marker.at, bool(before and before.frozen))
                )
        return sorted(entries, key=lambda one: one.offset)

    def _explain(self, since: LogPoint, amounts: Amounts, residual: Amounts) -> list[Fit]:
        case, journal = self._case, self._case.journal
        if journal.kept_after > since.offset:  # The rest could point at the wrong event.
            self.lacks_evidence = journal.lost is not None and journal.lost.offset > since.offset
            return []
        entries, now = self._entries(since), {name: residual[name] for name in amounts}
        previous = minus(now, amounts)

        def scene(entries: list[Entry], target: Amounts, previous: Amounts) -> Scene:
            reports, causes = self._series[0].reports, self._state.causes
            return Scene(
                case.reading,
                since.offset,
                entries,
                target,
                previous,
                journal,
                self._worker,
                reports,
                causes,
            )

        scenes = [scene(entries, amounts, previous)]
        recounts = [number for number, one in enumerate(entries) if _is_recount(one)]
        if previous:  # A recount may have put the earlier mistakes right.
            scenes += [scene(entries[number:], now, {}) for number in recounts[-2:]]
        fits = explain(scenes, not case.near)
        is_plain = all(one.exact for one in fits) or self._follows_one_event(entries)
        if fits and not MISTAKES[fits[0].cause].rare and is_plain:
            return fits
        for undone in _first_or_any(self._outstanding(entries)):
            rest = total([amounts, *(effect.amounts for _, effect in undone)])
            target = without_residue({name: rest.get(name, 0) for name in amounts})
            cause = undone[0][0].fits[0].cause
            more = (
                explain([scene(entries, target, previous)], not case.near)
                if any(target.values())
                else None
            )
            if more is None or [one.cause for one in more] == [cause]:
                if fits and not MISTAKES[fits[0].cause].rare:  # Either, so nothing is certain.
                    return [replace(one, convincing=False) for one in fits]
                for change, effect in undone:
                    change.undone += [effect.event.offset] if effect.event else []
                effects = [effect for _, effect in undone]
                exact = all(one.fits[0].exact and one.fits[0].certain for one, _ in undone)
                late = MISTAKES[cause].if_undone or cause
                return more or [Fit(late, effects, effects, len(effects), exact, exact, False)]
        return fits

    def _outstanding(self, entries: list[Entry]) -> list[tuple[Change, Effect]]:
        """The events that the scheduler has so far left out, of jobs that nothing has touched."""
        touched = {
            one.job
            for entry in entries
            for one in entry.changes
            if one.before != one.after and entry.offset > self._series[0].judged.offset
        }
        return [
            (change, effect)
            for change in self._mine
            if len(change.fits) == 1 and MISTAKES[change.fits[0].cause].if_undone
            for effect in change.fits[0].certain or change.fits[0].possible[:1]
            if effect.event
            and effect.event.offset not in change.undone
            and effect.job not in touched
        ][-_MOST_UNDONE:]


def thaw_point(thaw: Thaw) -> EventPoint:
    return EventPoint("worker_status", thaw.point.offset, thaw.point.at)


def _first_or_any(missed: list[tuple[Change, Effect]]) -> list[list[tuple[Change, Effect]]]:
    return [missed[:count] for count in range(1, len(missed) + 1)] + [[one] for one in missed[1:]]


def _is_recount(entry: Entry) -> bool:
    return entry.type in ("round", "resync") or entry.jump is not None


def _fits_lag(change: Change, reach: int) -> bool:
    """Unless something is known to have made it, well before its report or on a frozen pool."""
    return not change.fits or any(
        one.event is None or (change.at - one.event.at <= reach and one.event.type != "resync")
        for fit in change.fits
        if MISTAKES[fit.cause].like_lag or change.near
        for one in fit.possible
    )


def note_later_event(changes: list[Change], entry: Entry) -> None:
    """A scheduler that is ahead of the log may have shown this event in its last reports."""
    jobs = {one.job for one in entry.changes if one.before != one.after}
    for change in reversed(changes if jobs else []):
        if entry.at - change.at > timing.NEAR:
            break
        suspects = {one.job for fit in change.fits for one in fit.possible}
        change.overtaken += sorted(job for job in jobs if job in suspects)
