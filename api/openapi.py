"""The OpenAPI document, derived from the tables so that it cannot fall behind them."""

from functools import cache
from importlib.metadata import version
from typing import Any, Final

import msgspec

from resledger.api.models import DEFAULT_LIMIT, MAX_LIMIT, Catalog, Lookup, Page, Problem
from resledger.api.scatter_gather import WAIT_SECONDS
from resledger.projections.tables.catalog import TABLES
from resledger.schemas.rows import FitRow

_PROBLEMS: Final = {
    "400": "A parameter is not valid.",
    "404": "No such row, as of the position in `detail`.",
    "503": "A needed partition is unowned, restoring or short of `min_position`. See Retry-After.",
}
_MIN_POSITION: Final = {
    "name": "min_position",
    "in": "query",
    "description": f"A producer's position. Waits up to {WAIT_SECONDS} s until it is folded.",
    "schema": {"type": "string"},
}
_FIT: Final = {
    "account": "Whose request it is.",
    "partition": "The cluster partition.",
    "need": "Such as cpu=8,mem=16G.",
    "at": "The time at which reservations are judged. The default is now.",
}
_PAGING: Final = (
    {
        "name": "limit",
        "in": "query",
        "schema": {"type": "integer", "minimum": 1, "maximum": MAX_LIMIT, "default": DEFAULT_LIMIT},
    },
    {
        "name": "cursor",
        "in": "query",
        "description": "The `next` of the previous page.",
        "schema": {"type": "string"},
    },
)


@cache
def document() -> dict[str, Any]:
    generic: Any = Page, Lookup
    shapes = [
        Problem,
        Catalog,
        Page[FitRow],
        *(shape[t.row] for t in TABLES.values() for shape in generic),
    ]
    references, components = msgspec.json.schema_components(
        shapes, ref_template="#/components/schemas/{name}"
    )
    problem, catalog, fits, *answers = references

    def get(name: str, summary: str, parameters: list[Any], answer: Any, *codes: str) -> Any:
        responses = {"200": _response(summary, "application/json", answer)}
        for code in codes:
            responses[code] = _response(_PROBLEMS[code], "application/problem+json", problem)
        operation = {"operationId": name, "summary": summary, "parameters": parameters}
        return {"get": {**operation, "responses": responses}}

    paths = {"/v1/tables": get("list_tables", "The tables, their keys and columns", [], catalog)}
    asked = [
        {
            "name": name,
            "in": "query",
            "required": name != "at",
            "description": meaning,
            "schema": {"type": "string"},
        }
        for name, meaning in _FIT.items()
    ]
    summary = "Which of a partition's workers could take a request"
    paths["/v1/fit"] = get("fit", summary, [*asked, *_PAGING, _MIN_POSITION], fits, "400", "503")
    for table, page, lookup in zip(TABLES.values(), answers[::2], answers[1::2], strict=True):
        columns = {
            name: {"name": name, "in": "query", "schema": msgspec.json.schema(kind)}
            for name, kind in table.filters.items()
        }
        key = [{**columns[name], "in": "path", "required": True} for name in table.key]
        path = f"/v1/tables/{table.name}"
        paths[path] = get(
            f"list_{table.name}",
            f"Rows of {table.name} that have all the given values",
            [*columns.values(), *_PAGING, _MIN_POSITION],
            *(page, "400", "503"),
        )
        summary = f"The rows of {table.name} and then their changes, as server-sent events"
        follow = get(
            f"follow_{table.name}", summary, [*columns.values(), _MIN_POSITION], {}, "400", "503"
        )
        follow["get"]["responses"]["200"] = _response(
            summary, "text/event-stream", {"type": "string"}
        )
        paths[f"/v1/follow/{table.name}"] = follow
        paths[path + "".join(f"/{{{name}}}" for name in table.key)] = get(
            f"get_{table.name}_row",
            f"One row of {table.name}",
            [*key, _MIN_POSITION],
            *(lookup, "400", "404", "503"),
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "resledger table API", "version": version("resledger")},
        "paths": paths,
        "security": [{}, {"token": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _response(description: str, media_type: str, schema: Any) -> dict[str, Any]:
    return {"description": description, "content": {media_type: {"schema": schema}}}
