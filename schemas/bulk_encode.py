"""Encoding many events at once, which is nearly twice as quick as one by one.

Arrow makes columns of those that take one schema, and pyruhvro writes the very bytes that fastavro
would. This only ever says yes: what it does not write is left to `avro.encode`, which alone
refuses an event.
"""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Final

from fastavro.schema import to_parsing_canonical_form

from resledger.schemas import avro
from resledger.schemas.amount_fields import is_whole
from resledger.schemas.errors import InvalidEvent
from resledger.schemas.events import TYPE_NAMES, Event, checked, plain_fields

EVENTS_WORTH_LOADING: Final = 10_000  # One by one, they take as long as importing Arrow does.
_LEAST_EVENTS: Final = 200  # So a bridge's trickle never has Arrow imported.
_LEAST_ALIKE: Final = 10

_offered = 0.0


def encode_many(events: Sequence[Event]) -> list[bytes | None]:
    """Each event's record, or None if it has fractions, is invalid, or has too few of its like."""
    global _offered
    records: list[bytes | None] = [None] * len(events)
    if len(events) < _LEAST_EVENTS:
        return records
    _offered += len(events)
    if _offered < EVENTS_WORTH_LOADING:
        return records
    for header, alike in _by_header(events).items():
        if len(alike) >= _LEAST_ALIKE:
            with suppress(ValueError, TypeError):
                bodies = _bodies(header, list(alike.values()))
                written = dict(zip(alike, [header + body for body in bodies]))
                last = max(alike)
                # A wrong record would stay in the log, so fastavro must agree on one.
                if written[last] == avro.encode(events[last]):
                    for number, record in written.items():
                        records[number] = record
    return records


def _by_header(events: Sequence[Event]) -> dict[bytes, dict[int, dict[str, Any]]]:
    """The checked fields of each, by its number."""
    found: dict[bytes, dict[int, dict[str, Any]]] = {}
    for number, event in enumerate(events):
        try:
            if is_whole(fields := plain_fields(event)):
                checked(type(event), fields)
                header = avro.oldest_for(TYPE_NAMES[type(event)], fields, True).header
                found.setdefault(header, {})[number] = fields
        except InvalidEvent:
            continue
    return found


def _bodies(header: bytes, rows: list[dict[str, Any]]) -> list[bytes]:
    from pyarrow import RecordBatch
    from pyruhvro import serialize_record_batch

    schema, columns = _schemas(header)
    (bodies,) = serialize_record_batch(RecordBatch.from_pylist(rows, columns), schema, 1)
    return list(bodies.to_pylist())


@cache
def _schemas(header: bytes) -> tuple[str, Any]:
    """Avro's and Arrow's."""
    from pyruhvro import deserialize_array

    schema = to_parsing_canonical_form(avro.all_schemas()[header].definition)
    # Arrow makes no union of Python values. A whole amount has the same bytes in either.
    schema = schema.replace('["long","string"]', '["long","null"]')
    return schema, deserialize_array([], schema).schema


def _give_up() -> None:
    """A fork lacks pyruhvro's threads, and would wait for them for ever."""
    global _offered
    if _offered >= EVENTS_WORTH_LOADING:
        _offered = -math.inf


os.register_at_fork(after_in_child=_give_up)
