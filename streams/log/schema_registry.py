"""Records that name their schema by an id in Confluent's Schema Registry, in a prefix or a header.

Only the registry can say whether such a record is an event. The result must depend on the log
alone, so a mark on the topology topic says whether the log uses a registry. With no mark these
records are rejected. With one the fold waits for the registry, however long that is away.
"""

import asyncio
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import aclosing
from typing import Final
from uuid import UUID
from weakref import WeakKeyDictionary, WeakSet

from fastavro.schema import SchemaParseException, UnknownType

from resledger.schemas import avro
from resledger.schemas.errors import InvalidEvent, LedgerError, Unavailable, Unreachable
from resledger.schemas.position import TOPOLOGY
from resledger.streams.log.protocol import Log, Message, Record
from resledger.streams.util.secrets import read_secret

SchemaId = int | UUID
Known = Mapping[SchemaId, bytes | str]  # The header of one of our schemas, or why there is none.

MARK: Final[Message] = TOPOLOGY, b"schema-registry", b"This log uses a Schema Registry."
NOT_IN_USE: Final = "this log uses no Schema Registry"
_ADVICE: Final = "if it should, set RESLEDGER_REGISTRY and run `resledger use-registry`"

_ID_HEADER: Final = "__value_schema_id"
_PREFIX_BYTES: Final = 5  # A zero, and then an id.
_IDS: Final = range(1, 2**31)
_GUID_BYTES: Final = 17
_NO_SUCH_SCHEMA: Final = 40403

_headers: dict[SchemaId, bytes | None] = {}  # None is a schema that is not ours.
_marked: Final[WeakSet[Log]] = WeakSet()
_unmarked_until: Final[WeakKeyDictionary[Log, int]] = WeakKeyDictionary()


class SchemaNeeded(LedgerError):
    def __init__(self, schema_id: SchemaId, why: str = "it has not been looked up") -> None:
        super().__init__(schema_id, why)
        self.schema_id = schema_id

    def __str__(self) -> str:
        return "a record needs schema {} of a Schema Registry, and {}".format(*self.args)


def is_configured() -> bool:
    return bool(os.environ.get("RESLEDGER_REGISTRY"))


def is_mark(record: Record) -> bool:
    return (record.key, record.value) == MARK[1:]


async def is_marked(log: Log) -> bool:
    if log not in _marked:
        start = {TOPOLOGY: _unmarked_until.get(log, 0)}
        async with aclosing(log.read(start, await log.ends())) as batches:
            async for batch in batches:
                if any(map(is_mark, batch.records)):
                    _marked.add(log)
                _unmarked_until[log] = batch.end
    return log in _marked


def schema_id(record: Record) -> SchemaId | None:
    return _split(record)[0]


def unframed(record: Record, known: Known | None) -> bytes:
    """The record's value in single-object encoding."""
    wanted, body = _split(record)
    if wanted is None:
        return body
    if known is None:
        raise SchemaNeeded(wanted)
    if isinstance(header := known[wanted], str):
        raise InvalidEvent(header, "unknown-schema")
    return header + body


def _split(record: Record) -> tuple[SchemaId | None, bytes]:
    value = record.value or b""
    if value[: avro.HEADER_BYTES] in avro.all_schemas() or len(value) > avro.MAX_RECORD_BYTES:
        return None, value
    # Only Kafka's records have headers.
    in_header = dict(getattr(record, "headers", ())).get(_ID_HEADER) or b""
    if len(in_header) == _GUID_BYTES and in_header[0] == 1:
        return UUID(bytes=in_header[1:]), value
    if len(in_header) == _PREFIX_BYTES and int.from_bytes(in_header) in _IDS:
        return int.from_bytes(in_header), value
    if len(value) > _PREFIX_BYTES and int.from_bytes(value[:_PREFIX_BYTES]) in _IDS:
        return int.from_bytes(value[:_PREFIX_BYTES]), value[_PREFIX_BYTES:]
    return None, value


async def look_up(log: Log, records: Iterable[Record]) -> Known:
    """In order, so that a failure is of the first record that cannot be read."""
    ids = list(dict.fromkeys(filter(None, map(schema_id, records))))
    try:
        marked = await is_marked(log)
    except (Unavailable, Unreachable) as error:
        raise SchemaNeeded(ids[0], f"the log cannot yet say if it uses one: {error}") from None
    known: dict[SchemaId, bytes | str] = {}
    for wanted in ids:
        if marked:
            header = await _header(wanted)
            known[wanted] = header or f"the registry's schema {wanted} is none of ours"
        elif is_configured() and await _header(wanted):
            # The first release had no mark, and its logs must not lose their events in silence.
            raise SchemaNeeded(wanted, f"{NOT_IN_USE} yet: run `resledger use-registry`")
        else:
            known[wanted] = f"it seems to name schema {wanted}, and {NOT_IN_USE}: {_ADVICE}"
    return known


async def _header(wanted: SchemaId) -> bytes | None:
    if wanted not in _headers:
        text = await asyncio.to_thread(_fetch, wanted)
        try:
            header = avro.header_for(json.loads(text)) if text else None
        except (ValueError, LookupError, TypeError, SchemaParseException, UnknownType):
            header = None
        _headers[wanted] = header if header in avro.all_schemas() else None
    return _headers[wanted]


def _fetch(wanted: SchemaId) -> str | None:
    if not is_configured():
        raise SchemaNeeded(wanted, "none is set: give its address in RESLEDGER_REGISTRY")
    try:
        from confluent_kafka.schema_registry import SchemaRegistryClient
        from confluent_kafka.schema_registry.error import SchemaRegistryError
    except ImportError:
        raise SchemaNeeded(wanted, 'that takes the extra: pip install ".[registry]"') from None
    settings = {"url": os.environ["RESLEDGER_REGISTRY"], "max.retries": 0, "timeout": 10}
    if credentials := read_secret("RESLEDGER_REGISTRY_AUTH"):
        settings["basic.auth.user.info"] = credentials
    try:
        with SchemaRegistryClient(settings) as client:
            if isinstance(wanted, UUID):
                text: str | None = client.get_schema_by_guid(str(wanted)).schema_str
            else:
                text = client.get_schema(wanted).schema_str
    except SchemaRegistryError as error:
        if error.error_code == _NO_SUCH_SCHEMA:
            return None
        raise SchemaNeeded(wanted, f"the registry answers HTTP {error.http_status_code}") from None
    except Exception as error:  # Which HTTP library raised it depends on what is installed.
        why = f"the one in RESLEDGER_REGISTRY cannot be reached ({type(error).__name__})"
        raise SchemaNeeded(wanted, why) from None
    return text
