"""Reading a file or a log as events, as far as it reached when it was opened."""

import asyncio
import shutil
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import aclosing, asynccontextmanager
from copy import copy
from itertools import islice
from tempfile import TemporaryFile
from typing import BinaryIO, Final, Protocol, Self

from resledger.projections.ledger import TOPOLOGY
from resledger.schemas.errors import BadInput
from resledger.schemas.events import Event, TopologyEvent
from resledger.streams import files
from resledger.streams.address import EventsFile, SourceAddress
from resledger.streams.log import Log, open_log
from resledger.streams.position import Position
from resledger.streams.records import Decoded, decode, partition_of

Progress = Callable[[float], None]  # Told what share of a pass is done, from 0 to 1.

_BATCH_EVENTS: Final = 2000


class Source(Protocol):
    partitions: int

    def read(self, workers: Collection[str] | None = None) -> AsyncGenerator[Decoded, None]:
        """One pass. With `workers`, the events of all other workers are left out."""


class LogSource:
    def __init__(self, log: Log, ends: Position, progress: Progress | None = None) -> None:
        self.partitions = log.partitions
        self.log = log
        self.ends = ends
        self.share = dict.fromkeys(ends, 0)  # The partitions to read, and from where.
        self._progress = progress

    def only(self, partitions: Iterable[int], starts: Mapping[int, int] | None = None) -> Self:
        part = copy(self)
        part.share = {partition: (starts or {}).get(partition, 0) for partition in partitions}
        return part

    async def read(self, workers: Collection[str] | None = None) -> AsyncGenerator[Decoded, None]:
        start = self.share
        keys = None if workers is None else {worker.encode() for worker in workers}
        if workers:
            wanted = {TOPOLOGY, *(partition_of(worker, self.partitions) for worker in workers)}
            start = {partition: start[partition] for partition in wanted}
        left = {partition: self.ends[partition] - offset for partition, offset in start.items()}
        size = sum(left.values())
        async with aclosing(self.log.read(start, self.ends)) as batches:
            async for batch in batches:
                yield await decode(batch, self.partitions, keys)
                left[batch.partition] = self.ends[batch.partition] - batch.end
                if self._progress:
                    self._progress(1 - sum(left.values()) / size)


class FileSource:
    """Numbers events as an embedded log would, so that a position means the same in both."""

    partitions = 1

    def __init__(self, address: EventsFile, stream: BinaryIO, progress: Progress | None) -> None:
        self._address = address
        self._stream = stream
        self._progress = progress
        self._size = stream.seek(0, 2)

    def place(self, number: int) -> str:
        return f"{self._address}: {'record' if self._address.is_avro else 'line'} {number}"

    def numbered(self) -> Iterator[tuple[int, Event]]:
        """Each event with the number of its line or record. A bad one ends the pass."""
        self._stream.seek(0)
        read = files.read_avro if self._address.is_avro else files.read_jsonl
        try:
            for count, numbered in enumerate(read(self._stream)):
                if self._progress and not count % _BATCH_EVENTS:
                    self._progress(min(1, self._stream.tell() / self._size))
                yield numbered
        except BadInput as error:
            raise BadInput(f"{self._address}: {error}") from None

    async def read(self, workers: Collection[str] | None = None) -> AsyncGenerator[Decoded, None]:
        ends = {0: 0, TOPOLOGY: 0}
        numbered = self.numbered()
        while chunk := list(islice(numbered, _BATCH_EVENTS)):
            lanes: dict[int, list[tuple[int, Event]]] = {0: [], TOPOLOGY: []}
            for _, event in chunk:
                worker = getattr(event, "worker", None)
                lane = TOPOLOGY if worker is None and isinstance(event, TopologyEvent) else 0
                if workers is None or worker is None or worker in workers:
                    lanes[lane].append((ends[lane], event))
                ends[lane] += 1
            for lane, events in lanes.items():
                yield Decoded(lane, events, [], ends[lane])
            await asyncio.sleep(0)  # Ctrl-C is a cancellation, which needs an await to land.


@asynccontextmanager
async def open_source(
    address: SourceAddress, progress: Progress | None = None
) -> AsyncIterator[LogSource | FileSource]:
    if not isinstance(address, EventsFile):
        async with open_log(address) as log:
            yield LogSource(log, await log.ends(), progress)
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
