"""The outputs of an embedded log, in one table of its file."""

import fcntl
from collections.abc import (
    Iterable,
    Mapping,
    Sequence,
)
from sqlite3 import Connection

from resledger.schemas.position import Position
from resledger.streams.log.protocol import Message, Output
from resledger.streams.log.sqlite.database import Database
from resledger.streams.log.sqlite.files import worker_lock


class EmbeddedOutputs:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def emit(self, output: Output, messages: Sequence[Message]) -> Position:
        await self._database.write(lambda db: _emit(db, output, messages))
        return Position()  # Here an output's records are found by key alone.

    async def claim(self, partition: int) -> None:
        """There is one partition, and it never changes hands."""

    async def drop_claims(self) -> None: ...

    async def emit_claimed(
        self, partition: int, outputs: Mapping[Output, Sequence[Message]]
    ) -> bool:
        for output, messages in outputs.items():
            if messages:
                await self.emit(output, messages)
        return True

    async def read_output(
        self, output: Output, partitions: Iterable[int] | None = None
    ) -> dict[bytes, bytes]:
        query = "SELECT key, value FROM outputs WHERE output = ?"
        return await self._database.read(lambda db: dict(db.execute(query, [output])))

    async def look_up(
        self, output: Output, wanted: Mapping[int, tuple[Sequence[bytes], int]]
    ) -> dict[bytes, bytes]:
        query = "SELECT key, value FROM outputs WHERE (output, key) = (?, ?)"
        return await self._database.read(
            lambda db: dict(row for key in wanted[0][0] for row in db.execute(query, [output, key]))
        )

    async def discard(self, outputs: Sequence[Output]) -> None:
        with worker_lock(self._database.path, fcntl.LOCK_EX):
            query, rows = "DELETE FROM outputs WHERE output = ?", [[output] for output in outputs]
            await self._database.write(lambda db: db.executemany(query, rows).close())


def _emit(db: Connection, output: Output, messages: Sequence[Message]) -> None:
    for _, key, value in messages:
        if value is None:
            db.execute("DELETE FROM outputs WHERE (output, key) = (?, ?)", [output, key])
        else:
            db.execute("REPLACE INTO outputs VALUES (?, ?, ?)", [output, key, value])
