"""The OpenAPI document, derived from the tables so that it cannot fall behind them."""

from functools import cache
from importlib.metadata import version
from typing import Any, Final

import msgspec

from resledger.api import parameters
from resledger.api.models import (
    MAX_QUERIES,
    Answer,
    AuditAnswer,
    Catalog,
    Explained,
    Heartbeat,
    Lookup,
    Page,
    Problem,
)
from resledger.api.question_parameters import for_explaining, for_question
from resledger.projections.history.audit import AUDIT
from resledger.projections.history.catalog import QUESTIONS
from resledger.projections.tables.catalog import SERVED
from resledger.projections.tables.fit import FIT
from resledger.schemas.rows import FitRow

_PROBLEMS: Final = {
    "400": "A parameter is unknown or not as its schema says, or the answer is too large.",
    "401": "The bearer token is missing or wrong.",
    "403": "The worker has no token, and was not asked by a loopback name.",
    "404": "No such row, as of the position in `detail`, or no such cluster partition.",
    "503": "A needed partition is unowned, restoring or short of `min_position`. See Retry-After.",
}
_NAMED_QUERIES: Final = {
    "name": "queries",
    "in": "query",
    "required": False,
    "description": "Each is NAME=TABLE, or NAME=TABLE?COLUMN=VALUE with that value escaped.",
    "explode": True,
    "schema": {
        "type": "object",
        "additionalProperties": {"type": "string"},
        "maxProperties": MAX_QUERIES,
    },
}


@cache
def document(partitions: int) -> dict[str, Any]:
    generic: Any = Page, Lookup
    listing: Any = Answer
    listings = [one for one in QUESTIONS.values() if one.answer]
    shapes = [
        Problem,
        Catalog,
        Page[FitRow],
        AuditAnswer,
        Explained,
        Heartbeat,
        *(listing[one.answer] for one in listings),
        *(shape[t.row] for t in SERVED.values() for shape in generic),
    ]
    references, components = msgspec.json.schema_components(
        shapes, ref_template="#/components/schemas/{name}"
    )
    as_text = b'"type":"string","format":"decimal"'  # The API writes a fraction as a number.
    components = msgspec.json.decode(
        msgspec.json.encode(components).replace(as_text, b'"type":"number"')
    )
    problem, catalog, fits, audit, explained, clock, *answers = references
    lists, answers = answers[: len(listings)], answers[len(listings) :]

    def get(name: str, summary: str, asked: list[Any], answer: Any, *codes: str) -> Any:
        responses = {"200": _response(summary, "application/json", answer)}
        if any(one["name"] == "format" for one in asked):
            responses["200"]["content"]["text/csv"] = {"schema": {"type": "string"}}
        for code in sorted([*codes, "401", "403"]):
            responses[code] = _response(_PROBLEMS[code], "application/problem+json", problem)
        operation = {"operationId": name, "summary": summary, "parameters": asked}
        return {"get": {**operation, "responses": responses}}

    def stream(name: str, summary: str, asked: list[Any]) -> Any:
        route = get(name, summary, asked, {}, "400", "503")
        events = _response(summary, "text/event-stream", {"type": "string"})
        route["get"]["responses"]["200"] = events
        return route

    paths = {"/v1/tables": get("list_tables", "The tables, their keys and columns", [], catalog)}
    summary = "Which of a partition's workers could take a request"
    paths["/v1/fit"] = get(
        "fit", summary, _listed(parameters.for_page(FIT, partitions)), fits, "400", "404", "503"
    )
    for question, answer in zip([AUDIT, *listings], [audit, *lists], strict=True):
        asked = _listed(for_question(question, partitions))
        paths[f"/v1/{question.name}"] = get(
            question.name, question.summary, asked, answer, "400", "503"
        )
    asked = _listed(parameters.for_position(partitions))
    paths["/v1/clock"] = get("clock", "How fresh the answers are", asked, clock, "400", "503")
    asked, summary = _listed(for_explaining(partitions)), "A worker's episode, event by event"
    paths["/v1/explain"] = get("explain", summary, asked, explained, "400", "404", "503")
    summary = "A small events file that reproduces what `explain` shows"
    paths["/v1/export"] = get("export", summary, asked, {}, "400", "404", "503")
    paths["/v1/export"]["get"]["responses"]["200"] = _response(
        summary, "application/jsonl", {"type": "string"}
    )
    summary = "Heartbeats, and the rows and changes of several queries, as server-sent events"
    paths["/v1/follow"] = stream("follow", summary, [_NAMED_QUERIES])
    for table, page, lookup in zip(SERVED.values(), answers[::2], answers[1::2], strict=True):
        columns = parameters.columns(table)
        key = _listed({name: columns[name] for name in table.key}, "path")
        path = f"/v1/tables/{table.name}"
        paths[path] = get(
            f"list_{table.name}",
            f"Rows of {table.name} that have all the given values",
            _listed(parameters.for_page(table, partitions)),
            *(page, "400", "503"),
        )
        summary = f"The rows of {table.name} and then their changes, as server-sent events"
        asked = _listed(parameters.for_following(table, partitions))
        paths[f"/v1/follow/{table.name}"] = stream(f"follow_{table.name}", summary, asked)
        paths[path + "".join(f"/{{{name}}}" for name in table.key)] = get(
            f"get_{table.name}_row",
            f"One row of {table.name}",
            [*key, *_listed(parameters.for_row(table, partitions))],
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


def _listed(declared: dict[str, parameters.Parameter], place: str = "query") -> list[Any]:
    return [
        {
            "name": name,
            "in": place,
            "required": one.required or place == "path",
            "schema": {"type": "array", "items": one.schema} if one.many else one.schema,
        }
        | ({"description": one.description} if one.description else {})
        for name, one in declared.items()
    ]


def _response(description: str, media_type: str, schema: Any) -> dict[str, Any]:
    return {"description": description, "content": {media_type: {"schema": schema}}}
