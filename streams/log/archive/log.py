"""A whole log: the records that Kafka or SQLite still holds, and before them the archived ones.

A read goes to the live log first, so one that needs no archive pays nothing for it. Where records
turn out to be gone, at its start or in its middle, it goes on from the same offset in the archive.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing

from resledger.schemas.errors import LedgerError, Unavailable
from resledger.schemas.events import MAX_LONG
from resledger.schemas.position import TOPOLOGY, Position
from resledger.streams.log.archive import places
from resledger.streams.log.archive.catalog import (
    ArchiveFile,
    Catalog,
    file_in,
    fingerprint,
    note_of,
)
from resledger.streams.log.protocol import LiveLog, Message, RecordBatch, RecordsGone

Batches = AsyncGenerator[RecordBatch, None]


class WholeLog:
    def __init__(self, live: LiveLog) -> None:
        self.live = live
        self.address, self.partitions = live.address, live.partitions
        self._catalog = Catalog()
        self._reading_notes = asyncio.Lock()
        self._chains: dict[int, list[ArchiveFile]] = {}  # As they were last found.

    async def ends(self) -> Position:
        return await self.live.ends()

    async def extent(self) -> tuple[Position, Position]:
        return await self.live.extent()

    async def append(self, messages: Sequence[Message]) -> Position:
        return await self.live.append(messages)

    async def appended_since(self, partitions: Iterable[int], ms: int) -> Position:
        found = await self.live.appended_since(partitions, ms)
        starts = await self.live.starts()
        at_the_start = [p for p in found if starts[p] and found[p] <= starts[p]]
        for partition, chain in (await self.chains(at_the_start)).items():
            if file := next((one for one in chain if one.latest_ms >= ms), None):
                async for batch in _read_file(file, file.start, file.end):
                    since = (record.offset for record in batch.records if record.timestamp >= ms)
                    found[partition] = min(found[partition], next(since, MAX_LONG))
        return found

    async def read(self, start: Mapping[int, int], end: Mapping[int, int] | None = None) -> Batches:
        reached = dict(start)
        while True:
            behind = self._behind(reached, end)
            batches = self.live.read({p: reached[p] for p in reached if p not in behind}, end)
            if behind:
                # One partition at a time, to bound memory. Those in the live log do not wait.
                first = min(behind)
                stop = MAX_LONG if end is None else end[first]
                batches = _beside(_read_chain(behind[first], reached[first], stop), batches)
            try:
                async with aclosing(batches):
                    async for batch in batches:
                        self._check_seam(batch)
                        reached[batch.partition] = batch.end
                        yield _without_notes(batch)
                if not behind:
                    return
            except (RecordsGone, places.ArchiveError):
                await self.chains(reached)  # It may have been trimmed again, or its archive moved.
                now = self._behind(reached, end)
                if all(chain == behind.get(partition) for partition, chain in now.items()):
                    raise

    async def chains(self, partitions: Iterable[int]) -> dict[int, list[ArchiveFile]]:
        """For each partition that was trimmed, the files from offset 0 to its live records."""
        found: dict[int, list[ArchiveFile]] = {}
        left = [partition for partition in partitions if partition != TOPOLOGY]
        while left:
            starts = await self.live.starts()  # First, since a note comes before its trim.
            if not any(starts[partition] for partition in left):
                break
            ends = await self._read_notes()
            try:
                while left:
                    if chain := await self._chain(left[-1], starts[left[-1]], ends[left[-1]]):
                        found[left[-1]] = self._chains[left[-1]] = chain
                    left.pop()
            except RecordsGone:
                if await self.live.starts() == starts:
                    raise
        return found

    async def spare_files(self, starts: Mapping[int, int]) -> list[ArchiveFile]:
        """Those whose records are still live. After a crash, only some replicas may have them."""
        await self._read_notes()
        return self._catalog.beyond(starts)

    async def note(self, files: Sequence[ArchiveFile]) -> None:
        """Say where these files are, and return once every reader can see that."""
        written = await self.live.append([note_of(file) for file in files])
        if (await self.live.extent())[1][TOPOLOGY] < written[TOPOLOGY]:
            ends = await self.live.ends()  # Waits for the transaction that hides them, or names it.
            if ends[TOPOLOGY] < written[TOPOLOGY]:
                raise Unavailable(f"{self.address} does not show the note of its archive")

    async def trim(self, file: ArchiveFile) -> None:
        """Delete the live records up to the end of a file that has been stored and read back."""
        await self.note([file])
        try:
            if not await self._precedes_live_record(file):
                raise LedgerError(f"{self.address} was created again while it was being archived")
        except RecordsGone:
            if (await self.live.starts())[file.partition] <= file.end:  # Or another run is ahead.
                raise
        else:
            await self.live.trim(file.partition, file.end)

    def _behind(
        self, reached: Mapping[int, int], end: Mapping[int, int] | None
    ) -> dict[int, list[ArchiveFile]]:
        """The chains of those partitions whose next wanted record is in the archive."""
        return {
            p: chain
            for p, chain in self._chains.items()
            if p in reached and reached[p] < min(chain[-1].end, MAX_LONG if end is None else end[p])
        }

    def _check_seam(self, batch: RecordBatch) -> None:
        """Reading an archive can take long enough for another log to take this one's name."""
        if batch.records and (chain := self._chains.get(batch.partition)):
            first, last = batch.records[0], chain[-1]
            if first.offset == last.end and fingerprint(first) != last.next_record:
                raise LedgerError(f"{self.address} was created again while it was being read")

    async def _read_notes(self) -> Position:
        """Returns how far the log can be read."""
        async with self._reading_notes:
            _, ends = await self.live.extent()
            async with aclosing(self.live.read({TOPOLOGY: self._catalog.offset}, ends)) as batches:
                async for batch in batches:
                    self._catalog.add(batch.records)
                    self._catalog.offset = batch.end
        return ends

    async def _chain(self, partition: int, start: int, end: int) -> list[ArchiveFile]:
        for last in self._catalog.around(partition, start):
            if last.end < end and await self._precedes_live_record(last):
                return self._catalog.chain(last)
        return []

    async def _precedes_live_record(self, file: ArchiveFile) -> bool:
        span = {file.partition: file.end}, {file.partition: file.end + 1}
        found = [record async for batch in self.live.read(*span) for record in batch.records]
        return [fingerprint(record) for record in found] == [file.next_record]


