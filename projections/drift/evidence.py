"""What drift detection remembers of a worker. `clues` and `drift` keep it up."""

from bisect import bisect_right

from msgspec import Struct

from resledger.schemas.events import Basis
from resledger.schemas.rows import Cause


class Clue(Struct, frozen=True, gc=False, array_like=True):
    cause: Cause
    type: str
    at: int
    offset: int
    job: str | None
    move: dict[str, int]  # What the mistake would add to the difference.
    move_reserved: dict[str, int] | None  # The same for a scheduler that counts reservations.
    adds_up: bool  # False if `move` holds only when no like event was mishandled with it.
    shows_at: int  # The offset after which a report would show it. Usually the event's own.


class Trail(Struct, gc=False, omit_defaults=True):
    clues: list[Clue] = []
    lost_until: int = -1  # Clues up to this offset were dropped for want of room.
    # What a scheduler with no freeze guard would hold: fresh accounts, and skipped samples.
    pushed: dict[str, bool] = {}
    skipped: dict[str, dict[str, int]] = {}
    first_skipped: Clue | None = None
    differs: bool = False  # Whether the last report did.
    released: dict[str, Clue] = {}
    unsampled_push: Clue | None = None  # The first resync since the last accepted tick.
    unsampled: dict[str, bool] = {}  # The jobs over their reservations that such resyncs listed.
    thaw: Clue | None = None  # Until the next rebuild. Its `move` is the pool that was frozen.

    def between(self, after: int, until: int) -> list[Clue]:
        return self.clues[self._index(after) : self._index(until)]

    def forget(self, until: int) -> None:
        del self.clues[: self._index(until)]

    def _index(self, offset: int) -> int:
        return bisect_right(self.clues, offset, key=lambda clue: clue.shows_at)


class Reading(Struct, frozen=True, gc=False):
    """A report, as one of its resources sees it."""

    offset: int
    differences: dict[str, int]  # For every resource that the report names.
    beyond_lag: bool = False
    saturated: bool = False


class Suspect(Struct, frozen=True, gc=False):
    """An explanation: a cause, and the first event that it says was mishandled."""

    cause: Cause
    job: str | None
    type: str
    at: int
    offset: int


class Run(Struct, gc=False):
    first_seen: int
    last_seen: int
    peak: int
    earlier: int
    before: Reading
    readings: list[Reading] = []  # Emptied once more reports could not change `suspects`.
    reports: int = 0
    beyond_lag: bool = False
    past_rebuild: bool = False
    settled: bool = False
    clues_lost: bool = False
    suspects: list[Suspect] = []

    @property
    def is_episode(self) -> bool:
        return self.reports > 1 and self.beyond_lag


class Gauge(Struct, gc=False):
    """The reports of one worker, resource and basis."""

    resource: str
    basis: Basis
    last: Reading
    earlier: int = -1  # The offset of the report before `last`.
    low: int = 0  # The range that the ledger's figure has covered since `last`.
    high: int = 0
    reported: int = 0
    reported_at: int = 0
    reports: int = 0
    unconfirmed: int = 0
    run: Run | None = None
    # Points, as `history` packs them.
    recent: bytes = b""
    incident: bytes = b""  # The lead-up to its latest episode, and that episode's beginning.
    frozen: bool = False  # At its latest point.

    @property
    def may_lag(self) -> bool:
        """A fault that a round heals at once is unconfirmed too, but lag is so far more often."""
        return self.unconfirmed > 1 + self.reports // 20
