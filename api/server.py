"""The table API's routes."""

import logging
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, Final
from urllib.parse import unquote

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from resledger.api import cursors, health, openapi, parameters, questions
from resledger.api.access import Access, authorization
from resledger.api.history import HistoryGatherer
from resledger.api.models import (
    DEFAULT_LIMIT,
    NO_SUCH_ROW,
    Lookup,
    Page,
    Problem,
    describe_tables,
)
from resledger.api.past import Replays
from resledger.api.questions import HISTORY, PARTITIONS, REPLAYS, json_response
from resledger.api.scatter_gather import PEER_PATH, ScatterGather
from resledger.api.sse import Followers
from resledger.projections.tables.catalog import TABLES
from resledger.projections.tables.fit import FIT, FitRequest, NoSuchPartition
from resledger.projections.tables.query import Query, R, Table
from resledger.schemas.errors import BadInput, LedgerError, Unavailable
from resledger.schemas.position import Position
from resledger.schemas.times import now
from resledger.streams.worker.owned_shards import OwnedShards

logger = logging.getLogger(__name__)

_GATHERER: Final = web.AppKey("gatherer", ScatterGather)
_FOLLOWERS: Final = web.AppKey("followers", Followers)
# Resolved, because an editable install reaches its files through links.
_PAGE: Final = (Path(__file__).parent / "page" / "index.html").resolve().parent


def add_routes(application: web.Application, owned: OwnedShards, access: Access) -> None:
    async def with_peers(_: web.Application) -> AsyncIterator[None]:
        # No limit, because requests that wait must not block the rest.
        connector = aiohttp.TCPConnector(limit=0, ssl=access.calling)
        session = aiohttp.ClientSession(connector=connector, headers=authorization(access.token))
        async with session as peers:
            application[_GATHERER] = ScatterGather(owned, peers, access)
            application[_FOLLOWERS] = Followers(application[_GATHERER])
            application[HISTORY] = HistoryGatherer(owned, application[_GATHERER])
            application[REPLAYS] = Replays(owned)
            yield

    async def tables(request: web.Request) -> web.Response:
        return json_response(describe_tables(owned.log.address))

    async def dismiss_followers(_: web.Application) -> None:
        application[_FOLLOWERS].dismiss()

    application[PARTITIONS] = owned.log.partitions
    application.on_shutdown.append(dismiss_followers)
    application.on_response_prepare.append(_add_safety_headers)
    application.cleanup_ctx.append(with_peers)
    application.middlewares.extend([_problems, access.middleware()])
    application.add_routes(
        [
            *health.routes(owned),
            *questions.routes(),
            web.get("/v1/openapi.json", _openapi),
            web.get("/", _index),
            web.static("/page", _PAGE),
            web.get("/v1/follow/{table}", _follow, allow_head=False),
            web.get("/v1/fit", _fit),
            web.get("/v1/tables", tables),
            web.get("/v1/tables/{table}", _rows),
            web.get("/v1/tables/{table}/{key:(?s:.*)}", _row),
            web.post(PEER_PATH, _peer),
        ]
    )


@web.middleware
async def _problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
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


async def _index(request: web.Request) -> web.FileResponse:
    return web.FileResponse(_PAGE / "index.html")


async def _follow(request: web.Request) -> web.StreamResponse:
    table = _table(request)
    where = parameters.read(parameters.for_following(table, request.app[PARTITIONS]), request.query)
    at_least = where.pop("min_position", Position())
    return await request.app[_FOLLOWERS].serve(
        request, table.query(parameters.filters_of(where)), at_least
    )


async def _openapi(request: web.Request) -> web.Response:
    return json_response(openapi.document(request.app[PARTITIONS]))


async def _fit(request: web.Request) -> web.Response:
    required = [name for name, one in parameters.FIT_REQUEST.items() if one.required]
    if missing := [name for name in required if not request.query.get(name)]:
        raise BadInput(f"fit needs {' and '.join(missing)}")
    return await _page(request, FIT)


async def _rows(request: web.Request) -> web.Response:
    return await _page(request, _table(request))


async def _page(request: web.Request, table: Table[Any]) -> web.Response:
    where = parameters.read(parameters.for_page(table, request.app[PARTITIONS]), request.query)
    at_least = where.pop("min_position", Position())
    limit, cursor, asked = where.pop("limit", DEFAULT_LIMIT), where.pop("cursor", 0), None
    after, skip = (None, cursor) if isinstance(cursor, int) else (cursor, 0)
    if table is FIT:
        asked = FitRequest(
            where.pop("account"),
            where.pop("partition"),
            where.pop("need"),
            where.pop("at", now()),
            where.pop("seconds", None),
        )
    at, sort, end = where.pop("at", None), where.pop("sort", ()), skip + limit
    # One more than the page, to know whether there is another.
    query = table.query(parameters.filters_of(where), after, end + 1, asked, sort)
    rows, position = await _answer(request, query, at, at_least)
    following = None
    if len(rows) > end:
        following = f"~{end}" if sort else cursors.encode(table, table.key_of(rows[end - 1]))
    return json_response(Page(rows[skip:end], following, str(position)))


async def _answer(
    request: web.Request, query: Query[R], at: int | None, at_least: Position
) -> tuple[list[R], Position]:
    if at is None:
        return await request.app[_GATHERER].answer(query, at_least)
    return await request.app[REPLAYS].answer(query, at)


async def _row(request: web.Request) -> web.Response:
    table = _table(request)
    given = parameters.read(parameters.for_row(request.app[PARTITIONS]), request.query)
    at_least = given.get("min_position", Position())
    # Split before it is unquoted, because a name may hold a slash.
    key = [unquote(part) for part in request.rel_url.raw_parts[4:]]
    if len(key) != len(table.key):
        raise BadInput(f"a key of {table.name} is {'/'.join(table.key)}, with %2F for a slash")
    query = table.query(parameters.read(parameters.columns(table), dict(zip(table.key, key))))
    rows, position = await _answer(request, query, given.get("at"), at_least)
    if not rows:
        return _problem(
            404, f"{table.name} has no row {key} at position {position}", kind=NO_SUCH_ROW
        )
    return json_response(Lookup(rows[0], str(position)))


async def _peer(request: web.Request) -> web.Response:
    body = await request.app[_GATHERER].serve_peer(await request.read())
    return web.Response(body=body, content_type="application/json")


def _table(request: web.Request) -> Table[Any]:
    name = request.match_info["table"]
    if name not in TABLES:
        raise web.HTTPNotFound(text=f"there is no table {name!r}: use {', '.join(TABLES)}")
    return TABLES[name]
