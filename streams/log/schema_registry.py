"""Records in Confluent's Schema Registry framing: a zero byte and a schema id before the Avro.

Whether such a record is an event cannot be known without the registry. Rejecting it meanwhile
would make the result depend on the registry's uptime, so the fold waits instead.
"""

import asyncio
import json
import os
from typing import Final

from fastavro.schema import SchemaParseException, UnknownType

from resledger.schemas import avro
from resledger.schemas.errors import InvalidEvent, LedgerError
from resledger.streams.util.secrets import read_secret

_FRAME_BYTES: Final = 5
_NO_SUCH_SCHEMA: Final = 40403

_headers: dict[int, bytes | None] = {}  # By schema id. None is a schema that is not ours.


class SchemaNeeded(LedgerError):
    def __init__(self, schema_id: int, why: str = "it has not been looked up") -> None:
        super().__init__(schema_id, why)
        self.schema_id = schema_id

    def __str__(self) -> str:
        return "a record needs schema {} of a Schema Registry, and {}".format(*self.args)


def schema_id(value: bytes | None) -> int:
    """0 if the record is not framed for a registry. Ids begin at 1."""
    framed = value and value[0] == 0 and _FRAME_BYTES < len(value) <= avro.MAX_RECORD_BYTES
    return int.from_bytes(value[1:_FRAME_BYTES]) if value and framed else 0


def unframed(value: bytes | None) -> bytes:
    """The same record in single-object encoding."""
    if not value or not (number := schema_id(value)):
        return value or b""
    if number not in _headers:
        raise SchemaNeeded(number)
    if (header := _headers[number]) is None:
        raise InvalidEvent(f"the registry's schema {number} is none of ours", "unknown-schema")
    return header + value[_FRAME_BYTES:]


async def look_up(number: int) -> None:
    text = await asyncio.to_thread(_fetch, number)
    try:
        header = avro.header_for(json.loads(text)) if text else None
    except (ValueError, LookupError, TypeError, SchemaParseException, UnknownType):
        header = None
    _headers[number] = header if header in avro.all_schemas() else None


def _fetch(number: int) -> str | None:
    if not (url := os.environ.get("RESLEDGER_REGISTRY")):
        raise SchemaNeeded(number, "none is set: give its address in RESLEDGER_REGISTRY")
    try:
        from confluent_kafka.schema_registry import SchemaRegistryClient
        from confluent_kafka.schema_registry.error import SchemaRegistryError
    except ImportError:
        raise SchemaNeeded(number, 'that takes the extra: pip install ".[registry]"') from None
    settings = {"url": url, "max.retries": 0, "timeout": 10}
    if credentials := read_secret("RESLEDGER_REGISTRY_AUTH"):
        settings["basic.auth.user.info"] = credentials
    try:
        with SchemaRegistryClient(settings) as client:
            text: str | None = client.get_schema(number).schema_str
    except SchemaRegistryError as error:
        if error.error_code == _NO_SUCH_SCHEMA:
            return None
        raise SchemaNeeded(number, f"the registry answers HTTP {error.http_status_code}") from None
    except Exception as error:  # Which HTTP library raised it depends on what is installed.
        why = f"the one in RESLEDGER_REGISTRY cannot be reached ({type(error).__name__})"
        raise SchemaNeeded(number, why) from None
    return text
