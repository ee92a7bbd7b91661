"""One report and the events near it: which figures could a correct scheduler have shown?"""

from typing import Final, NamedTuple, final

from resledger.projections.drift import doubts, timing
from resledger.projections.drift.journal import Amounts, Entry, Journal, Thaw
from resledger.projections.drift.residue import is_residue, tolerance, without_residue
from resledger.projections.drift.state import Reading, Series, Shift
from resledger.projections.drift.window import Window
from resledger.projections.fold.log_point import LogPoint
from resledger.schemas.events import Basis
from resledger.schemas.times import END_OF_TIME, HOUR

_WAIT_WITHOUT_ROUNDS: Final = HOUR // 6


class Excuse(NamedTuple):
    """The report shows a figure that the ledger had since the report before."""

    age: int
    only_ticks: bool


def effect(entry: Entry, basis: Basis, resource: str) -> int:
    """By how much the entry moved the ledger's figure."""
    if entry.repeat or (entry.frozen and basis == "charged"):
        return 0
    if basis == "charged" and entry.jump is not None:
        return entry.jump.get(resource, 0)
    moved = 0
    for change in entry.changes:
        if change.after is not None:
            moved += change.after.on(basis).get(resource, 0)
        if change.before is not None:
            moved -= change.before.on(basis).get(resource, 0)
    if basis == "charged":
        for sample in entry.samples:
            if sample.taken and sample.resource == resource:
                moved += sample.after - sample.before
    return moved


def entries_near(journal: Journal, point: LogPoint, near: int) -> list[Entry]:
    """The stretch of the journal that holds all that is near the point, or on its wrong side."""
    entries, first, last = journal.entries, -1, -1
    offset: int = point.offset
    at: int = point.at
    for number, entry in enumerate(entries):
        if entry.at >= at - near if entry.offset < offset else entry.at <= at + near:
            first, last = number if first < 0 else first, number
    return entries[first : last + 1] if first >= 0 else []


