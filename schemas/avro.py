"""The wire format: Avro single-object encoding over the schemas in `avsc/`.

A record starts with the fingerprint of the schema that wrote it, so no registry is needed.
`NAME.vN.avsc` is never edited. A change is a new version that adds fields with defaults, or lets
an amount be a fraction; all of them read. An event is written in the oldest version that holds it,
so a reader needs a later one only where a producer uses what that added.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from io import BytesIO
from typing import Any, Final, NamedTuple

import fastavro
import msgspec
from fastavro.schema import fingerprint, to_parsing_canonical_form

from resledger.schemas.amount_fields import is_whole
from resledger.schemas.errors import InvalidEvent
from resledger.schemas.events import (
    EVENT_TYPES,
    TYPE_NAMES,
    Event,
    checked,
    from_fields,
    plain_fields,
)

MAX_RECORD_BYTES: Final = 1_000_000  # Under Kafka's default limit, with room for key and framing.

_MAGIC: Final = b"\xc3\x01"
HEADER_BYTES: Final = 10
_DAMAGE: Final = (EOFError, LookupError, ValueError, OverflowError)


class Schema(NamedTuple):
    name: str
    version: int
    definition: dict[str, Any]
    header: bytes
    for_writing: Any
    for_reading: Any
    has_fractions: bool


def _refuse_negative_indexes(schema: Any) -> Any:
    """fastavro would read index -1 as an enum's last symbol, or a union's last branch."""
    if isinstance(schema, list):
        choices = dict(enumerate(map(_refuse_negative_indexes, schema)))
        # Built-in methods, as this is on the hot path. The length is 0 because compiled code adds
        # it to a negative index before looking that up.
        methods = {"__getitem__": choices.__getitem__, "__len__": int}
        return type("Choices", (list,), methods)(choices.values())
    if isinstance(schema, dict):
        for part in schema.keys() & {"type", "symbols", "items", "values"}:
            schema[part] = _refuse_negative_indexes(schema[part])
        for field in schema.get("fields", ()):
            _refuse_negative_indexes(field)
    return schema


def header_for(definition: Any) -> bytes:
    return _MAGIC + bytes.fromhex(fingerprint(to_parsing_canonical_form(definition), "CRC-64-AVRO"))


def _load(file_name: str, text: str) -> Schema:
    name, version, _ = file_name.split(".")
    definition = json.loads(text)
    canonical = to_parsing_canonical_form(definition)
    # The canonical form has no logical types, so an event's times stay plain integers.
    used = canonical if name in EVENT_TYPES else text
    return Schema(
        name,
        int(version[1:]),
        definition,
        header_for(definition),
        fastavro.parse_schema(json.loads(used)),
        _refuse_negative_indexes(fastavro.parse_schema(json.loads(used))),
        '"values":["long",' in canonical,
    )


@cache
def all_schemas() -> Mapping[bytes, Schema]:
    """Every version of every schema, by the header of its records."""
    folder = files("resledger.schemas") / "avsc"
    loaded = [_load(file.name, file.read_text("utf-8")) for file in folder.iterdir()]
    return {schema.header: schema for schema in sorted(loaded, key=lambda schema: schema[:2])}


@cache
def headers_of(name: str) -> tuple[bytes, ...]:
    """How records of that name begin, in each version from the oldest."""
    return tuple(header for header, schema in all_schemas().items() if schema.name == name)


@cache
def newest(name: str) -> Schema:
    return all_schemas()[headers_of(name)[-1]]


def pack(name: str, fields: Mapping[str, Any]) -> bytes:
    return _write(newest(name), fields)


def pack_oldest(name: str, fields: dict[str, Any], whole: bool) -> bytes:
    """In the oldest version that holds the fields, given whether all their amounts are whole."""
    return _write(oldest_for(name, fields, whole), fields)


# The fields that one version lacks, each with its default, and the same for each list of records.
_Lacking = tuple[list[tuple[str, Any]], list[tuple[str, Any]]]


def _lacking(old: dict[str, Any], new: dict[str, Any]) -> _Lacking:
    had = {field["name"]: field["type"] for field in old["fields"]}
    added = [(one["name"], one["default"]) for one in new["fields"] if one["name"] not in had]
    lists = [one for one in new["fields"] if one["name"] in had and "items" in one["type"]]
    changed = [one for one in lists if had[one["name"]] != one["type"]]
    return added, [
        (one["name"], _lacking(had[one["name"]]["items"], one["type"]["items"])) for one in changed
    ]


@cache
def _versions(name: str) -> list[tuple[Schema, _Lacking]]:
    schemas = [all_schemas()[header] for header in headers_of(name)]
    return [(one, _lacking(one.definition, schemas[-1].definition)) for one in schemas]


def _needs_more(fields: dict[str, Any], lacking: _Lacking) -> bool:
    for name, default in lacking[0]:
        if fields[name] != default:
            return True
    for name, inner in lacking[1]:
        for item in fields[name]:
            if _needs_more(item, inner):
                return True
    return False


def holds(schema: Schema, fields: dict[str, Any]) -> bool:
    """Whether that version would lose nothing of an event."""
    return oldest_for(schema.name, fields, is_whole(fields)).version <= schema.version


def oldest_for(name: str, fields: dict[str, Any], whole: bool) -> Schema:
    for schema, lacking in _versions(name):
        if (whole or schema.has_fractions) and not _needs_more(fields, lacking):
            return schema
    raise AssertionError("the newest version lacks nothing")


def _write(schema: Schema, fields: Mapping[str, Any]) -> bytes:
    buffer = BytesIO()
    buffer.write(schema.header)
    fastavro.schemaless_writer(buffer, schema.for_writing, fields, disable_tuple_notation=True)
    return buffer.getvalue()


def unpack(record: bytes | None) -> tuple[str, Any]:
    """The name of a record's schema, and its fields."""
    schema = _schema_of(record)
    return schema.name, _read(schema, record or b"")


