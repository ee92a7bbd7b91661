"""A coarse index of one partition, by which a question about the past leaves most of it unread."""

from collections.abc import Callable
from typing import Final, final

from resledger.schemas.batch import EventBatch
from resledger.schemas.events import MAX_LONG, MIN_LONG, Round

IndexBlock = tuple[int, int, int]  # Its earliest time, and its least and greatest round number.

_EMPTY: Final = (MAX_LONG, MAX_LONG, MIN_LONG)
_MOST_BLOCKS: Final = 512


@final
class TimeIndex:
    """Blocks of `size` offsets each. One may seem to hold more than it does, but never less."""

    def __init__(self, size: int = 256, blocks: list[IndexBlock] | None = None) -> None:
        self.size = size
        self.blocks = blocks or []

    def note(self, start: int, batch: EventBatch) -> None:
        earliest, least, greatest = _EMPTY
        for _, event in batch.events:
            at: int = event.at
            if at < earliest:
                earliest = at
            if type(event) is Round:
                least, greatest = min(least, event.round), max(greatest, event.round)
        if batch.rejected:  # They count at any moment, and a later release may read them.
            earliest, least, greatest = 0, MIN_LONG, MAX_LONG
        while batch.end > self.size * _MOST_BLOCKS:
            pairs = zip(self.blocks[::2], [*self.blocks[1::2], _EMPTY])
            self.size, self.blocks = 2 * self.size, [_join(one, other) for one, other in pairs]
        for number in range(start // self.size, (batch.end - 1) // self.size + 1):
            self.blocks += [_EMPTY] * (number + 1 - len(self.blocks))
            self.blocks[number] = _join(self.blocks[number], (earliest, least, greatest))

    def dated_after(self, at: int, end: int) -> list[range]:
        return self._where(lambda block: block[0] > at, end)

    def without_round(self, number: int, end: int) -> list[range]:
        return self._where(lambda block: not block[1] <= number <= block[2], end)

    def _where(self, test: Callable[[IndexBlock], bool], end: int) -> list[range]:
        """`end` is how far the index was made, which may be within its last block."""
        return [
            range(number * self.size, min(end, (number + 1) * self.size))
            for number, block in enumerate(self.blocks)
            if test(block)
        ]


def _join(one: IndexBlock, other: IndexBlock) -> IndexBlock:
    return min(one[0], other[0]), min(one[1], other[1]), max(one[2], other[2])