@final
class Case:
    """One report, with the events within `near` of it. With no allowance, that is none."""

    def __init__(self, journal: Journal, reading: Reading, near: int, has_rounds: bool) -> None:
        self.journal = journal
        self.reading = reading
        self.near = near
        # Dates that are out of order outweigh the producer's word.
        self.is_in_order: bool = reading.in_order and not near
        self._longest_wait = HOUR if has_rounds else _WAIT_WITHOUT_ROUNDS
        # A frozen figure was set at the freeze, so the events near that are the ones that count.
        here = LogPoint(reading.offset, reading.at)
        self._anchor = reading.frozen_since or here
        self.entries = entries_near(journal, self._anchor, near) if near else []
        beside = (
            entries_near(journal, here, near) if near and reading.frozen_since else self.entries
        )
        self.is_at_edge = reading.basis == "charged" and any(_is_edge(one) for one in beside)
        self._dates = timing.Dates(self.entries, reading)
        self._is_stale: bool | None = None
        self._windows: dict[str, Window] = {}
        self._slack: dict[str, tuple[int, int]] = {}

    def window(self, resource: str) -> Window:
        window = self._windows.get(resource)
        if window is None:
            window = Window(self.entries, self._anchor.offset, self.reading.basis, resource)
            self._windows[resource] = window
        return window

    def slack(self, resource: str) -> tuple[int, int]:
        if resource not in self._slack:
            basis, at = self.reading.basis, self._anchor.at
            low, high = doubts.slack(self.journal, basis, resource, at, self.near)
            self._slack[resource] = low - tolerance(resource), high + tolerance(resource)
        return self._slack[resource]

    def equals(self, differences: Amounts, residual: Amounts) -> bool:
        """But for what is in doubt."""
        for resource, difference in differences.items():
            low, high = self.slack(resource)
            if not low <= difference - residual.get(resource, 0) <= high:
                return False
        return True

    def beyond_doubt(self, differences: Amounts, previous: Amounts) -> Amounts:
        """In each resource, the previous residual or none, if doubt reaches that far."""
        return {
            resource: previous.get(resource, 0)
            if self.equals({resource: by}, previous)
            else 0
            if self.equals({resource: by}, {})
            else by
            for resource, by in differences.items()
        }

    def allows(self, resource: str, residual: int = 0) -> bool:
        """Whether some timing of the nearby events leaves just that residual."""
        lost = self.journal.lost
        if lost is not None and lost.at >= self._anchor.at - self.near:
            return True
        low, high = self.slack(resource)
        rest = self.reading.differences[resource] - residual
        return self.window(resource).allows(rest - high, rest - low)

    def rules_out(self, resource: str, residual: int) -> bool:
        """Whether no timing leaves that residual, even with nothing in doubt."""
        if resource not in self.reading.differences:
            return False
        rest = self.reading.differences[resource] - residual
        return not self.window(resource).allows(
            rest - tolerance(resource), rest + tolerance(resource)
        )

    def allows_all(self, residual: Amounts) -> bool:
        return all(self.allows(one, residual.get(one, 0)) for one in self.reading.differences)

    def matches_later_figure(self) -> bool:
        """Whether it shows, in every resource, a figure that the ledger reached just after it."""
        reading = self.reading
        later = [one for one in self.journal.entries if one.offset > reading.offset]
        return (
            self._reaches([one for one in later if one.at <= reading.at + timing.NEAR], -1)
            is not None
        )

    def matches_earlier_figure(self, series: Series) -> Excuse | None:
        """Likewise one from since the report before or, if that one differed too, lately."""
        reading, since = self.reading, series.judged
        lately = reading.at - timing.NEAR if series.difference else END_OF_TIME
        earlier = [
            one
            for one in reversed(self.journal.entries)
            if one.offset < reading.offset and (one.offset > since.offset or one.at >= lately)
        ]
        undone = self._reaches(earlier, 1)
        if undone is None:
            return None
        return Excuse(
            max(1, reading.at - undone[-1].at), all(one.type == "rusage" for one in undone)
        )

    def _reaches(self, entries: list[Entry], sign: int) -> list[Entry] | None:
        """The first few entries, if undoing them (with sign -1, applying them) is enough."""
        if self.is_in_order:
            return None
        rest, moving = dict(self.reading.differences), []
        for entry in entries:
            effects = {name: effect(entry, self.reading.basis, name) for name in rest}
            if any(effects.values()):
                moving.append(entry)
                rest = {name: by + sign * effects[name] for name, by in rest.items()}
                if not any(without_residue(rest).values()):
                    return moving
        return None

    def is_excused(self, series: Series, residual: int = 0) -> bool:
        """Whether the ledger had this one figure lately, and since the report before."""
        if self.is_in_order:
            return False
        reading = self.reading
        rest: int = reading.differences[series.resource] - residual
        for entry in reversed(self.journal.entries):
            if entry.offset <= series.judged.offset or reading.at - entry.at > timing.MAX_DISORDER:
                break
            if entry.offset < reading.offset:
                rest += effect(entry, reading.basis, series.resource)
                if is_residue(series.resource, rest):
                    return True
        return False

    def under(self, types: int, shift: int) -> Amounts:
        """The differences, had the ledger taken the events by their dates, some of them shifted."""
        seen = self._dates.seen(types, shift)
        differences = self.reading.differences
        return without_residue(
            {name: by - self.window(name).figure(seen) for name, by in differences.items()}
        )

    def agrees_under(self, shift: Shift) -> bool:
        """A quick test, which adds up the few entries that the shift moves across the report."""
        reading, seen = self.reading, self._dates.seen(shift.types, (shift.low + shift.high) // 2)
        offset: int = reading.offset
        moved = [one for one, was in zip(self.entries, seen) if was != (one.offset < offset)]
        for name, difference in reading.differences.items():
            rest: int = difference
            for one in moved:
                by = effect(one, reading.basis, name)
                rest += by if one.offset < offset else -by
            if not is_residue(name, rest):
                return False
        return True

    def open_thaw(self) -> Thaw | None:
        """The last thaw before the report, if no rebuild or agreeing report has followed it."""
        reading = self.reading
        for thaw in reversed(self.journal.thaws if reading.basis == "charged" else []):
            if thaw.point.offset < reading.offset:
                ended = thaw.ended
                if ended is not None:
                    late = self.near > 0 and not thaw.agreed and reading.at <= ended.at + self.near
                    return thaw if reading.offset < ended.offset or late else None
                recent = reading.at - thaw.point.at <= self._longest_wait
                return thaw if recent or reading.frozen_since else None
        return None

    def awaits_rebuild(self) -> bool:
        """Whether it shows the frozen figure still, with or without the events since the thaw."""
        thaw = self.open_thaw()
        if thaw is not None and self._is_stale is None:
            self._is_stale = self._is_stale_since(thaw)
        return thaw is not None and bool(self._is_stale)

    def _is_stale_since(self, thaw: Thaw) -> bool:
        reading = self.reading
        moved_on = held = True
        for resource, difference in reading.differences.items():
            margin = self._margin(thaw, resource)
            moved_on &= abs(difference - thaw.stale.get(resource, 0)) <= margin
            held &= abs(reading.reported[resource] - thaw.held.get(resource, 0)) <= margin
        return moved_on or held

    def has_moved_since(self, thaw: Thaw, series: list[Series]) -> bool:
        """Poor timing blurs how far off a waiting scheduler is, but that amount does not change."""
        reading = self.reading
        if not self.near or self.is_at_edge:
            return False
        if reading.frozen_since:
            return any(
                is_deep_in_freeze(self, one) and reading.reported[one.resource] != one.judged_figure
                for one in series
            )
        return not self.allows_all({}) and any(
            one.judged.at > thaw.point.at + self.near
            and reading.reported[one.resource] != one.judged_figure
            and abs(reading.differences[one.resource] - one.difference)
            > self._blur(one.judged, one.resource) + self._blur(self._anchor, one.resource)
            for one in series
        )

    def _margin(self, thaw: Thaw, resource: str) -> int:
        """Mistiming at the freeze or the thaw stays in the figure until the rebuild."""
        edges = [
            LogPoint(one.offset, one.at)
            for one in (self.journal.entries if self.near else [])
            if _is_edge(one) and thaw.froze.offset <= one.offset <= thaw.point.offset
        ]
        return sum([self._blur(point, resource) for point in (self._anchor, *edges)])

    def _blur(self, point: LogPoint, resource: str) -> int:
        """The most that timing and doubt can add to the charged figure there, or take from it."""
        entries = entries_near(self.journal, point, self.near) if self.near else []
        spans = (
            Window(entries, point.offset, "charged", resource).bounds(),
            doubts.slack(self.journal, "charged", resource, point.at, self.near),
        )
        return sum([max(-low, high) for low, high in spans]) + tolerance(resource)


def _is_edge(entry: Entry) -> bool:
    return entry.type == "worker_status"


def is_deep_in_freeze(case: Case, series: Series) -> bool:
    """Whether the report before this one was well into the same freeze too."""
    since, judged = case.reading.frozen_since, series.judged
    near = case.near or timing.NEAR
    return since is not None and judged.offset > since.offset and judged.at > since.at + near
