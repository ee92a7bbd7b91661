"""Amounts on their way into history's tables and out of its answers. None is ever rounded."""

from collections.abc import Mapping
from decimal import Context, Decimal
from typing import Final

from resledger.projections.fold.fixed_point import scale
from resledger.schemas.amounts import Amount

_WIDE: Final = Context(prec=80)  # Decimal's usual arithmetic keeps 28 digits.


def from_fold(column: str) -> str:
    """SQL for the exact value of a column of the fold's amounts, in a row with a `resource`."""
    mem, other = (Decimal(1) / scale(resource) for resource in ("mem", "cpu"))
    unit = f"CASE resource WHEN 'mem' THEN {mem:.6f} ELSE {other:.6f} END"
    return f"({column}::DECIMAL(31, 0) * {unit})::DECIMAL(38, 6)"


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
