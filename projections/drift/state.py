"""What drift remembers of a worker besides its journal. All of it goes into checkpoints."""

from typing import Final, NamedTuple

from msgspec import Struct, field

from resledger.projections.drift.journal import Amounts
from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.log_point import LogPoint
from resledger.schemas.events import Basis, Kind
from resledger.schemas.rows import Cause, Victim

# The evidence that makes a run an episode, in bits: chances of 1 in 10,000 and 1 in 100 million.
STRICT_PROOF: Final = 13.3
LENIENT_PROOF: Final = 26.6


class Reading(Struct, frozen=True, gc=False, array_like=True):
    """A report, beside the ledger as it stood at that place in the log."""

    offset: int
    at: int
    basis: Basis
    reported: Amounts
    differences: Amounts
    frozen_since: LogPoint | None  # Always None on a basis that no freeze holds.
    in_order: bool  # Its producer says that it neither lags the log nor runs ahead.


class Record(Struct, gc=False, array_like=True):
    """How often one timing has predicted the reports that came close to an event."""

    hits: int = 0
    misses: int = 0


class Shift(Struct, frozen=True, gc=False, array_like=True):
    """A steady timing: events of some types take effect `low` to `high` after their dates."""

    types: int  # Which of `timing.SHIFTED_TYPES`.
    low: int
    high: int
    residual: Amounts = {}  # What it left of the last report's difference, if anything.
    failed: bool = False  # It has missed once, and goes if it misses again.


class Timing(Struct, gc=False, omit_defaults=True):
    disorder: int = 0  # The most by which one event has lately overtaken another.
    lag: int = 0  # The same, where one of the two was a report.
    worst: int = 0  # The greatest disorder ever.
    shown_at: int = NEVER
    harmless_skew: int = 0  # A disorder past judging, through which the reports still agreed.
    in_log_order: Record = field(default_factory=Record)
    steady: Record = field(default_factory=Record)
    shifts: list[Shift] = []  # Those that have predicted every report so far.
    strikes: int = 0  # How many reports none of them predicted.
    dropped: dict[str, int] = {}
    unjudged: int = 0


class EventPoint(Struct, frozen=True, gc=False, array_like=True):
    type: str
    offset: int
    at: int


class Effect(Struct, frozen=True, gc=False, array_like=True):
    """What one mistake at one event would add to the difference."""

    event: EventPoint | None
    job: str | None
    amounts: Amounts


class Fit(Struct, frozen=True, gc=False, array_like=True):
    """The ways in which one cause accounts for a change."""

    cause: Cause
    certain: list[Effect]  # In every way.
    possible: list[Effect]  # In some way.
    count: int  # Of those, since only the first are kept.
    exact: bool  # Too exact to be chance.
    convincing: bool  # Exact, or among so few events that it may name a job.
    whole: bool  # It takes every event that could have been mishandled like this.


class Change(Struct, gc=False, array_like=True):
    """One in the difference, in all the resources of a report. Each episode shows its part."""

    basis: Basis
    since: LogPoint
    at: int
    amounts: Amounts
    fits: list[Fit]
    window: list[EventPoint]
    confirmed: bool  # Until then it may be the timing's doing.
    likely: bool  # It may be shown all the same.
    harmless: bool
    near: int = 0  # The allowance under which it was found.
    lag_free: bool = False  # No lag can have made it, as deep in a freeze.
    seen_until: int = NEVER  # The last report that showed the residual which it left.
    overtaken: list[str] = []  # Its suspects that had another event just after the report.
    undone: list[int] = []  # The offsets of missed events that were applied after all.
    victims: list[Victim] = []


class Observation(Struct, frozen=True, gc=False, array_like=True):
    """A report that differed, as one of its resources saw it."""

    offset: int  # Of its reading, which is kept once for all its resources.
    stands: bool  # It differed just as the one before did.
    grows: bool
    excused: bool  # It is a figure that the ledger had since the one before.


class Run(Struct, gc=False, array_like=True):
    """Successive reports of one series that differ with one sign."""

    first_seen: int
    last_seen: int
    peak: int
    odds: float  # In bits, against one more report differing by chance.
    allowance: int  # For timing, when it began.
    reports: int = 0
    waiting: bool = False  # It has shown a scheduler that awaits its rebuild.
    # The evidence if the log's order can be trusted, and the evidence whatever the timing.
    unexcused: int = 0
    strict: float = 0.0
    lenient: float = 0.0
    counted: int = 0
    counted_at: int = NEVER
    ungraded: list[Observation] = []  # Until the events near them have had time to arrive.
    excusable: bool = True  # Timing could account for each report so far.
    ran_ahead: int = 0  # How many reports showed a figure that the ledger reached only later.
    wavered: int = 0  # How often it moved as lag does, and as a standing difference does not.
    moved_in_freeze: int = NEVER  # The offset of a freeze, deep in which the figure changed.
    evidence_lost: bool = False

    @property
    def is_drift(self) -> bool:
        return self.reports > 1 and (
            self.unexcused > 0 or self.strict >= STRICT_PROOF or self.is_proven
        )

    @property
    def is_proven(self) -> bool:
        """Whatever the timing."""
        return self.lenient >= LENIENT_PROOF

    @property
    def is_episode(self) -> bool:
        return self.is_drift or (self.reports > 1 and self.waiting)


class Series(Struct, gc=False, array_like=True):
    """The reports of one worker, resource and basis."""

    resource: str
    basis: Basis
    reported: int = 0
    ledger: int = 0
    reported_at: int = 0
    reports: int = 0
    unconfirmed: int = 0
    # The last report that was judged: its figure, its difference, and the residual of that.
    judged: LogPoint = LogPoint(NEVER, NEVER)
    judged_figure: int = 0
    difference: int = 0
    residual: int = 0
    run: Run | None = None
    # Points, as `chart_points` packs them.
    recent: bytes = b""
    incident: bytes = b""  # The lead-up to its latest episode, and that episode's beginning.
    frozen: bool = False  # At its latest point.
    largest: int = 0  # Of the ledger's figures that had a fraction, and that a report missed.


class Ended(Struct, frozen=True, gc=False, array_like=True):
    """An episode that a flaw of timing, once it shows, would withdraw."""

    resource: str
    basis: Basis
    first_seen: int
    peak: int
    allowance: int
    strict_only: bool


class Withheld(NamedTuple):
    first: int
    last: int
    reports: int


class Removal(NamedTuple):
    at: int
    grace_until: int  # A report dated by then may have been on its way.


class Comparison(Struct, gc=False, omit_defaults=True):
    series: list[Series] = []
    timing: Timing = field(default_factory=Timing)
    pending: list[Reading] = []  # Waiting for late events.
    ungraded: dict[int, Reading] = {}  # By offset, for the runs' observations.
    changes: list[Change] = []
    ended: list[Ended] = []
    baffled: bool = False  # A change has fitted no mistake.
    differed_at: int = NEVER
    causes: list[Cause] = []  # Those that fitted the last change.
    withheld: dict[str, Withheld] = {}  # By reason.
    kind: Kind = "machine"  # The worker's, for its episodes.
    removal: Removal | None = None  # The worker's latest.
