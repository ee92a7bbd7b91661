"""Reading a file or a log as events, as far as it reached when it was opened."""

import asyncio
import os
import shutil
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Collection,
    Container,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager
from copy import copy
from dataclasses import dataclass
from itertools import islice
from tempfile import TemporaryFile
from typing import BinaryIO, Final, Protocol, Self, cast
from zlib import crc32

from resledger.schemas.batch import EventBatch
from resledger.schemas.bulk_decode import RECORDS_WORTH_LOADING
from resledger.schemas.errors import BadInput
from resledger.schemas.events import Event, is_of_topology
from resledger.schemas.partitioning import partition_of
from resledger.schemas.position import TOPOLOGY, Position
from resledger.streams.log import files
from resledger.streams.log.address import EventsFile, LogAddress, SourceAddress
from resledger.streams.log.decode import decode
from resledger.streams.log.open import open_storage
from resledger.streams.log.protocol import Storage

Progress = Callable[[float], None]  # Told what share of a pass is done, from 0 to 1.

_LEAST_GAP: Final = 2000  # Reading through a shorter one is quicker than starting to read again.
_LINES_AT_A_TIME: Final = 200


@dataclass(frozen=True)
class KeyShare:
    """Some of the workers, so that several processes can replay one partition."""

    number: int
    count: int

    def __contains__(self, key: object) -> bool:
        return crc32(cast(bytes, key)) % self.count == self.number


class Source(Protocol):
    partitions: int

    def without(self, gaps: Mapping[int, Sequence[range]]) -> Self:
        """The same, but free to leave these offsets unread. Each partition's are in order."""

    def read(self, workers: Collection[str] | None = None) -> AsyncGenerator[EventBatch, None]:
        """One pass. With `workers`, the events of all other workers are left out."""


class LogSource:
    def __init__(self, storage: Storage, ends: Position, progress: Progress | None = None) -> None:
        self.log, self.outputs = storage
        self.partitions = self.log.partitions
        self.ends = ends
        self.share = dict.fromkeys(ends, 0)  # The partitions to read, and from where.
        self.keys: KeyShare | None = None
        self._gaps: Mapping[int, Sequence[range]] = {}
        self._progress = progress

    def only(self, partitions: Iterable[int], starts: Mapping[int, int] | None = None) -> Self:
        part = copy(self)
        part.share = {partition: (starts or {}).get(partition, 0) for partition in partitions}
        return part

    def of_keys(self, keys: KeyShare | None) -> Self:
        part = copy(self)
        part.keys = keys
        return part

    def between(self, starts: Mapping[int, int], ends: Position) -> Self:
        part = self.only(starts, starts)
        part.ends = ends
        return part

    def without(self, gaps: Mapping[int, Sequence[range]]) -> Self:
        part = copy(self)
        part._gaps = gaps
        return part

    async def read(
        self, workers: Collection[str] | None = None
    ) -> AsyncGenerator[EventBatch, None]:
        keys = _keys_of(workers, self.keys)
        wanted = {TOPOLOGY, *(partition_of(worker, self.partitions) for worker in workers or ())}
        spans = {p: self._spans(p) for p in self.share if p in wanted or not workers}
        size, done = sum(len(span) for some in spans.values() for span in some), 0
        bulk = size > RECORDS_WORTH_LOADING
        while some := {partition: left.pop(0) for partition, left in spans.items() if left}:
            reached = {partition: span.start for partition, span in some.items()}
            ends = {partition: span.stop for partition, span in some.items()}
            async with aclosing(self.log.read(dict(reached), ends)) as batches:
                async for batch in batches:
                    for piece in batch.pieces():
                        yield self._own(await decode(piece, self.log, keys, bulk))
                    done += batch.end - reached[batch.partition]
                    reached[batch.partition] = batch.end
                    if self._progress:
                        self._progress(done / size)

    def _own(self, batch: EventBatch) -> EventBatch:
        """Every share reads the records with no key, and only one may count those it rejects."""
        if self.keys is None or batch.partition == TOPOLOGY:
            return batch
        mine = [one for one in batch.rejected if (one.key or b"") in self.keys]
        return batch._replace(rejected=mine)

    def _spans(self, partition: int) -> list[range]:
        spans, start, end = [], self.share[partition], self.ends[partition]
        for gap in self._gaps.get(partition, ()):
            spans.append(range(start, min(gap.start, end)))
            start = max(start, gap.stop)
        joined: list[range] = []
        for span in filter(None, (*spans, range(start, end))):
            near = joined and span.start - joined[-1].stop < _LEAST_GAP
            joined.append(range(joined.pop().start, span.stop) if near else span)
        return joined


