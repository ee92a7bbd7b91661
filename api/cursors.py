"""A page's cursor: the table's name and the last row's key, joined by dots.

Whatever matches a table's pattern is a place in that table, so a schema can describe it exactly.
"""

import base64
from datetime import datetime
from typing import Any, Final

from resledger.projections.tables.query import Key, Table
from resledger.schemas.times import END_OF_TIME, as_datetime, micros

_PATTERNS: Final[dict[type, str]] = {int: "-?[0-9]{1,19}", datetime: "[0-9]{1,18}"}
_BASE64: Final = "([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2,3})?"


def pattern(table: Table[Any]) -> str:
    return r"\.".join([table.name, *(_PATTERNS.get(kind, _BASE64) for kind in table.key_types)])


def encode(table: Table[Any], key: Key) -> str:
    return ".".join([table.name, *map(_encode_part, key)])


def decode(table: Table[Any], cursor: str) -> Key:
    return tuple(map(_decode_part, table.key_types, cursor.split(".")[1:]))


def _encode_part(part: str | int | datetime) -> str:
    if isinstance(part, str):
        return base64.urlsafe_b64encode(part.encode()).decode().rstrip("=")
    return str(micros(part) if isinstance(part, datetime) else part)


def _decode_part(kind: type, text: str) -> str | int | datetime:
    if kind is str:
        return base64.urlsafe_b64decode(text + "==").decode(errors="replace")
    return int(text) if kind is int else as_datetime(min(int(text), END_OF_TIME))
