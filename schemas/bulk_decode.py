"""Decoding many records at once, which is several times as quick as one by one.

pyruhvro reads those of one type into Arrow columns. Each column is checked against its field's
annotation, and the events are put together from the columns. This only ever says yes: what it
cannot vouch for is left to `avro.decode`, which alone rejects a record.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from io import BytesIO
from types import GenericAlias, UnionType
from typing import Annotated, Any, Final, Union, final, get_args, get_origin

import fastavro
import msgspec
from fastavro.schema import to_parsing_canonical_form
from msgspec.structs import astuple, fields

from resledger.schemas import avro
from resledger.schemas.amount_fields import AMOUNT_FIELDS
from resledger.schemas.amounts import Amount
from resledger.schemas.errors import BadInput
from resledger.schemas.events import EVENT_TYPES, Event

RECORDS_WORTH_LOADING: Final = 20_000  # Fewer are decoded one by one before Arrow is imported.
_LEAST_BYTES: Final = 1000  # Fewer are decoded one by one before their columns are set up.
# pyruhvro ignores trailing bytes. Reading this unguessable number after a record's last field
# proves that there were none, and that the record was not short.
_END: Final = 1 << 56 | int.from_bytes(os.urandom(7))


def decode_many(records: list[bytes]) -> list[Event | None]:
    """Each record's event, or None if its type is scarce here or one of them is not valid."""
    by_header: dict[bytes, list[int]] = {}
    for number, record in enumerate(records):
        header = record[: avro.HEADER_BYTES]
        if (alike := by_header.get(header)) is None:
            alike = by_header[header] = []
        alike.append(number)
    events: list[Event | None] = [None] * len(records)
    for header, alike in by_header.items():
        sizes = [len(records[number]) for number in alike]
        worthwhile = sum(sizes) >= _LEAST_BYTES and max(sizes) <= avro.MAX_RECORD_BYTES
        if worthwhile and (reader := _reader(header)):
            with suppress(ValueError, BadInput, msgspec.ValidationError):
                for number, event in zip(alike, reader.read([records[n] for n in alike])):
                    events[number] = event
    return events


def load() -> None:
    """Takes a tenth of a second, the first time."""
    _reader(avro.newest("round").header)


@cache
def _known_reader(header: bytes) -> "_Reader":
    return _Reader(avro.all_schemas()[header])


def _reader(header: bytes) -> "_Reader | None":
    schema = avro.all_schemas().get(header)
    return _known_reader(header) if schema and schema.name in EVENT_TYPES else None


@final
class _Reader:
    def __init__(self, version: avro.Schema) -> None:
        from pyruhvro import deserialize_array

        schema = json.loads(to_parsing_canonical_form(version.definition))
        schema["fields"].append({"name": "_end", "type": "long"})
        end = BytesIO()
        fastavro.schemaless_writer(end, "long", _END)
        self._schema, self._end = json.dumps(schema), end.getvalue()
        self._deserialize = deserialize_array
        self._events = _Column(EVENT_TYPES[version.name])
        self.read([])  # So that Arrow is imported, and a schema that it cannot take is an error.

    def read(self, records: list[bytes]) -> list[Event]:
        bodies = [record[avro.HEADER_BYTES :] + self._end for record in records]
        table = self._deserialize(bodies, self._schema).to_struct_array()
        if table.field("_end").to_pylist().count(_END) != len(records):
            raise ValueError("a record is longer or shorter than its fields")
        return self._events.values(table)


@final
class _Column:
    """Turns an Arrow array into checked values of one annotation."""

    def __init__(self, annotation: Any, field_name: str = "") -> None:
        self._field_name = field_name
        # In a Struct, because msgspec would work through a bare annotation again at each call.
        only_field = "values", GenericAlias(list, annotation)
        self._checked = msgspec.defstruct("Checked", [only_field], array_like=True)
        while get_origin(annotation) in (Annotated, Union, UnionType):
            annotation = get_args(annotation)[0]
        self._kind: Any = get_origin(annotation) or annotation
        self._fields: dict[str, _Column] = {}
        self._parts: list[_Column] = []
        if hasattr(self._kind, "__struct_fields__"):
            self._fields = {one.name: _Column(one.type, one.name) for one in fields(annotation)}
        elif self._kind in (dict, Mapping, tuple):
            parts = [part for part in get_args(annotation) if part is not ...]
            self._parts = [_Column(part, field_name) for part in parts]

    def values(self, array: Any, resources: list[str] | None = None) -> list[Any]:
        """`resources`: for amounts in a version that has fractions, what each row is of."""
        if array.null_count == len(array):
            return self._check([None] * len(array))
        if self._fields:
            # An older version lacks the last fields, which then take their defaults.
            given = [name for name in self._fields if array.type.get_field_index(name) >= 0]
            columns = [self._fields[name].values(array.field(name)) for name in given]
            return list(map(self._kind, *columns))
        if not self._parts:
            return self._check(self._amounts(array, resources) if resources else array.to_pylist())
        bounds = array.offsets.to_pylist()
        if self._kind is tuple:
            rows = self._tuples(array, bounds)
        else:
            rows = self._dicts(array, bounds, resources)
        self._check([max(rows, key=len)])  # Their contents are checked, which leaves their size.
        if array.null_count:
            return [row if given else None for row, given in zip(rows, _given(array))]
        return rows

    def _amounts(self, union: Any, resources: list[str]) -> list[Any]:
        amounts: list[Any] = union.field(0).to_pylist()
        if union.field(0).null_count:
            for row, text in enumerate(union.field(1).to_pylist()):
                if text is not None:
                    amounts[row] = _fraction(self._field_name, resources[row], text)
        return amounts

    def _dicts(self, array: Any, bounds: list[int], resources: list[str] | None) -> list[Any]:
        keys = self._parts[0].values(array.keys)
        if resources is not None:  # These are samples, by job.
            resources = [
                one for row, one in enumerate(resources) for _ in range(*bounds[row : row + 2])
            ]
        elif "union" in str(array.type):
            resources = keys
        items = self._parts[1].values(array.items, resources)
        return [
            {keys[n]: items[n] for n in range(bounds[row], bounds[row + 1])}
            for row in range(len(array))
        ]

    def _tuples(self, array: Any, bounds: list[int]) -> list[Any]:
        items = self._parts[0].values(array.values)
        return [tuple(items[bounds[row] : bounds[row + 1]]) for row in range(len(array))]

    def _check(self, values: list[Any]) -> list[Any]:
        checked: list[Any] = astuple(msgspec.convert([values], self._checked))[0]
        return checked


@lru_cache(maxsize=4096)  # A cluster's jobs come in few sizes.
def _fraction(field_name: str, resource: str, text: str) -> Amount:
    amount: Amount = AMOUNT_FIELDS[field_name](resource, text)
    return amount


def _given(array: Any) -> list[bool]:
    """`array.is_valid()`, which would import all of pyarrow.compute."""
    from pyarrow import Array, bool_

    bitmap = Array.from_buffers(bool_(), len(array), [None, array.buffers()[0]])
    return list(bitmap.to_pylist())