def _without_notes(batch: RecordBatch) -> RecordBatch:
    """To a reader a note is a gap in the offsets, as a transaction's marker is."""
    if batch.partition != TOPOLOGY:
        return batch
    return batch._replace(records=[record for record in batch.records if not file_in(record)])


async def _read_chain(chain: Sequence[ArchiveFile], start: int, stop: int) -> Batches:
    for file in chain:
        if start < file.end and file.start < stop:
            async with aclosing(_read_file(file, start, min(stop, file.end))) as batches:
                async for batch in batches:
                    yield batch


async def _read_file(file: ArchiveFile, start: int, stop: int) -> Batches:
    from resledger.streams.log.archive import parquet  # Late, as Arrow is slow to load.

    batches = parquet.read(await asyncio.to_thread(places.fetch, file), start)
    while records := await asyncio.to_thread(next, batches, None):
        end = records[-1].offset + 1
        if records[0].offset < start or end > stop:
            records = [record for record in records if start <= record.offset < stop]
        if end >= stop:
            yield RecordBatch(file.partition, records, stop)
            return
        yield RecordBatch(file.partition, records, end)
    yield RecordBatch(file.partition, [], stop)  # Only markers and aborted records were left.


async def _beside(main: Batches, other: Batches) -> Batches:
    """All the batches of `main`, and between them any that `other` has ready."""
    async with aclosing(main), aclosing(other):
        waiting = asyncio.ensure_future(anext(other, None))
        try:
            async for batch in main:
                yield batch
                if waiting.done() and (ready := waiting.result()):
                    yield ready
                    waiting = asyncio.ensure_future(anext(other, None))
        finally:
            waiting.cancel()
            await asyncio.gather(waiting, return_exceptions=True)
