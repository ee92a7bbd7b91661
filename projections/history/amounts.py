"""Amounts on their way out of history's tables. None is ever rounded."""

from collections.abc import Mapping
from decimal import Context, Decimal
from typing import Final

from resledger.schemas.amounts import Amount

_WIDE: Final = Context(prec=80)  # Decimal's usual arithmetic keeps 28 digits.


def millionths(value: Decimal) -> int:
    """A table's amount, or a sum of amounts times microseconds, as a number that adds exactly."""
    return int(value.scaleb(6, _WIDE))


def amount_of(count: int) -> Amount:
    """From millionths."""
    return _shifted(count, 6)


def seconds_of(count: int) -> Amount:
    """Resource-seconds, from millionths times microseconds."""
    return _shifted(count, 12)


def seconds_by_resource(counts: Mapping[str, int]) -> dict[str, Amount]:
    return {resource: seconds_of(count) for resource, count in sorted(counts.items()) if count}


def trimmed(value: Decimal) -> Amount:
    return int(value) if value == int(value) else value.normalize(_WIDE)


def _shifted(count: int, places: int) -> Amount:
    whole, rest = divmod(count, 10**places)
    return trimmed(Decimal(count).scaleb(-places, _WIDE)) if rest else whole
