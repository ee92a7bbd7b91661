"""`resledger`, whose fold miscounts the worker named sick, and stalls at the one named slow."""

import asyncio

from resledger.cli.main import main
from resledger.streams.worker.owned_shards import OwnedShards

fold_one = OwnedShards.fold_one


async def fold_badly(owned, batch):
    names = {record.key for record in batch.records}
    if b"slow" in names:
        await asyncio.Event().wait()
    await fold_one(owned, batch)
    if b"sick" in names:
        owned.held[batch.partition].shard.pools["sick"].shift("mem", 7)


OwnedShards.fold_one = fold_badly
main()
