"""Where `publish` writes: a log, or an events file."""

import os
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from resledger.schemas.errors import BadInput
from resledger.schemas.events import Event
from resledger.schemas.position import Position
from resledger.schemas.rows import Rejected
from resledger.streams.log import files
from resledger.streams.log.address import EventsFile, SourceAddress
from resledger.streams.log.open import open_storage
from resledger.streams.log.protocol import Storage
from resledger.streams.log.routing import each_to_messages
from resledger.streams.outputs import rejection_message
from resledger.streams.transfer.resume import Resumption
from resledger.streams.transfer.whole_file import is_new, whole_file


class Sink(Protocol):
    position: Position
    held: int  # The records that were there already, and so were not appended again.

    def prepare(self, events: Sequence[Event]) -> Iterator[Sequence[Any]]:
        """Check each event and turn it into plain values for `append`, writing nothing."""

    async def append(self, prepared: Sequence[Any]) -> None: ...

    async def set_aside(self, rejected: Rejected) -> str:
        """Keep a bad line, and say where."""


class LogSink:
    def __init__(self, storage: Storage, exits: AsyncExitStack, live: bool) -> None:
        self.position = Position()
        self.held = 0
        self._log, self._outputs = storage
        self._resumption = Resumption(self._log, exits, live)

    def prepare(self, events: Sequence[Event]) -> Iterator[Sequence[Any]]:
        return each_to_messages(events, self._log.partitions)

    async def append(self, prepared: Sequence[Any]) -> None:
        new = await self._resumption.new(prepared, self.position)
        self.held += len(prepared) - len(new)
        self.position.advance(await self._log.append(new))

    async def set_aside(self, rejected: Rejected) -> str:
        await self._outputs.emit("rejected", [rejection_message(rejected)])
        return "with the log's rejected records"


class FileSink:
    def __init__(self, address: EventsFile, path: Path | None) -> None:
        self.position = Position()
        self.held = 0
        self._address, self._path = address, path

    def prepare(self, events: Sequence[Event]) -> Iterator[Sequence[Any]]:
        for event in events:
            yield [files.avro_record(event) if self._address.is_avro else files.json_line(event)]

    async def append(self, prepared: Sequence[Any]) -> None:
        if self._path is None:
            sys.stdout.buffer.writelines(prepared)
            sys.stdout.buffer.flush()
        elif self._address.is_avro:
            with _appending(self._path) as stream:
                files.write_avro(stream, prepared)
        else:
            _append_lines(self._path, prepared)

    async def set_aside(self, rejected: Rejected) -> str:
        line = (rejected.value or b"").rstrip(b"\r\n")
        if self._address.path is None:
            return f"here: {line!r}"
        aside = Path(f"{self._address}.rejected")
        _append_lines(aside, [line + b"\n"])
        return f"in {aside}"


@contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a+b") as stream:
            yield stream
    except OSError as error:
        error.filename = path
        if path.is_file():
            os.truncate(path, size)  # Half an event would make the whole file unreadable.
        raise


def _append_lines(path: Path, lines: Sequence[bytes]) -> None:
    with _appending(path) as stream:
        if stream.tell():
            stream.seek(-1, os.SEEK_END)
            if stream.read(1) != b"\n":
                stream.write(b"\n")
        stream.writelines(lines)


@asynccontextmanager
async def open_sink(
    address: SourceAddress, partitions: int | None = None, live: bool = False
) -> AsyncIterator[Sink]:
    """A new file appears only once the block has ended well, unless it is written `live`.

    One that has events is added to in place, because its scheduler may have it open too.
    """
    async with AsyncExitStack() as exits:
        if not isinstance(address, EventsFile):
            opening = open_storage(address, write=True, partitions=partitions)
            yield LogSink(await exits.enter_async_context(opening), exits, live)
            return
        path = address.path
        if path and not path.parent.is_dir():
            raise BadInput(f"{path.parent} does not exist")
        if path and not live and is_new(path):
            path = exits.enter_context(whole_file(path))
        yield FileSink(address, path)
