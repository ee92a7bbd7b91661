"""A recorder's state as plain values. Apart from it, as mypyc cannot compile a Struct."""

from msgspec import Struct

from resledger.projections.history.changes import Aspects
from resledger.projections.history.states import State


class Clock(Struct, frozen=True):
    """What one partition knows of the cluster's time."""

    round_at: int
    latest: list[int]  # The times of the two workers that are furthest on.


class SavedRecorder(Struct):
    forgotten_until: int
    states: dict[str, State]
    counters: set[str]
    aspects: dict[str, Aspects]
    statuses: dict[str, tuple[str, str | None]]
    round_at: int
    rejected: int
    numbers: tuple[int, int, int]  # Of the next evidence, change and verdict.
