"""The fields of events that hold amounts: the range of each, and how its values are read."""

from collections.abc import Callable, Mapping
from typing import Any, Final, TypeVar

from resledger.schemas.amounts import Amount, parse_amount, shown
from resledger.schemas.errors import BadInput, InvalidEvent

N = TypeVar("N", bound=Amount)

MAX_AMOUNT: Final = 2**53 - 1
MIN_LONG: Final = -(2**63)
MAX_LONG: Final = 2**63 - 1
NOT_MEASURED: Final = MIN_LONG  # What a null sample becomes.


def saturate(amount: N) -> N | int:
    """The nearest value in the range of Avro's `long`."""
    return MIN_LONG if amount < MIN_LONG else MAX_LONG if amount > MAX_LONG else amount


def _held(resource: str, value: object) -> Amount:
    amount = parse_amount(value, resource)
    if not 0 <= amount <= MAX_AMOUNT:
        raise BadInput(f"{shown(value)} is outside 0 to 2^53 - 1")
    return amount


def _reported(resource: str, value: object) -> Amount:
    return saturate(parse_amount(value, resource))


def _sampled(resource: str, value: object) -> Amount:
    return NOT_MEASURED if value is None else _reported(resource, value)


Reader = Callable[[str, Any], Any]  # Of a resource and a value.

AMOUNT_FIELDS: Final[Mapping[str, Reader]] = {
    **dict.fromkeys(("capacity", "reserved", "billed", "amounts", "max_amounts"), _held),
    "in_use": _reported,
    "usage": _sampled,
}
_NESTING: Final = ("jobs", "parts")
_WITH_AMOUNTS: Final = frozenset([*AMOUNT_FIELDS, *_NESTING])


def is_whole(fields: Any) -> bool:
    """Whether all the amounts among an event's plain values are ints, as they nearly always are."""
    if not isinstance(fields, dict):
        return False
    for name, value in fields.items():
        if name in _WITH_AMOUNTS and value is not None:
            if name not in _NESTING:
                if not _has_only_ints(value, name == "usage"):
                    return False
            elif not isinstance(value, list | tuple) or not all(map(is_whole, value)):
                return False
    return True


def _has_only_ints(amounts: object, is_by_job: bool) -> bool:
    if not isinstance(amounts, dict):
        return False
    for one in amounts.values():
        if not (_has_only_ints(one, False) if is_by_job else type(one) is int):
            return False
    return True


def with_amounts(fields: Any, convert: Reader | None = None) -> Any:
    """A copy with each amount converted, or else read. A wrong shape is left as it is."""
    if not isinstance(fields, Mapping):
        return fields
    converted = {**fields}
    for name in sorted(_WITH_AMOUNTS.intersection(fields)):
        value = fields[name]
        if name in _NESTING and isinstance(value, list | tuple):
            converted[name] = [with_amounts(one, convert) for one in value]
        elif name in AMOUNT_FIELDS and isinstance(value, Mapping):
            read = convert or AMOUNT_FIELDS[name]
            converted[name] = {of: _converted(name, of, one, read) for of, one in value.items()}
    return converted


def _converted(field: str, resource: object, value: Any, read: Reader) -> Any:
    try:
        if field != "usage":
            return read(str(resource), value)
        if isinstance(value, Mapping):
            return {job: read(str(resource), sample) for job, sample in value.items()}
        return value
    except BadInput as error:
        raise InvalidEvent(f"`{field}`: `{resource!s:.60}`: {error}") from None
