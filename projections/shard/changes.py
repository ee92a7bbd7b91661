"""Which workers' rows may have changed since an offset, at no cost to the fold.

A pool already holds the offset of its latest event. So only the rare changes that no event of the
worker's own makes, such as a round's, are noted here.
"""

from collections.abc import Iterable, Mapping
from typing import Final

from resledger.projections.fold.pool import Pool

_MOST_NOTED: Final = 20_000


class ChangedWorkers:
    def __init__(self) -> None:
        self.known_from = 0  # A checkpoint does not say when its workers changed.
        self._noted: dict[str, int] = {}

    def note(self, workers: Iterable[str], offset: int) -> None:
        self._noted.update(dict.fromkeys(workers, offset))
        if len(self._noted) > _MOST_NOTED:
            self._noted, self.known_from = {}, offset + 1

    def since(self, offset: int, pools: Mapping[str, Pool]) -> set[str] | None:
        """None if any worker may have."""
        if offset < self.known_from:
            return None
        by_events = {name for name, pool in pools.items() if pool.offset >= offset}
        return by_events | {name for name, at in self._noted.items() if at >= offset}
