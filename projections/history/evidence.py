"""What the log says of a job on a worker, and what a recorder saves. Amounts are the fold's."""

from typing import Final

from msgspec import Struct

from resledger.projections.fold.facts import Labels
from resledger.projections.fold.saved import SavedFacts
from resledger.schemas.times import END_OF_TIME

OPEN: Final = END_OF_TIME + 1  # The end of what has not ended.

JobKey = tuple[str, str]  # A worker and a job.


class Holding(Struct, frozen=True, gc=False, array_like=True):
    resource: str
    reserved: int
    devices: tuple[str, ...] | None
    peak: int | None  # Of its samples.
    mean: int | None
    exceeded_in: int | None  # The start of the run, if a sample was above the reservation.
    overage_area: int | None  # By how much, times microseconds, if that is known.


class Stretch(Struct, frozen=True, gc=False, array_like=True):
    """A part of a run in which nothing changed but its samples."""

    start: int
    end: int
    labels: Labels
    estimated: bool
    suspended: bool
    holdings: list[Holding]


class Observed(Struct, frozen=True, gc=False, array_like=True, tag=0):
    """A run as its starts, resizes and finishes imply it. Those of one job never overlap."""

    start: int
    end: int
    stretches: list[Stretch]


class Record(Struct, frozen=True, gc=False, array_like=True, tag=1):
    """A run as the scheduler accounted for it."""

    start: int
    end: int
    labels: Labels
    reserved: dict[str, int]
    suspensions: list[tuple[int, int]]
    continued: bool
    at: int  # When it was made.


Evidence = Observed | Record

SavedMeter = tuple[str, int, int, int, float, int, int, int, int, bool]


class SavedRun(Struct, gc=False, array_like=True):
    start: int
    limit: int
    since: int
    changed_at: int
    contested: bool
    stretches: tuple[Stretch, ...]
    meters: list[SavedMeter]


class SavedTrack(Struct, gc=False, array_like=True):
    name: str
    facts: SavedFacts
    runs: dict[str, SavedRun]
    closed_until: int
    skipped_until: int
