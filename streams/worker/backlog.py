"""Reading a little ahead of the fold, so that what a query waits for can be folded first."""

import asyncio
from collections.abc import Container
from typing import Final

from resledger.streams.log.protocol import RecordBatch

_MOST_RECORDS: Final = 10_000
_MOST_BATCHES: Final = 100  # Which is what bounds memory when records are large.


class Backlog:
    """For one reader and one fold. Each partition's batches leave in the order that they came."""

    def __init__(self) -> None:
        self.filled = asyncio.Event()  # Set while it holds a batch.
        self._batches: list[RecordBatch] = []
        self._records = 0
        self._taken = asyncio.Event()

    async def put(self, batch: RecordBatch) -> None:
        self._batches.append(batch)
        self._records += len(batch.records)
        self.filled.set()
        while self._records >= _MOST_RECORDS or len(self._batches) >= _MOST_BATCHES:
            self._taken.clear()
            await self._taken.wait()

    def take(self, urgent: Container[int]) -> RecordBatch | None:
        """The oldest batch of an urgent partition, or else the oldest of all."""
        if not self._batches:
            self.filled.clear()
            return None
        first = next((n for n, one in enumerate(self._batches) if one.partition in urgent), 0)
        batch = self._batches.pop(first)
        self._records -= len(batch.records)
        self._taken.set()
        return batch
