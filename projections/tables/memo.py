"""Something derived from each of a shard's workers, and derived again only when that changes."""

from collections.abc import Callable
from typing import Generic, TypeVar

from resledger.projections.shard.shard import Shard

T = TypeVar("T")


class Memo(Generic[T]):
    def __init__(self) -> None:
        self.values: dict[str, list[T]] = {}  # By worker. Most have none, and are left out.
        self._offset: int | None = None
        self._basis: object = None
        self._stale: set[str] = set()

    def refresh(
        self,
        shard: Shard,
        derive: Callable[[str], list[T]],
        basis: object = None,
        most: int | None = None,
    ) -> bool:
        """Returns whether `most` workers were enough. Another `basis` changes every worker."""
        is_known = self._offset is not None and basis is self._basis
        changed = shard.changed_since(self._offset or 0) if is_known else None
        self._stale.update([*shard.pools, *self.values] if changed is None else changed)
        self._offset, self._basis = shard.offset, basis
        for _ in range(min(len(self._stale), most or len(self._stale))):
            name = self._stale.pop()
            self.values.pop(name, None)
            if name in shard.pools and (found := derive(name)):
                self.values[name] = found
        return not self._stale