def _schema_of(record: bytes | None) -> Schema:
    schema = all_schemas().get(record[:HEADER_BYTES]) if record else None
    if schema is None:
        raise _unknown(record)
    return schema


def _read(schema: Schema, record: bytes) -> Any:
    buffer = BytesIO(record)
    buffer.seek(HEADER_BYTES)
    try:
        fields = fastavro.schemaless_reader(buffer, schema.for_reading)
    except _DAMAGE as error:
        raise InvalidEvent(
            f"the {schema.name} record is cut short or damaged ({type(error).__name__})",
            "undecodable",
        ) from None
    if extra := len(record) - buffer.tell():
        raise InvalidEvent(f"{extra} bytes follow the {schema.name} record", "undecodable")
    return fields


def _unknown(record: bytes | None) -> InvalidEvent:
    if not record:
        return InvalidEvent("the record has no value", "undecodable")
    if record.startswith(_MAGIC) and len(record) >= HEADER_BYTES:
        unknown = record[len(_MAGIC) : HEADER_BYTES].hex()
        return InvalidEvent(f"no schema has the fingerprint {unknown}", "unknown-schema")
    return InvalidEvent("the record is not in Avro single-object encoding", "undecodable")


def encode(event: Event) -> bytes:
    """Check an event and encode it. fastavro alone would write 1.9 or True as the long 1."""
    name, fields = TYPE_NAMES[type(event)], plain_fields(event)
    try:
        if whole := is_whole(fields):
            checked(type(event), fields)
        else:  # This makes a string of each fraction.
            fields = msgspec.to_builtins(from_fields(type(event), fields))
            whole = is_whole(fields)
        return pack_oldest(name, fields, whole)
    except (TypeError, UnicodeError) as error:
        raise InvalidEvent(f"{name}: {error}") from None


def decode(record: bytes | None) -> Event:
    if record and len(record) > MAX_RECORD_BYTES:
        raise InvalidEvent(f"the record is over {MAX_RECORD_BYTES:,} bytes", "too-large")
    schema = _schema_of(record)
    kind = EVENT_TYPES.get(schema.name)
    if kind is None:
        raise InvalidEvent(f"a {schema.name} record is not an event", "unknown-schema")
    fields = _read(schema, record or b"")
    return from_fields(kind, fields) if schema.has_fractions else checked(kind, fields)
