"""What a correct scheduler's figure could be, had it seen the nearby events in another order.

Events state levels, so a job's charge follows from which of its events the scheduler has seen: the
last reservation and the last sample among them. Job a reserves 4, a tick says that it uses 6, and
it ends. A scheduler that is anywhere along that shows 0, 4, 6 or 0 for it, and never 2 or 10. The
figure is the sum over the jobs, so a few nearby events leave only a few possible figures.
"""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Final, final, get_args

from resledger.projections.drift.journal import Entry
from resledger.projections.fold.fixed_point import is_measured
from resledger.schemas.events import Basis

_ENDED: Final = -1
_FIGURES: Final = {basis: attrgetter(basis) for basis in get_args(Basis)}
_MOST_SUMS: Final = 2048  # Past that, anything within the bounds is taken to be possible.


@final
class _Level:
    """One event's news of a job: a reservation, its end, or a sample."""

    def __init__(self, entry: int, amount: int, is_sample: bool, taken: bool) -> None:
        self.entry = entry
        self.amount = amount
        self.is_sample = is_sample
        self.taken = taken


@final
class _Track:
    """One job's part in the resource, through the window."""

    def __init__(self, reserved: int, charge: int) -> None:
        self.reserved = reserved
        self.sample = charge if charge > reserved else 0
        self.levels: list[_Level] = []
        self.ledger = 0  # Its charge at the report's place in the log.

    def charge(self, seen: list[bool], taken_only: bool) -> int:
        reserved, sample = self.reserved, self.sample
        for level in self.levels:
            if seen[level.entry] and (level.taken or not taken_only):
                if level.is_sample:
                    sample = level.amount
                else:
                    reserved = level.amount
                    sample = 0 if reserved == _ENDED else sample
        return 0 if reserved == _ENDED else max(reserved, sample)

    def choices(self) -> list[int]:
        sizes = [self.reserved, *[one.amount for one in self.levels if not one.is_sample]]
        samples = [self.sample, *[one.amount for one in self.levels if one.is_sample]]
        charges = {0 if size == _ENDED else max(size, used) for size in sizes for used in samples}
        return sorted([charge - self.ledger for charge in charges])


@final
class Window:
    """All its figures are relative to the ledger's, at `offset` in the log."""

    def __init__(self, entries: list[Entry], offset: int, basis: Basis, resource: str) -> None:
        self._in_log = [entry.offset < offset for entry in entries]
        tracks: dict[str, _Track] = {}
        changed: set[str] | None = None
        for number, entry in enumerate(entries):
            if entry.changes and not entry.repeat:
                _add_changes(tracks, number, entry, basis, resource)
            if basis == "charged" and entry.samples:
                # A skipped tick is among the doubts, which cannot tell how it mixes with a change.
                if entry.frozen and changed is None:
                    changed = {c.job for one in entries for c in one.changes if c.before != c.after}
                _add_samples(tracks, number, entry, resource, changed if entry.frozen else None)
        self._tracks = list(tracks.values())
        for track in self._tracks:
            track.ledger = track.charge(self._in_log, True)

    def is_quiet(self) -> bool:
        return not self._tracks

    def figure(self, seen: list[bool]) -> int:
        """For a scheduler that has seen just these entries."""
        difference = 0
        for track in self._tracks:
            difference += track.charge(seen, False) - track.ledger
        return difference

    def bounds(self) -> tuple[int, int]:
        return _bounds(self._choices())

    def allows(self, low: int, high: int) -> bool:
        """Whether any choice of the entries gives a figure in that range."""
        choices = sorted(self._choices(), key=lambda some: some[0] - some[-1])
        least, most = _bounds(choices)
        if high < least or most < low:
            return False
        # Each half has about the square root of the number of sums.
        first_least, first_most = _bounds(choices[::2])
        firsts = _sums(choices[::2], low - most + first_most, high - least + first_least)
        seconds = _sums(choices[1::2], low - first_most, high - first_least)
        if firsts is None or seconds is None:
            return True
        return any(
            bisect_left(seconds, low - one) < bisect_right(seconds, high - one) for one in firsts
        )

    def _choices(self) -> list[list[int]]:
        """Each is in order. A tick is seen whole, so jobs that only ticks changed move together."""
        choices: list[list[int]] = []
        by_tick: dict[int, int] = {}
        for track in self._tracks:
            if all(one.is_sample and one.taken for one in track.levels):
                previous = max(track.reserved, track.sample)
                for level in track.levels:
                    by_tick[level.entry] = by_tick.get(level.entry, 0) + level.amount - previous
                    previous = level.amount
            else:
                choices.append(track.choices())
        for tick, by in by_tick.items():
            choices.append(sorted([0, -by if self._in_log[tick] else by]))
        return [some for some in choices if some[0] or some[-1]]


def _sums(choices: list[list[int]], low: int, high: int) -> list[int] | None:
    """In order, those that lie in the range. None if they are too many."""
    least, most = _bounds(choices)  # Of the choices that are left.
    sums = {0}
    for some in choices:
        least, most = least - some[0], most - some[-1]
        first, last = low - most, high - least
        sums = {one + more for one in sums for more in some if first <= one + more <= last}
        if len(sums) > _MOST_SUMS:
            return None
    return sorted(sums)


def _bounds(choices: list[list[int]]) -> tuple[int, int]:
    return sum([some[0] for some in choices]), sum([some[-1] for some in choices])


def _add_changes(
    tracks: dict[str, _Track], number: int, entry: Entry, basis: Basis, resource: str
) -> None:
    held, charged = _FIGURES["reserved" if basis == "charged" else basis], _FIGURES[basis]
    for change in entry.changes:
        before, after = change.before, change.after
        if before == after:
            continue
        was, was_charged, now, now_charged = _ENDED, 0, _ENDED, 0
        if before is not None:
            was, was_charged = held(before).get(resource, 0), charged(before).get(resource, 0)
        if after is not None:
            now, now_charged = held(after).get(resource, 0), charged(after).get(resource, 0)
        track = tracks.get(change.job)
        if track is None:
            track = tracks[change.job] = _Track(was, was_charged)
        track.levels.append(_Level(number, now, False, True))
        used = was_charged if was_charged > was else 0
        if before is not None and after is not None and now_charged != max(now, used):
            # It dropped the sample, or brought out one that lay within the old reservation.
            track.levels.append(_Level(number, now_charged, True, True))


def _add_samples(
    tracks: dict[str, _Track], number: int, entry: Entry, resource: str, only: set[str] | None
) -> None:
    for sample in entry.samples:
        if sample.resource != resource or (only is not None and sample.job not in only):
            continue
        if is_measured(resource, sample.after):
            track = tracks.get(sample.job)
            if track is None:
                reserved = _ENDED if sample.reserved is None else sample.reserved
                track = tracks[sample.job] = _Track(reserved, sample.before)
            track.levels.append(_Level(number, sample.after, True, sample.taken))
