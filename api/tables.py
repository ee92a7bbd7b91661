"""The routes of the tables: pages, rows, CSV and following."""

import asyncio
from dataclasses import replace
from typing import Any, Final
from urllib.parse import unquote

from aiohttp import web
from yarl import URL

from resledger.api import cursors, parameters
from resledger.api.downloads import csv_response
from resledger.api.models import DEFAULT_LIMIT, MAX_QUERIES, Lookup, Page
from resledger.api.questions import PARTITIONS, REPLAYS, json_response
from resledger.api.scatter_gather import ScatterGather
from resledger.api.sse import Followers
from resledger.projections.tables.catalog import POOLS, REMOVED, SERVED
from resledger.projections.tables.fit import FIT, FitRequest
from resledger.projections.tables.query import Query, R, Table
from resledger.projections.tables.sorting import sort_rows
from resledger.schemas.errors import BadInput, LedgerError
from resledger.schemas.position import Position
from resledger.schemas.times import micros, now, rfc3339

GATHERER: Final = web.AppKey("gatherer", ScatterGather)
FOLLOWERS: Final = web.AppKey("followers", Followers)
_MOST_CSV_ROWS: Final = 250_000


class NoSuchRow(LedgerError):
    pass


def routes() -> list[web.RouteDef]:
    return [
        web.get("/v1/follow", _follow_several, allow_head=False),
        web.get("/v1/follow/{table}", _follow, allow_head=False),
        web.get("/v1/fit", _fit),
        web.get("/v1/tables/{table}", _rows),
        web.get("/v1/tables/{table}/{key:(?s:.*)}", _row),
    ]


async def _follow(request: web.Request) -> web.StreamResponse:
    table = _table(request)
    where = parameters.read(parameters.for_following(table, request.app[PARTITIONS]), request.query)
    at_least = where.pop("min_position", Position())
    return await request.app[FOLLOWERS].serve_one(request, _query(table, where), at_least)


async def _follow_several(request: web.Request) -> web.StreamResponse:
    if not len(set(request.query)) == len(request.query) <= MAX_QUERIES:
        raise BadInput(f"give up to {MAX_QUERIES} queries, each under a name of its own")
    queries = {}
    for name, spelt in request.query.items():
        table_name, _, filters = spelt.partition("?")
        if (table := SERVED.get(table_name)) is None:
            raise BadInput(_no_such_table(table_name))
        given = URL.build(query_string=filters, encoded=True).query
        queries[name] = _query(table, parameters.read(parameters.for_filtering(table), given))
    return await request.app[FOLLOWERS].serve_several(request, queries)


def _query(table: Table[R], where: dict[str, Any], **more: Any) -> Query[R]:
    containing = where.pop("containing", "")
    return table.query(parameters.filters_of(where), containing=containing, **more)


async def _fit(request: web.Request) -> web.Response:
    required = [name for name, one in parameters.FIT_REQUEST.items() if one.required]
    if missing := [name for name in required if not request.query.get(name)]:
        raise BadInput(f"fit needs {' and '.join(missing)}")
    return await _page(request, FIT)


async def _rows(request: web.Request) -> web.Response:
    return await _page(request, _table(request))


async def _page(request: web.Request, table: Table[Any]) -> web.Response:
    where = parameters.read(parameters.for_page(table, request.app[PARTITIONS]), request.query)
    at_least, form = where.pop("min_position", Position()), where.pop("format", "json")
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
    if form == "csv":
        rows = await _all_rows(request, _query(table, where, arguments=asked), at, at_least)
        rows = await asyncio.to_thread(sort_rows, rows, sort)
        return await csv_response(table.name, rows, list(table.columns))
    # One more than the page, to know whether there is another.
    query = _query(table, where, after=after, limit=end + 1, arguments=asked, sort=sort)
    rows, position = await _answer(request, query, at, at_least)
    following = None
    if len(rows) > end:
        following = f"~{end}" if sort else cursors.encode(table, table.key_of(rows[end - 1]))
    return json_response(Page(rows[skip:end], following, str(position)))


async def _all_rows(
    request: web.Request, query: Query[R], at: int | None, at_least: Position
) -> list[R]:
    """In pages where that costs no more, so that the fold goes on between them."""
    is_paged = at is None and query.table.merge is None
    query, rows = replace(query, limit=DEFAULT_LIMIT if is_paged else _MOST_CSV_ROWS + 1), []
    while True:
        page, _ = await _answer(request, query, at, at_least)
        rows += page
        if len(rows) > _MOST_CSV_ROWS:
            raise BadInput(
                f"that is over {_MOST_CSV_ROWS:,} rows: add a filter, or use the command's CSV"
            )
        if len(page) != query.limit:
            return rows
        query = replace(query, after=query.table.key_of(page[-1]))
        await asyncio.sleep(0)


async def _answer(
    request: web.Request, query: Query[R], at: int | None, at_least: Position
) -> tuple[list[R], Position]:
    if at is None:
        return await request.app[GATHERER].answer(query, at_least)
    return await request.app[REPLAYS].answer(query, at)


async def _row(request: web.Request) -> web.Response:
    table = _table(request)
    given = parameters.read(parameters.for_row(table, request.app[PARTITIONS]), request.query)
    at_least, at = given.get("min_position", Position()), given.get("at")
    # Split before it is unquoted, because a name may hold a slash.
    key = [unquote(part) for part in request.rel_url.raw_parts[4:]]
    if len(key) != len(table.key):
        raise BadInput(f"a key of {table.name} is {'/'.join(table.key)}, with %2F for a slash")
    where = parameters.read(parameters.columns(table), dict(zip(table.key, key)))
    rows, position = await _answer(request, table.query(where), at, at_least)
    if rows:
        return json_response(Lookup(rows[0], str(position)))
    missing = f"{table.name} has no row {key} at position {position}"
    if table is POOLS:
        for one in (await _answer(request, REMOVED.query(where), at, at_least))[0]:
            missing += f": that worker was removed at {rfc3339(micros(one.removed_at))}"
    raise NoSuchRow(missing)


def _table(request: web.Request) -> Table[Any]:
    name = request.match_info["table"]
    if name not in SERVED:
        raise web.HTTPNotFound(text=_no_such_table(name))
    return SERVED[name]


def _no_such_table(name: str) -> str:
    return f"there is no table {name!r:.60}: use {', '.join(SERVED)}"
