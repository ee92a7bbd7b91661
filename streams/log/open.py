"""Opening the storage that an address names."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from resledger.streams.log.address import Embedded, LogAddress
from resledger.streams.log.protocol import Log, Storage
from resledger.streams.log.sqlite.storage import open_embedded


def open_storage(
    address: LogAddress, *, write: bool = False, partitions: int | None = None
) -> AbstractAsyncContextManager[Storage]:
    """To `write` also creates it, with `partitions` if it is on Kafka."""
    if isinstance(address, Embedded):
        return open_embedded(address, write)
    # Imported late, so that reading a file does not wait for a Kafka client to load.
    from resledger.streams.log.kafka.storage import open_kafka

    return open_kafka(address, write, partitions)


@asynccontextmanager
async def open_log(
    address: LogAddress, *, write: bool = False, partitions: int | None = None
) -> AsyncIterator[Log]:
    async with open_storage(address, write=write, partitions=partitions) as storage:
        yield storage.log
