"""What each of a worker's recent events did to its jobs. `recorder` writes it.

The ledger keeps only the present. To ask what a scheduler would show had it seen the events a
little earlier or later, or had it mishandled one, drift needs each event's effect.
"""

from fractions import Fraction
from typing import Final

from msgspec import Struct

from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.fixed_point import scale
from resledger.projections.fold.log_point import LogPoint
from resledger.schemas.events import Basis
from resledger.schemas.rows import Victim

Amounts = dict[str, int]  # In fixed point, like all of drift's figures.

_UNMISTAKABLE_BITS: Final = 8


class Size(Struct, frozen=True, gc=False, array_like=True):
    """What a job counts for, on each basis."""

    reserved: Amounts
    charged: Amounts
    distinct: Amounts

    def on(self, basis: Basis) -> Amounts:
        amounts: Amounts = getattr(self, basis)
        return amounts


NO_SIZE: Final = Size({}, {}, {})


class JobChange(Struct, frozen=True, gc=False, array_like=True):
    job: str
    before: Size | None  # None if it was not running. A finish of an unknown job has neither.
    after: Size | None


class Sample(Struct, frozen=True, gc=False, array_like=True):
    """One that changed a charge, or that the ledger did not take."""

    job: str
    resource: str
    reserved: int | None  # None if the job was not running.
    before: int  # The charge.
    after: int  # The new charge, or if it was not taken, the sample.
    taken: bool


class Entry(Struct, frozen=True, gc=False, array_like=True):
    type: str
    offset: int
    at: int
    frozen: bool  # As the event left the worker.
    changes: tuple[JobChange, ...] = ()
    samples: tuple[Sample, ...] = ()
    repeat: bool = False  # Then the ledger made its changes the first time only.
    jump: Amounts | None = None  # At a thaw, by how much the pool caught up.


class Doubt(Struct, gc=False, array_like=True):
    """The scheduler may rightly count `amount` more for a job than the ledger does.

    It arises where the ledger dropped an event, and lasts until a later one settles the matter.
    """

    resource: str
    amount: int
    of_sample: bool
    if_mistimed: bool  # Then it holds only if events are known to be mistimed.
    since: int
    until: int | None = None


class Thaw(Struct, gc=False, array_like=True):
    """A scheduler may keep its frozen figure from a thaw until its next rebuild."""

    froze: LogPoint
    point: LogPoint
    held: Amounts  # The frozen pool.
    stale: Amounts  # How far off such a scheduler is.
    ended: LogPoint | None = None  # At a round, or at a report that agreed.
    agreed: bool = False


class Release(Struct, frozen=True, gc=False, array_like=True):
    """A run that has finished."""

    started_at: int
    overlapped: bool  # It began before the ledger had the end of the last run with its id.
    size: Size
    first_size: Amounts | None


class Journal(Struct, gc=False, omit_defaults=True):
    entries: list[Entry] = []
    kept_after: int = NEVER  # It has every entry after this offset.
    lost: LogPoint | None = None  # The last entry that was dropped for want of room.
    doubts: dict[str, list[Doubt]] = {}  # By job.
    thaws: list[Thaw] = []
    # What outlasts the entries, for mistakes that can show long after their events.
    finishes: int = 0
    released: dict[str, Release] = {}  # The last few.
    sharers: dict[int, list[Victim]] = {}  # By a finish's offset, who still held its devices.
    first_sizes: dict[str, Amounts] = {}  # The reservations that resized jobs began with.
    resync: Entry | None = None  # The last one after which no tick had come.
    resampled: int = NEVER  # The offset of the tick that then came.
    # Events of jobs that are not running, whose starts may be on their way.
    early: dict[str, list[Doubt]] = {}
    tick_at: int = NEVER
    doubted_at: int = NEVER  # Of the last tick that the scheduler may have taken otherwise.
    sampled: list[str] = []  # Its resources.


def significant_bits(amounts: Amounts) -> int:
    """4 GiB is as round a number as 1 CPU, and 5,437 MiB has 13 bits. A third is round too."""
    counts = [_numerator(abs(n), scale(resource)) for resource, n in amounts.items()]
    return sum((n // (n & -n)).bit_length() for n in counts if n)


def _numerator(amount: int, whole: int) -> int:
    if amount % whole == 0:
        return amount // whole
    return Fraction(amount, whole).limit_denominator(1000).numerator


def is_unmistakable(amounts: Amounts) -> bool:
    """Whether two figures are unlikely to differ by just this much by chance."""
    return significant_bits(amounts) >= _UNMISTAKABLE_BITS
