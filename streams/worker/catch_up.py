"""Doing once what a stream worker does all the time, for those who run none."""

import fcntl
import time
from contextlib import aclosing, nullcontext, suppress
from typing import Final

from resledger.schemas.errors import LedgerError
from resledger.schemas.position import Position
from resledger.streams.checkpoints.store import OutputCheckpointStore
from resledger.streams.history.folder import Superseded
from resledger.streams.history.follower import Follower
from resledger.streams.log.address import Embedded, LogAddress
from resledger.streams.log.protocol import Log, Storage
from resledger.streams.log.sqlite.files import worker_lock
from resledger.streams.replay.reader import Progress
from resledger.streams.worker.commit import Committer
from resledger.streams.worker.owned_shards import OwnedShards

_COMMIT_SECONDS: Final = 30


async def has_workers(address: LogAddress) -> bool:
    if isinstance(address, Embedded):
        with suppress(LedgerError), worker_lock(address.path, fcntl.LOCK_EX):
            return False
        return True
    from resledger.streams.log.kafka.admin import admin_client, members
    from resledger.streams.log.kafka.client import with_deadline

    async with with_deadline(address), admin_client(address) as admin:
        return bool(await members(admin, address.topic("workers")))


async def catch_up(storage: Storage, ends: Position, progress: Progress | None) -> None:
    """The checkpoints, the outputs and whatever history keeps step with them."""
    address, store = storage.log.address, OutputCheckpointStore(storage.outputs)
    if not isinstance(address, Embedded):
        from resledger.streams.log.kafka import topics
        from resledger.streams.log.kafka.client import with_deadline

        async with with_deadline(address):
            await topics.prepare(address, storage.log.partitions, derived=True)
    with worker_lock(address.path) if isinstance(address, Embedded) else nullcontext():
        owned = OwnedShards(storage)
        committer = Committer(owned, store)
        await owned.adopt(range(storage.log.partitions), store)
        ends.advance(await storage.log.ends())  # Rows are published only from there on.
        began, commit_at = sum(owned.position.values()), time.monotonic() + _COMMIT_SECONDS
        try:
            async with aclosing(storage.log.read(owned.position, ends)) as batches:
                async for batch in batches:
                    await owned.fold_one(batch)
                    if progress:
                        done = sum(owned.position.values()) - began
                        progress(done / max(1, sum(ends.values()) - began))
                    if time.monotonic() > commit_at:
                        await committer.commit()
                        commit_at = time.monotonic() + _COMMIT_SECONDS
            await committer.commit()
        finally:
            await storage.outputs.drop_claims()


async def catch_up_history(log: Log, ends: Position, progress: Progress | None) -> None:
    for partition in range(log.partitions):

        def tell(offset: int, partition: int = partition) -> None:
            if progress:
                progress((partition + offset / ends[partition]) / log.partitions)

        with suppress(Superseded):  # A worker on this machine is keeping it.
            follower = await Follower.open(log, partition)
            await follower.advance(ends[partition], tell)
            await follower.commit()
