"""Events as JSON objects: read as people write them, written in one spelling."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any, Final, cast

import msgspec

from resledger.schemas import hosts
from resledger.schemas.amount_fields import AMOUNT_FIELDS, NOT_MEASURED, is_whole, with_amounts
from resledger.schemas.amounts import Amount, parse_whole, shown
from resledger.schemas.errors import BadInput, InvalidEvent
from resledger.schemas.events import (
    EVENT_TYPES,
    TYPE_NAMES,
    Event,
    ListedJob,
    ReservedPart,
    Suspension,
    from_fields,
    plain_fields,
)
from resledger.schemas.times import micros, rfc3339

_DECODER: Final = msgspec.json.Decoder(float_hook=Decimal)
_TIME_FIELDS: Final = ("at", "start", "end", "started_at")
_LISTS_OF_RECORDS: Final[Mapping[str, type[msgspec.Struct]]] = {
    "jobs": ListedJob,
    "suspensions": Suspension,
    "parts": ReservedPart,
}
# Left out of the JSON, like a null.
_DEFAULTS: Final = {
    **dict.fromkeys(
        ("suspended", "double_booked", "estimated", "continued", "in_order", "spares_running"),
        False,
    ),
    "kind": "machine",
}


def parse_line(line: bytes | str) -> Event:
    try:
        return from_json(_DECODER.decode(line))
    except UnicodeError:
        raise InvalidEvent("the text is not UTF-8: save it as UTF-8", "undecodable") from None
    except RecursionError:
        raise InvalidEvent("the JSON is nested too deeply", "undecodable") from None
    except (msgspec.DecodeError, ArithmeticError) as error:
        raise InvalidEvent(f"expected one JSON object per line ({error})", "undecodable") from None


def from_json(fields: object) -> Event:
    """Read one event from its JSON object."""
    if not isinstance(fields, Mapping):
        raise InvalidEvent('an event is one JSON object, such as {"type": "round", ...}')
    # Programs write nearly all lines, and theirs need no respelling.
    with suppress(KeyError, TypeError, BadInput):
        return from_fields(EVENT_TYPES[fields["type"]], with_times(fields, micros))
    lowered = _lower_keys(fields)
    name = lowered.pop("type", None)
    if name is None:
        raise InvalidEvent("the field `type` is missing")
    kind = EVENT_TYPES.get(str(name).strip().lower())
    if kind is None:
        raise InvalidEvent(f"`type`: {_unknown('event type', str(name), EVENT_TYPES)}")
    return from_fields(kind, _respell(lowered, kind))


def to_json(event: Event) -> dict[str, Any]:
    """The JSON object that `from_json` reads back as the same event."""
    fields = with_times(plain_fields(event), rfc3339)
    if not is_whole(fields):
        fields = with_amounts(with_amounts(fields), _for_json)
    for name in _LISTS_OF_RECORDS:
        if fields.get(name):
            fields[name] = [_without_defaults(one) for one in fields[name]]
    for samples in fields.get("usage", {}).values():
        samples.update({job: None for job, sample in samples.items() if sample == NOT_MEASURED})
    return _without_defaults(fields)


def _for_json(resource: str, amount: Amount) -> int | float | str:
    """A float if that has the very same digits, as it does below a billion."""
    if isinstance(amount, int):
        return amount
    return float(amount) if Decimal(str(float(amount))) == amount else str(amount)


def with_times(fields: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    converted = {**fields}
    for name in _TIME_FIELDS:
        if converted.get(name) is not None:
            converted[name] = convert(converted[name])
    for name in _LISTS_OF_RECORDS:
        if converted.get(name):
            converted[name] = [with_times(one, convert) for one in converted[name]]
    return converted


def _without_defaults(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if value is not None and value != _DEFAULTS.get(name)
    }


def _lower_keys(fields: Mapping[Any, Any]) -> dict[str, Any]:
    lowered = {str(name).strip().lower(): value for name, value in fields.items()}
    if len(lowered) < len(fields):
        raise InvalidEvent("a field is given twice, in different letter case")
    return lowered


def _respell(fields: Mapping[str, Any], kind: type[msgspec.Struct]) -> dict[str, Any]:
    respelt = {}
    for name, value in fields.items():
        if name not in kind.__struct_fields__:
            raise InvalidEvent(_unknown("field", name, kind.__struct_fields__))
        if value is not None:
            respelt[name] = _within(name, _SPELLINGS.get(name, _name), value)
    return respelt


def _within(place: object, read: Callable[[Any], Any], value: Any) -> Any:
    try:
        return read(value)
    except BadInput as error:
        raise InvalidEvent(f"`{place!s:.60}`: {error}") from None


def _unknown(what: str, name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name[:60], known, n=1)
    advice = f"did you mean `{nearest[0]}`?" if nearest else f"expected {', '.join(known)}"
    return f"unknown {what} {name!r:.60}: {advice}"


def _each_value(read: Callable[[Any], Any], mapping: Any) -> dict[Any, Any]:
    if not isinstance(mapping, Mapping):
        raise BadInput(f"expected an object, got {shown(mapping)}")
    return {_name(key): _within(key, read, value) for key, value in mapping.items()}


def _each_item(read: Callable[[Any], Any], items: Any) -> list[Any]:
    if not isinstance(items, list | tuple):
        raise BadInput(f"expected a list, got {shown(items)}")
    return [_within(f"[{index}]", read, item) for index, item in enumerate(items)]


def _name(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _amounts(field: str, mapping: Any) -> Any:
    """Read here, and not left to `from_fields`, so that an error names a listed job's place."""
    read = AMOUNT_FIELDS[field]

    def of(resource: str, value: Any) -> Any:
        one = partial(read, resource)
        return _within(resource, partial(_each_value, one) if field == "usage" else one, value)

    return {name: of(str(name), one) for name, one in _each_value(_same, mapping).items()}


def _same(value: Any) -> Any:
    return value


def _record(kind: type[msgspec.Struct], value: Any) -> Any:
    return _respell(_lower_keys(value), kind) if isinstance(value, Mapping) else value


def _workers(value: Any) -> Any:
    if not isinstance(value, str):
        return _each_item(_name, value)
    return hosts.expand("".join(value.split()))


_SPELLINGS: Final[Mapping[str, Callable[[Any], Any]]] = {
    **dict.fromkeys(_TIME_FIELDS, micros),
    **{field: partial(_amounts, field) for field in AMOUNT_FIELDS},
    "devices": partial(_each_value, partial(_each_item, _name)),
    **{
        name: partial(_each_item, partial(_record, kind))
        for name, kind in _LISTS_OF_RECORDS.items()
    },
    **dict.fromkeys(("accounts", "denied_accounts", "oversubscribed"), partial(_each_item, _name)),
    "workers": _workers,
    **dict.fromkeys(("round", "default_seconds", "max_seconds"), parse_whole),
    **dict.fromkeys(("status", "state"), lambda value: str(value).strip().upper()),
    **dict.fromkeys(("basis", "kind"), lambda value: str(value).strip().lower()),
}


def as_event(given: Event | Mapping[str, Any]) -> Event:
    return cast(Event, given) if type(given) in TYPE_NAMES else from_json(given)
