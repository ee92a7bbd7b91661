"""The table API's routes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path
from typing import Final

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from resledger.api import health, metrics, openapi, parameters, questions, tables
from resledger.api.access import Access, authorization
from resledger.api.cluster_metrics import ClusterMetrics
from resledger.api.freshness import PULSE_PATH, Freshness
from resledger.api.history import HistoryGatherer
from resledger.api.models import (
    NO_SUCH_ROW,
    Problem,
    describe_tables,
)
from resledger.api.past import Replays
from resledger.api.questions import HISTORY, PARTITIONS, REPLAYS, json_response
from resledger.api.scatter_gather import PEER_PATH, ScatterGather
from resledger.api.sse import Followers
from resledger.api.tables import FOLLOWERS, GATHERER, NoSuchRow
from resledger.projections.tables.fit import NoSuchPartition
from resledger.schemas.errors import BadInput, LedgerError, Unavailable
from resledger.schemas.position import Position
from resledger.streams.worker.owned_shards import OwnedShards

logger = logging.getLogger(__name__)

_FRESHNESS: Final = web.AppKey("freshness", Freshness)
_CLUSTER_METRICS: Final = web.AppKey("cluster_metrics", ClusterMetrics)
# Resolved, because an editable install reaches its files through links.
_PAGE: Final = (Path(__file__).parent / "page" / "index.html").resolve().parent


def add_routes(application: web.Application, owned: OwnedShards, access: Access) -> None:
    async def with_peers(_: web.Application) -> AsyncIterator[None]:
        # No limit, because requests that wait must not block the rest.
        connector = aiohttp.TCPConnector(limit=0, ssl=access.calling)
        session = aiohttp.ClientSession(connector=connector, headers=authorization(access.token))
        async with session as peers:
            gatherer = application[GATHERER] = ScatterGather(owned, peers, access)
            freshness = application[_FRESHNESS] = Freshness(owned, gatherer)
            application[FOLLOWERS] = Followers(gatherer, freshness)
            application[_CLUSTER_METRICS] = ClusterMetrics(owned, gatherer, freshness)
            application[HISTORY] = HistoryGatherer(owned, gatherer)
            application[REPLAYS] = Replays(owned)
            keeping_up = asyncio.create_task(freshness.keep_up())
            yield
            keeping_up.cancel()
            await asyncio.wait([keeping_up])

    async def catalog(request: web.Request) -> web.Response:
        return json_response(describe_tables(owned.log.address))

    async def dismiss_followers(_: web.Application) -> None:
        application[FOLLOWERS].dismiss()

    application[PARTITIONS] = owned.log.partitions
    application.on_shutdown.append(dismiss_followers)
    application.on_response_prepare.append(_add_safety_headers)
    application.cleanup_ctx.append(with_peers)
    application.middlewares.extend([_problems, access.middleware()])
    application.add_routes(
        [
            *health.routes(owned),
            metrics.route(owned, lambda: application[_CLUSTER_METRICS].collect()),
            web.get("/v1/clock", _clock),
            *questions.routes(),
            *tables.routes(),
            web.get("/v1/openapi.json", _openapi),
            web.get("/", _index),
            web.static("/page", _PAGE),
            web.get("/v1/tables", catalog),
            web.post(PULSE_PATH, _peer),
            web.post(PEER_PATH, _peer),
        ]
    )


@web.middleware
async def _problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except NoSuchRow as error:
        return _problem(404, str(error), kind=NO_SUCH_ROW)
    except NoSuchPartition as error:
        return _problem(404, str(error))
    except BadInput as error:
        return _problem(400, str(error))
    except Unavailable as error:
        return _problem(503, str(error), {"Retry-After": "1"})
    except LedgerError as error:
        return _problem(500, str(error))
    except web.HTTPError as error:
        kept = {h: error.headers[h] for h in ("Allow", "WWW-Authenticate") if h in error.headers}
        return _problem(error.status, error.text or "", kept)
    except Exception:
        logger.exception("Failed to answer %r.", request.path_qs)
        return _problem(500, "the worker's log has the details")


def _problem(
    status: int, detail: str, headers: dict[str, str] | None = None, kind: str = "about:blank"
) -> web.Response:
    readable = detail.encode(errors="backslashreplace").decode()
    body = msgspec.json.encode(Problem(kind, HTTPStatus(status).phrase, status, readable))
    return web.Response(
        body=body, status=status, headers=headers, content_type="application/problem+json"
    )


async def _add_safety_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Content-Security-Policy"] = (
        "default-src 'self'; img-src data:; frame-ancestors 'none'"
    )
    # Or after an upgrade a browser would mix the page's old modules with its new ones.
    response.headers.setdefault("Cache-Control", "no-cache")


async def _index(request: web.Request) -> web.FileResponse:
    return web.FileResponse(_PAGE / "index.html")


async def _openapi(request: web.Request) -> web.Response:
    return json_response(openapi.document(request.app[PARTITIONS]))


async def _clock(request: web.Request) -> web.Response:
    given = parameters.read(parameters.for_position(request.app[PARTITIONS]), request.query)
    freshness = request.app[_FRESHNESS]
    pulse = await freshness.pulse(given.get("min_position", Position()), with_activity=True)
    return json_response(freshness.heartbeat(pulse))


async def _peer(request: web.Request) -> web.Response:
    answerer = request.app[GATHERER] if request.path == PEER_PATH else request.app[_FRESHNESS]
    body = await answerer.serve_peer(await request.read())
    return web.Response(body=body, content_type="application/json")
