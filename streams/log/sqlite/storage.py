"""Opening an embedded log."""

from collections.abc import (
    AsyncIterator,
)
from contextlib import asynccontextmanager, closing

from resledger.streams.log.address import Embedded
from resledger.streams.log.archive.log import WholeLog
from resledger.streams.log.protocol import Storage
from resledger.streams.log.sqlite.database import Database
from resledger.streams.log.sqlite.log import EmbeddedLog
from resledger.streams.log.sqlite.outputs import EmbeddedOutputs


@asynccontextmanager
async def open_embedded(address: Embedded, write: bool) -> AsyncIterator[Storage]:
    with closing(Database(address.path, write)) as database:
        await database.open()
        yield Storage(WholeLog(EmbeddedLog(database)), EmbeddedOutputs(database))
