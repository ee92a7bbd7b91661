"""A job's part in each resource, as a chain.

There are millions of jobs, in few sizes, and most resources are never sampled. So a chain begins
with the job's own holds, which have samples, and ends with shared ones, which never change:

    job a -> mem: 4 GiB, sample 5 GiB --+
                                        +-> cpu: 2 -> gpu: 1
    job b -> mem: 8 GiB, sample 1 GiB --+
"""

from sys import intern
from typing import Final, final

from mypy_extensions import mypyc_attr

from resledger.projections.fold.saved import SavedHold

ABSENT: Final = -1  # Less than every amount.
_MOST_SHARED: Final = 1 << 14


@final
@mypyc_attr(acyclic=True)
class Hold:
    __slots__ = ("next", "reserved", "resource", "sample")

    def __init__(self, resource: str, reserved: int, sample: int, rest: "Hold | None") -> None:
        self.resource = intern(resource)  # Or a million jobs would each keep their own "mem".
        self.reserved = reserved
        self.sample = sample
        self.next = rest

    def __del__(self) -> None:
        # Or it is freed within this one, and mypyc corrupts memory where 50 acyclic objects nest.
        self.next = None

    def reservation(self) -> int:
        return self.reserved if self.reserved > 0 else 0

    def charge(self) -> int:
        """Rule 2: the larger of the reservation and the last sample, either being 0 if absent."""
        larger = self.sample if self.sample > self.reserved else self.reserved
        return larger if larger > 0 else 0


_shared: Final[dict[tuple[str, int, Hold | None], Hold]] = {}


def chain(holds: list[SavedHold], rest: Hold | None = None) -> Hold | None:
    first = rest
    for resource, reserved, sample in reversed(holds):
        if sample == ABSENT:
            first = _share(resource, reserved, first)
    for resource, reserved, sample in reversed(holds):
        if sample != ABSENT:
            first = Hold(resource, reserved, sample, first)
    return first


def _share(resource: str, reserved: int, rest: Hold | None) -> Hold:
    hold = _shared.get((resource, reserved, rest))
    if hold is None:
        if len(_shared) >= _MOST_SHARED:
            _shared.clear()
        hold = _shared[resource, reserved, rest] = Hold(resource, reserved, ABSENT, rest)
    return hold


def without(first: Hold | None, shared: Hold | None) -> Hold | None:
    """Of shared holds, of which only those before it need to be made again."""
    if shared is None:
        return first
    holds = unchain(first)
    before = holds[: holds.index(shared)]
    return chain([(one.resource, one.reserved, ABSENT) for one in before], shared.next)


def unchain(hold: Hold | None) -> list[Hold]:
    holds = []
    while hold is not None:
        holds.append(hold)
        hold = hold.next
    return holds


def find_hold(hold: Hold | None, resource: str) -> Hold | None:
    while hold is not None and hold.resource != resource:
        hold = hold.next
    return hold


def are_equal(mine: Hold | None, theirs: Hold | None) -> bool:
    while mine is not theirs:
        if mine is None or theirs is None or mine.resource != theirs.resource:
            return False
        if mine.reserved != theirs.reserved or mine.sample != theirs.sample:
            return False
        mine, theirs = mine.next, theirs.next
    return True
