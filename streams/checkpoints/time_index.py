"""A coarse index of one partition, by which a question about the past leaves most of it unread."""

from collections.abc import Callable
from typing import Final, final

from resledger.schemas.events import MAX_LONG, MIN_LONG, Round
from resledger.streams.log.decode import Decoded

Stretch = tuple[int, int, int]  # Its earliest time, and its least and greatest round number.

_EMPTY: Final = (MAX_LONG, MAX_LONG, MIN_LONG)
_MOST_STRETCHES: Final = 512


@final
class Outline:
    """Stretches of `size` offsets each. One may seem to hold more than it does, but never less."""

    def __init__(self, size: int = 256, stretches: list[Stretch] | None = None) -> None:
        self.size = size
        self.stretches = stretches or []

    def note(self, start: int, batch: Decoded) -> None:
        earliest, least, greatest = _EMPTY
        for _, event in batch.events:
            earliest = min(earliest, event.at)
            if type(event) is Round:
                least, greatest = min(least, event.round), max(greatest, event.round)
        if batch.rejected:  # They count at any moment, and a later release may read them.
            earliest, least, greatest = 0, MIN_LONG, MAX_LONG
        while batch.end > self.size * _MOST_STRETCHES:
            pairs = zip(self.stretches[::2], [*self.stretches[1::2], _EMPTY])
            self.size, self.stretches = 2 * self.size, [_join(one, other) for one, other in pairs]
        for number in range(start // self.size, (batch.end - 1) // self.size + 1):
            self.stretches += [_EMPTY] * (number + 1 - len(self.stretches))
            self.stretches[number] = _join(self.stretches[number], (earliest, least, greatest))

    def dated_after(self, at: int, end: int) -> list[range]:
        return self._where(lambda stretch: stretch[0] > at, end)

    def without_round(self, number: int, end: int) -> list[range]:
        return self._where(lambda stretch: not stretch[1] <= number <= stretch[2], end)

    def _where(self, test: Callable[[Stretch], bool], end: int) -> list[range]:
        """`end` is how far the outline was made, which may be within its last stretch."""
        return [
            range(number * self.size, min(end, (number + 1) * self.size))
            for number, stretch in enumerate(self.stretches)
            if test(stretch)
        ]


def _join(one: Stretch, other: Stretch) -> Stretch:
    return min(one[0], other[0]), min(one[1], other[1]), max(one[2], other[2])