class FileSource:
    """Numbers events as an embedded log would, so that a position means the same in both."""

    partitions = 1

    def __init__(self, address: EventsFile, stream: BinaryIO, progress: Progress | None) -> None:
        self.address = address
        self.keys: KeyShare | None = None
        self._stream = stream
        self._progress = progress
        self.size = stream.seek(0, 2)

    @property
    def status(self) -> os.stat_result:
        return os.fstat(self._stream.fileno())

    def of_keys(self, keys: KeyShare) -> Self:
        part = copy(self)
        part.keys = keys
        return part

    def without(self, gaps: Mapping[int, Sequence[range]]) -> Self:
        return self

    def place(self, number: int) -> str:
        return f"{self.address}: {'record' if self.address.is_avro else 'line'} {number}"

    def numbered(self) -> Iterator[tuple[int, Event]]:
        """Each event with the number of its line or record. A bad one ends the pass."""
        return cast("Iterator[tuple[int, Event]]", self._numbered(None))

    def _numbered(self, keys: KeyShare | None) -> Iterator[tuple[int, Event | None]]:
        stream = self._stream
        stream.seek(0)
        is_avro = self.address.is_avro
        read = files.read_avro(stream) if is_avro else files.read_jsonl(stream, self.size, keys)
        try:
            for count, numbered in enumerate(read):
                if self._progress and not count % _LINES_AT_A_TIME:
                    self._progress(min(1, stream.tell() / self.size))
                yield numbered
        except BadInput as error:
            raise BadInput(f"{self.address}: {error}") from None

    async def read(
        self, workers: Collection[str] | None = None
    ) -> AsyncGenerator[EventBatch, None]:
        ends, keys = {0: 0, TOPOLOGY: 0}, _keys_of(workers, self.keys)
        numbered = self._numbered(self.keys)
        while chunk := list(islice(numbered, _LINES_AT_A_TIME)):
            by_partition: dict[int, list[tuple[int, Event]]] = {0: [], TOPOLOGY: []}
            for _, event in chunk:
                partition = TOPOLOGY if event and is_of_topology(event) else 0
                worker = getattr(event, "worker", None)
                if event and (keys is None or worker is None or worker.encode() in keys):
                    by_partition[partition].append((ends[partition], event))
                ends[partition] += 1
            for partition, events in by_partition.items():
                yield EventBatch(partition, events, [], ends[partition])
            await asyncio.sleep(0)  # Ctrl-C is a cancellation, which needs an await to land.


def _keys_of(workers: Collection[str] | None, share: KeyShare | None) -> Container[bytes] | None:
    if workers is None:
        return share
    # A command line can hold bytes that are not UTF-8. They name no worker.
    keys = (worker.encode(errors="surrogatepass") for worker in workers)
    return {key for key in keys if share is None or key in share}


@asynccontextmanager
async def open_log_source(
    address: LogAddress, progress: Progress | None = None
) -> AsyncIterator[LogSource]:
    async with open_storage(address) as storage:
        yield LogSource(storage, await storage.log.ends(), progress)


@asynccontextmanager
async def open_source(
    address: SourceAddress, progress: Progress | None = None
) -> AsyncIterator[LogSource | FileSource]:
    if not isinstance(address, EventsFile):
        async with open_log_source(address, progress) as source:
            yield source
        return
    try:
        stream = address.path.open("rb") if address.path else open(0, "rb", closefd=False)  # noqa: SIM115
    except OSError as error:
        raise BadInput(f"cannot read {address}: {error.strerror}") from None
    with stream:
        if address.path and stream.seekable():
            yield FileSource(address, stream, progress)
        else:
            with TemporaryFile() as spool:  # Some questions take two passes.
                shutil.copyfileobj(stream, spool)
                yield FileSource(address, spool, progress)
