"""The API's parameters. The server reads each by the same schema that it publishes."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from types import NoneType
from typing import Any, Final, NamedTuple, get_args

import msgspec

from resledger.api import cursors
from resledger.api.models import DATED, DEFAULT_LIMIT, MAX_LIMIT
from resledger.api.scatter_gather import WAIT_SECONDS
from resledger.projections.tables.catalog import TABLES
from resledger.projections.tables.fit import NEED, REPEATED_NEED, parse_need
from resledger.projections.tables.query import Table
from resledger.projections.tables.sorting import sortable
from resledger.schemas import hosts
from resledger.schemas.amounts import Amount
from resledger.schemas.errors import BadInput
from resledger.schemas.position import Position
from resledger.schemas.times import END_OF_TIME, SECOND, as_datetime, micros

_LEAP_YEAR: Final = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DAY: Final = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
# Not `format: date-time`, which has leap seconds and the year 0, and lacks the space.
_TIME: Final = (
    f"((?!0000)[0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)[Tt ]([01][0-9]|2[0-3])(:[0-5][0-9]){{2}}"
    r"(\.[0-9]+)?([Zz]|[+-]([01][0-9]|2[0-3]):?[0-5][0-9])"
)
_LAST_SECOND: Final = END_OF_TIME // SECOND
_SKIP: Final = "~[0-9]{1,9}"
_TRUTH: Final = {"true": True, "True": True, "TRUE": True, "1": True}
_TRUTHS: Final = _TRUTH | {"false": False, "False": False, "FALSE": False, "0": False}


class Parameter(NamedTuple):
    schema: dict[str, Any]
    read: Callable[[str], Any]  # Raises ValueError or BadInput unless the schema admits the text.
    description: str = ""
    required: bool = False
    many: bool = False  # It may be repeated.


def read(declared: Mapping[str, Parameter], given: Mapping[str, str]) -> dict[str, Any]:
    """The values of those that are given: a list of them, for one that may be repeated."""
    values: dict[str, Any] = {}
    for name, spelt in given.items():
        if name not in declared:
            raise BadInput(f"this cannot be filtered by {name!r:.60}: use {', '.join(declared)}")
        if name in values and not declared[name].many:
            raise BadInput(f"give {name} once")
        try:
            value = declared[name].read(spelt)
        except (ValueError, msgspec.DecodeError) as error:
            raise BadInput(f"{spelt!r:.60} is not a value of {name}: {error}") from None
        values[name] = [*values.get(name, ()), value] if declared[name].many else value
    return values


def join_hosts(given: dict[str, Any]) -> None:
    if "hosts" in given:
        given["worker"] = [*given.get("worker", ()), *given.pop("hosts")]


def filters_of(given: dict[str, Any]) -> dict[str, Any]:
    """By column, once all else has been taken out."""
    join_hosts(given)
    return {"at" if name == DATED else name: values for name, values in given.items()}


def for_position(partitions: int) -> dict[str, Parameter]:
    return {"min_position": _position(partitions)}


def for_row(table: Table[Any], partitions: int) -> dict[str, Parameter]:
    return for_position(partitions) | _moment(table)


def _moment(table: Table[Any]) -> dict[str, Parameter]:
    """No replay gives a table that only stream workers have."""
    return {"at": MOMENT} if table.name in TABLES else {}


def for_following(table: Table[Any], partitions: int) -> dict[str, Parameter]:
    return for_filtering(table) | for_position(partitions)


def for_filtering(table: Table[Any]) -> dict[str, Parameter]:
    filters = {
        DATED if name == "at" else name: one._replace(many=True)
        for name, one in columns(table).items()
    }
    return filters | ({"hosts": HOSTS} if "worker" in filters else {}) | {"containing": _CONTAINING}


def for_page(table: Table[Any], partitions: int) -> dict[str, Parameter]:
    """Its cursor is a key, or for sorted rows a count of those to skip."""
    paging = for_skipping(table.row)
    skip = paging["cursor"]
    paging["cursor"] = text(
        f"({cursors.pattern(table)}|{_SKIP})?",
        lambda spelt: cursors.decode(table, spelt) if "." in spelt else skip.read(spelt),
        "it is not the `next` of an earlier page of this table",
    )._replace(description=skip.description)
    asked = FIT_REQUEST if table.arguments else _moment(table)
    return asked | for_following(table, partitions) | paging


def for_skipping(row: type) -> dict[str, Parameter]:
    plain, by_resource = sortable(row)
    keys = "|".join([*plain, *(rf"{name}\.[\s\S]+" for name in by_resource)])
    known = ", ".join([*plain, *(f"{name}.RESOURCE" for name in by_resource)])
    sort = text(f"-?({keys})", str, f"use {known}")
    cursor = text(f"({_SKIP})?", lambda spelt: int(spelt[1:] or 0), "it is not an earlier `next`")
    return {
        "sort": sort._replace(many=True, description="A column. A minus puts the greatest first."),
        "limit": _LIMIT,
        "cursor": cursor._replace(description="The previous page's `next`."),
        "format": _FORMAT,
    }


def count(least: int, most: int) -> Parameter:
    def read_count(spelt: str) -> int:
        if not least <= (number := _integer(spelt)) <= most:
            raise ValueError(f"it must be from {least} to {most}")
        return number

    return Parameter({"type": "integer", "minimum": least, "maximum": most}, read_count)


def columns(table: Table[Any]) -> dict[str, Parameter]:
    return {name: column(kind) for name, kind in table.filters.items()}


def column(kind: Any) -> Parameter:
    kinds = get_args(kind)
    if kind == Amount:
        return _BY_TYPE[float]
    if NoneType not in kinds:
        return one_of({one: one for one in kinds}) if kinds else _BY_TYPE[kind]
    some = column(Amount if kind == Amount | None else kinds[0])
    nothing = [""] if kinds[0] is str else ["", "null"]  # No name is empty, but one may be "null".
    return Parameter(
        some.schema if kinds[0] is str else {"anyOf": [some.schema, {"enum": nothing}]},
        lambda text: None if text in nothing else some.read(text),
        f"{some.description} An empty value asks for null.".lstrip(),
    )


def text(pattern: str, parse: Callable[[str], Any], complaint: str) -> Parameter:
    def read_matching(text: str) -> Any:
        if not re.fullmatch(pattern, text):
            raise ValueError(complaint)
        return parse(text)

    return Parameter({"type": "string", "pattern": f"^({pattern})$"}, read_matching)


def one_of(values: Mapping[str, Any]) -> Parameter:
    def look_up(text: str) -> Any:
        if text not in values:
            raise ValueError(f"use {', '.join(values)}")
        return values[text]

    return Parameter({"type": "string", "enum": list(values)}, look_up)


def _number(text: str) -> int | float:
    if not re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?", text):
        raise ValueError("it is not a number")
    number: int | float = msgspec.json.decode(text)
    return number


def _integer(text: str) -> int:
    if (number := _number(text)) % 1:
        raise ValueError("it is not a whole number")
    return int(number)


def _time(text: str) -> datetime:
    if re.fullmatch(_TIME, text):
        return datetime.fromisoformat(text.upper())
    if re.fullmatch(_TIME, f"{text}Z"):
        raise ValueError("it has no zone: add Z or an offset such as %2B02:00")
    if ":" in text or not 0 <= _number(text) <= _LAST_SECOND:
        raise ValueError("write it like 2026-09-15T09:00:00Z, or as seconds since the epoch")
    return as_datetime(micros(text))


def _micros(text: str) -> int:
    return (_time(text) - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


def _limit(text: str) -> int:
    if not 1 <= (limit := _integer(text) if text else DEFAULT_LIMIT) <= MAX_LIMIT:
        raise ValueError(f"it must be from 1 to {MAX_LIMIT}")
    return limit


def _position(partitions: int) -> Parameter:
    part = f"(topology|{'|'.join(map(str, range(partitions)))}):[0-9]{{1,19}}"
    position = text(
        f"({part})?(,({part})?)*",
        Position.parse,
        f"it is not a position such as 0:12,topology:2, or is from another log than this one, "
        f"which has {partitions} partitions",
    )
    waits = f"A producer's position. Waits up to {WAIT_SECONDS} s until it is folded."
    return position._replace(description=waits)


_TIME_SCHEMA: Final = {
    "anyOf": [
        {"type": "string", "pattern": f"^({_TIME})$", "examples": ["2026-09-15T09:00:00Z"]},
        {"type": "number", "minimum": 0, "maximum": _LAST_SECOND},
    ]
}
_BOOLEAN: Final = one_of(_TRUTHS)
_BY_TYPE: Final[Mapping[type, Parameter]] = {
    str: Parameter({"type": "string"}, str),
    int: Parameter({"type": "integer"}, _integer),
    float: Parameter({"type": "number"}, _number),
    bool: _BOOLEAN._replace(schema={"anyOf": [{"type": "boolean"}, _BOOLEAN.schema]}),
    datetime: Parameter(_TIME_SCHEMA, _time, "A time with its zone, or seconds since the epoch."),
}
_LIMIT: Final = Parameter(
    {
        "anyOf": [{"type": "integer", "minimum": 1, "maximum": MAX_LIMIT}, {"const": ""}],
        "default": DEFAULT_LIMIT,
    },
    _limit,
)
_FORMAT: Final = one_of({"json": "json", "csv": "csv"})._replace(
    description="CSV has all the rows, whatever `limit` and `cursor` are."
)
_CONTAINING: Final = _BY_TYPE[str]._replace(description="Text in any column, in any letter case.")
MOMENT: Final = Parameter(_TIME_SCHEMA, _micros, "Fold only the events dated at or before this.")
HOSTS: Final = Parameter(
    {"type": "string", "format": "host-list"}, hosts.expand, "Workers, such as gpu[01-04]."
)
_NAME: Final = {"type": "string", "minLength": 1}
FIT_REQUEST: Final = {
    "account": Parameter(_NAME, str, "Whose request it is.", required=True),
    "partition": Parameter(_NAME, str, "The cluster partition.", required=True),
    "need": Parameter(
        {"type": "string", "pattern": f"^{NEED}$", "not": {"pattern": REPEATED_NEED}},
        parse_need,
        "Such as cpu=8,mem=16G, with each resource once.",
        required=True,
    ),
    "at": Parameter(_TIME_SCHEMA, _micros, "When reservations are judged. The default is now."),
    "seconds": count(1, _LAST_SECOND)._replace(
        description="The job's time limit. The default is the partition's."
    ),
}
