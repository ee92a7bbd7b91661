"""Events files: JSON Lines, and Avro container files of the same records."""

import codecs
import math
import os
from collections.abc import Container, Iterator, Sequence
from datetime import datetime
from typing import Any, BinaryIO, Final

import fastavro
import msgspec
from fastavro.schema import to_parsing_canonical_form

from resledger.schemas import avro
from resledger.schemas.errors import BadInput, InvalidEvent
from resledger.schemas.events import EVENT_TYPES, TYPE_NAMES, Event, check_date, from_fields
from resledger.schemas.json_form import parse_line, to_json, with_times
from resledger.schemas.times import micros, now

MAX_LINE_BYTES: Final = 64 << 20


class _Keyed(msgspec.Struct, gc=False):
    worker: str


_decode_keyed: Final = msgspec.json.Decoder(_Keyed).decode


def lines(stream: BinaryIO, size: float = math.inf) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank and begin within `size` bytes, numbered.

    One over the limit is cut just past it.
    """
    number = 0
    while size > 0 and (line := stream.readline(MAX_LINE_BYTES + 1)):
        number, size = number + 1, size - len(line)
        if not line.removeprefix(codecs.BOM_UTF8).isspace() and line != codecs.BOM_UTF8:
            yield number, line
        while len(line) > MAX_LINE_BYTES and not line.endswith(b"\n"):
            line = stream.readline(MAX_LINE_BYTES + 1)


def event_of_line(line: bytes) -> Event:
    if len(line) > MAX_LINE_BYTES:
        raise InvalidEvent(f"the line is longer than {MAX_LINE_BYTES >> 20} MiB", "too-large")
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InvalidEvent("the text is UTF-16: save it as UTF-8", "undecodable")
    if line.lstrip(codecs.BOM_UTF8 + b" ").startswith(b"["):
        raise InvalidEvent("expected one JSON object per line, not an array: try jq -c '.[]'")
    event = parse_line(line.removeprefix(codecs.BOM_UTF8))
    check_date(event, now())
    return event


def read_jsonl(
    stream: BinaryIO, size: int, keys: Container[bytes] | None
) -> Iterator[tuple[int, Event | None]]:
    """With `keys`, a line that is plainly some other worker's is left unread, and gives None."""
    for number, line in lines(stream, size):
        if keys is not None and (key := _key_of(line)) and key not in keys:
            yield number, None
            continue
        try:
            event = event_of_line(line)
        except InvalidEvent as error:
            raise InvalidEvent(f"line {number}: {error}", error.reason) from None
        yield number, event


def _key_of(line: bytes) -> bytes | None:
    try:
        return _decode_keyed(line).worker.encode()
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def json_line(event: Event) -> bytes:
    return msgspec.json.encode(to_json(event)) + b"\n"


def _full_name(name: str) -> str:
    definition = avro.newest(name).definition
    return f"{definition['namespace']}.{definition['name']}"


def _schemas_of(records: Any) -> tuple[dict[str, avro.Schema], bool]:
    """A file's schemas by full name, and whether they are a union."""
    known = {to_parsing_canonical_form(one.definition): one for one in avro.all_schemas().values()}
    written = msgspec.json.decode(records.metadata["avro.schema"])
    union, schemas = isinstance(written, list), {}
    for branch in written if union else [written]:
        schema = known.get(to_parsing_canonical_form(branch))
        if schema is None or schema.name not in EVENT_TYPES:
            raise BadInput("the file's schema is not one of resledger's event schemas")
        schemas[_full_name(schema.name)] = schema
    return schemas, union


def read_avro(stream: BinaryIO) -> Iterator[tuple[int, Event]]:
    number = 1
    try:
        records: Any = fastavro.reader(stream, return_record_name=True)
        # Checked before any record is read: a foreign schema can make a few bytes take for ever.
        schemas, union = _schemas_of(records)
        for record in records:
            name, fields = record if union else (next(iter(schemas)), record)
            event = from_fields(EVENT_TYPES[schemas[name].name], with_times(fields, _as_micros))
            check_date(event, now())
            yield number, event
            number += 1
    except BadInput as error:
        raise BadInput(f"record {number}: {error}") from None
    except Exception as error:  # Each codec has its own for damage, and so has each part of Avro.
        raise BadInput(
            f"record {number}: this is not a whole Avro container file of events ({error!r:.100})"
        ) from None


def _as_micros(moment: object) -> object:
    return micros(moment) if isinstance(moment, datetime) else moment


def avro_record(event: Event) -> tuple[str, Any]:
    # To fastavro a tuple names a union's branch, so the event's own must become lists.
    return _full_name(TYPE_NAMES[type(event)]), msgspec.json.decode(msgspec.json.encode(event))


def write_avro(stream: BinaryIO, records: Sequence[tuple[str, Any]]) -> None:
    """Write what `avro_record` gave, after any events that the file holds, and in their schemas."""
    schema = fastavro.parse_schema([avro.newest(kind).definition for kind in EVENT_TYPES])
    if stream.tell():
        stream.seek(0)
        try:
            found, union = _schemas_of(fastavro.reader(stream))
        except Exception:
            found, union = {}, False
        if not union or not all(
            name in found and avro.holds(found[name], one) for name, one in records
        ):
            raise BadInput(f"{stream.name} does not hold today's event schemas: name a new file")
        stream.seek(0, os.SEEK_END)
    fastavro.writer(stream, schema, records, codec="deflate")
