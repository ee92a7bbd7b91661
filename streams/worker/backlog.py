"""Reading a little ahead of the fold, so that what a query waits for can be folded first."""

import asyncio
from collections.abc import Container
from typing import Final

from resledger.streams.log.protocol import Record, RecordBatch

_MOST_RECORDS: Final = 10_000
_ENOUGH_RECORDS: Final = 1000  # For one turn of the fold, which an urgent partition must wait for.
_MOST_BATCHES: Final = 100  # Which is what bounds memory when records are large.


class Backlog:
    """For one reader and one fold. Each partition's batches leave in the order that they came."""

    def __init__(self) -> None:
        self.filled = asyncio.Event()  # Set while it holds a batch.
        self._batches: list[RecordBatch] = []
        self._records = 0
        self._taken = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._records >= _MOST_RECORDS or len(self._batches) >= _MOST_BATCHES

    async def put(self, batch: RecordBatch) -> None:
        self._batches.append(batch)
        self._records += len(batch.records)
        self.filled.set()
        while self.is_full:
            self._taken.clear()
            await self._taken.wait()

    def take(self, urgent: Container[int], barred: Container[int] = ()) -> RecordBatch | None:
        """The oldest records of an urgent partition, or else the oldest that are not barred.

        Short batches are joined. That costs less for each record, so a fold that falls behind
        gets quicker.
        """
        free = [one for one in self._batches if one.partition not in barred]
        if not free:
            return None
        first = next((one for one in free if one.partition in urgent), free[0])
        records: list[Record] = []
        end, left = first.end, []
        for one in self._batches:
            if one.partition == first.partition and len(records) < _ENOUGH_RECORDS:
                records += one.records
                end = one.end
            else:
                left.append(one)
        self._batches, self._records = left, self._records - len(records)
        self._taken.set()
        if not left:
            self.filled.clear()
        return RecordBatch(first.partition, records, end)
