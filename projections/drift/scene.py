"""The events between two reports, laid out for `mistakes` to predict what each would do."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from resledger.projections.drift.case import effect
from resledger.projections.drift.journal import NO_SIZE, Amounts, Entry, JobChange, Journal
from resledger.projections.drift.state import EventPoint, Reading
from resledger.projections.fold.arithmetic import minus
from resledger.projections.fold.facts import Worker
from resledger.projections.fold.fixed_point import may_be_rounded
from resledger.schemas.events import Basis
from resledger.schemas.rows import Cause


class Move(NamedTuple):
    """What one event did to one job, on the report's basis."""

    kind: str
    event: EventPoint
    job: str
    before: Amounts
    after: Amounts
    reserved: Amounts  # Before the event, or after it if the job was not running.

    @property
    def amounts(self) -> Amounts:
        return minus(self.after, self.before)


def point(entry: Entry) -> EventPoint:
    return EventPoint(entry.type, entry.offset, entry.at)


@dataclass
class Scene:
    reading: Reading
    since: int  # The offset of the report before.
    entries: list[Entry]  # With the rounds.
    target: Amounts  # The change to account for.
    previous: Amounts  # The residual before it.
    journal: Journal
    worker: Worker  # As it is now.
    reports: int  # How many it has had.
    last_causes: list[Cause]

    @property
    def basis(self) -> Basis:
        return self.reading.basis

    @cached_property
    def moves(self) -> list[Move]:
        """Kinds: start, end, resize, listed (by a resync), sample, start or end again, unknown end.

        On a frozen pool they are all of the kind frozen, and then come again at the thaw.
        """
        moves: list[Move] = []
        for entry in self.entries:
            if entry.frozen and self.basis == "charged":
                moves += [
                    one._replace(kind="frozen") for one in self._moves(entry) if one.kind in _REAL
                ]
                continue
            if entry.jump is not None and self.basis == "charged":
                moves += [
                    one for frozen in self.freeze_before(entry) for one in self._moves(frozen)
                ]
            moves += self._moves(entry)
        return moves

    @cached_property
    def is_rounded(self) -> bool:
        """Then the right sum may miss the target by a little."""
        sizes = [self.target, *(size for one in self.moves for size in (one.before, one.after))]
        return any(may_be_rounded(name, n) for size in sizes for name, n in size.items())

    def freeze_before(self, entry: Entry) -> list[Entry]:
        """The entries of the freeze that goes on until just before this one."""
        frozen: list[Entry] = []
        for earlier in reversed(self.journal.entries):
            if earlier.offset < entry.offset:
                if not earlier.frozen:
                    break
                frozen.append(earlier)
        return frozen[::-1]

    @cached_property
    def figures(self) -> list[tuple[Entry | None, Amounts]]:
        """The ledger's figure before the first entry, and after each one up to the report."""
        reading = self.reading
        figure = {name: reading.reported[name] - reading.differences[name] for name in self.target}
        figures: list[tuple[Entry | None, Amounts]] = []
        for entry in reversed(self.entries):
            if entry.offset < reading.offset:
                figures.append((entry, figure))
                figure = {name: n - effect(entry, self.basis, name) for name, n in figure.items()}
        return [(None, figure), *reversed(figures)]

    def leaving(self, residual: Amounts) -> Amounts:
        """The change that would bring the residual to this."""
        return minus(residual, self.previous)

    def _moves(self, entry: Entry) -> Iterator[Move]:
        event = point(entry)
        for change in entry.changes:
            old, new = change.before or NO_SIZE, change.after or NO_SIZE
            before, after = old.on(self.basis), new.on(self.basis)
            for kind in _kinds(entry, change):
                reserved = (new if kind.startswith("start") else old).reserved
                yield Move(
                    kind,
                    event,
                    change.job,
                    {} if kind == "start" else before,
                    {} if kind == "end" else after,
                    reserved,
                )
        for one in entry.samples if self.basis == "charged" else ():
            if one.taken:
                charges = {one.resource: one.before}, {one.resource: one.after}
                yield Move("sample", event, one.job, *charges, {one.resource: one.reserved or 0})


_REAL = frozenset({"start", "end", "resize"})


def _kinds(entry: Entry, change: JobChange) -> list[str]:
    before, after = change.before, change.after
    if entry.repeat:
        return ["end again" if after is None else "start again"]
    if before is None or after is None:
        return ["start" if after else "end" if before else "unknown end"]
    if entry.type == "job_started":
        return ["end", "start"]
    return ["listed"] * (entry.type == "resync") + ["resize"] * (before != after)
