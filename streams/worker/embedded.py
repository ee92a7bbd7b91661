"""The stream worker on an embedded log."""

import asyncio
from typing import cast

from aiohttp import web

from resledger.streams.checkpoints.store import OutputCheckpointStore
from resledger.streams.log.address import Embedded
from resledger.streams.log.protocol import Storage
from resledger.streams.log.sqlite.files import worker_lock
from resledger.streams.util.tasks import race
from resledger.streams.worker.commit import Committer
from resledger.streams.worker.owned_shards import OwnedShards
from resledger.streams.worker.run import AddRoutes, Settings, work


async def run_alone(
    storage: Storage, settings: Settings, add_routes: AddRoutes, stop: asyncio.Event
) -> None:
    """The worker for an embedded log: one process, and no group to join."""
    owned, store = OwnedShards(storage), OutputCheckpointStore(storage.outputs)
    committer = Committer(owned, store)
    application = web.Application()
    add_routes(application, owned)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()

    async def serve() -> None:
        with worker_lock(cast(Embedded, storage.log.address).path):
            await owned.adopt([0], store)
            await work(owned, owned.fold, committer, settings)

    try:
        await web.TCPSite(runner, settings.host, settings.port, ssl_context=settings.tls).start()
        await race(serve(), stop.wait())
        await committer.commit()
    finally:
        await runner.cleanup()
