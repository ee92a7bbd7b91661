"""What the rest of the ledger needs from its storage, be it Kafka or SQLite."""

from bisect import bisect_left
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Final, Literal, NamedTuple, Protocol

from resledger.schemas.errors import LedgerError
from resledger.schemas.position import Position
from resledger.streams.log.address import LogAddress

# The topics that workers write. Each keeps the latest value of a key.
Output = Literal["pools", "drift", "rejected", "checkpoints", "milestones"]
DERIVED: Final[Sequence[Output]] = "checkpoints", "milestones", "pools", "drift"

# Enough to decode in bulk, and little enough for a query to wait for and for memory to hold.
_PIECE_BYTES: Final = 128 << 10


class Record(Protocol):
    @property
    def offset(self) -> int: ...

    @property
    def timestamp(self) -> int:
        """When it was appended, in milliseconds."""

    @property
    def key(self) -> bytes | None: ...

    @property
    def value(self) -> bytes | None: ...


class RecordBatch(NamedTuple):
    partition: int
    records: Sequence[Record]
    end: int  # Past the last record, and past any transaction markers that follow it.

    def pieces(self) -> Iterator["RecordBatch"]:
        records, start = self.records, 0
        before = [0, *accumulate([len(record.value or b"") for record in records])]
        while (end := bisect_left(before, before[start] + _PIECE_BYTES)) < len(records):
            yield RecordBatch(self.partition, records[start:end], records[end].offset)
            start = end
        yield RecordBatch(self.partition, records[start:], self.end)


Message = tuple[int, bytes | None, bytes | None]  # Partition, key and value.


class Log(Protocol):
    """The records of events, in order, which are only ever appended to."""

    address: LogAddress
    partitions: int

    async def ends(self) -> Position:
        """The present end of each partition, and of the topology."""

    async def appended_since(self, partitions: Iterable[int], ms: int) -> Position:
        """The first offset appended at that time or later, in each partition that has one."""

    def read(
        self, start: Mapping[int, int], end: Mapping[int, int] | None = None
    ) -> AsyncGenerator[RecordBatch, None]:
        """The partitions in `start`, each in order, up to `end` or for ever."""

    async def append(self, messages: Sequence[Message]) -> Position:
        """Append in order, and return once the messages are durable."""


class RecordsGone(LedgerError):
    """A read came to an offset that the log no longer has."""


class LiveLog(Log, Protocol):
    """The part of a log that Kafka or SQLite holds. What came before it is in the archive."""

    async def starts(self) -> Position:
        """The first offset that each partition still has."""

    async def extent(self) -> tuple[Position, Position]:
        """Where the stored records end, and where those before any open transaction do."""

    async def trim(self, partition: int, offset: int) -> None:
        """Delete the records before this offset, at which there must be one."""

    async def shrink(self) -> None:
        """Give back any space that trimming has not."""


class OutputStore(Protocol):
    """What stream workers derive from a log, kept beside it."""

    async def emit(self, output: Output, messages: Sequence[Message]) -> Position:
        """Write to an output. A message with no value deletes its key."""

    async def claim(self, partition: int) -> None:
        """Become the one writer of a partition's rows, unless this already is."""

    async def drop_claims(self) -> None:
        """Give up every claim, so that the next one fences whoever wrote meanwhile."""

    async def emit_claimed(
        self, partition: int, outputs: Mapping[Output, Sequence[Message]]
    ) -> bool:
        """Write rows, unless a later claim has shut this one out. Returns whether it did."""

    async def read_output(
        self, output: Output, partitions: Iterable[int] | None = None
    ) -> dict[bytes, bytes]:
        """The latest value of each key in an output."""

    async def look_up(
        self, output: Output, wanted: Mapping[int, tuple[Sequence[bytes], int]]
    ) -> dict[bytes, bytes]:
        """Some records, by partition: the last keys of one `emit`, and the offset that it gave."""

    async def discard(self, outputs: Sequence[Output]) -> None:
        """Empty these outputs, unless a worker is running."""


class Storage(NamedTuple):
    """A Kafka namespace, or an embedded log's file."""

    log: Log
    outputs: OutputStore
