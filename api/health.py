"""Liveness and readiness, each for this worker alone."""

from aiohttp import web

from resledger.projections.fold.facts import NEVER
from resledger.schemas.errors import Unavailable
from resledger.schemas.times import SECOND, now, rfc3339
from resledger.streams.worker.owned_shards import OwnedShards


def routes(owned: OwnedShards) -> list[web.RouteDef]:
    async def alive(request: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def ready(request: web.Request) -> web.Response:
        """A silent source fails no probe: the API is then how people find out what happened."""
        if reason := obstacle(owned):
            raise Unavailable(reason)
        return web.Response(text=f"ready\n{_newest_event(owned)}\n")

    return [web.get("/healthz", alive), web.get("/readyz", ready)]


def obstacle(owned: OwnedShards) -> str | None:
    return owned.paused or owned.obstacle(dict.fromkeys(owned.position, 0))


def _newest_event(owned: OwnedShards) -> str:
    pools = (pool for held in owned.held.values() for pool in held.shard.pools.values())
    if (at := max([pool.worker.latest_at for pool in pools], default=NEVER)) == NEVER:
        return "its partitions have no worker's event"
    return (
        f"the newest event in its partitions is {max(0, now() - at) // SECOND} s old: {rfc3339(at)}"
    )
