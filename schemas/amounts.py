"""Amounts as people read and write them."""

import re
from collections.abc import Mapping
from decimal import Context, Decimal
from typing import Any, Final

import humanize

from resledger.schemas.errors import BadInput

# An int whenever it is whole. Otherwise it has at most six places, and no trailing zeros.
Amount = int | Decimal

MILLION: Final = 1_000_000
RESIDUE: Final = Decimal("0.0005")  # A smaller difference is put down to a scheduler's floats.
# In a resource with such a name, a bare "m" is megabytes as often as it is thousandths.
OF_BYTES: Final = "[Mm][Ee][Mm]|[Ss][Ww][Aa][Pp]|[Dd][Ii][Ss][Kk]|[Ss][Tt][Oo][Rr][Aa][Gg][Ee]"

_SPELT: Final = re.compile(
    r"([-+]?\d{1,40}(?:\.\d{1,20})?(?:E[-+]?\d{1,3})?) ?(?:([KMGTPE])i?B?|B)?", re.I | re.A
)
_BEYOND_LONG: Final = 2**64
_MILLIONTH: Final = Decimal("0.000001")
_WIDE: Final = Context(prec=100)  # The thread's own context belongs to the calling program.


def amount(resource: str, value: Amount, sign: bool = False) -> str:
    plus = "+" if sign and value > 0 else ""
    if resource != "mem" or value == 0:
        return f"{plus}{value}"
    return plus + humanize.naturalsize(int(value), binary=True).replace(" Bytes", " B")


def parse_amount(value: object, resource: str = "mem") -> Amount:
    """A number to six places, perhaps spelt as "4G", "512MiB" or "250m". `mem` must be whole."""
    number = _number(value, resource)
    if number is not None:
        # Clamped first, because converting 1e999999 would take minutes.
        rounded = _rounded(min(max(number, -_BEYOND_LONG), _BEYOND_LONG))
        if resource != "mem" or isinstance(rounded, int):
            return rounded
    wanted = "a whole number" if resource == "mem" else "a number"
    advice = "" if re.search(OF_BYTES, resource) else ' or "250m"'
    raise BadInput(f'{shown(value)} is not {wanted} or a size such as "4G"{advice}')


def parse_whole(value: object) -> int:
    return int(parse_amount(value, "mem"))


def _number(value: object, resource: str) -> Amount | None:
    if isinstance(value, str) and (spelt := _SPELT.fullmatch(value.strip())):
        if spelt[0][-1] == "m":
            return None if re.search(OF_BYTES, resource) else _WIDE.divide(Decimal(spelt[1]), 1000)
        return _WIDE.multiply(Decimal(spelt[1]), 1024 ** " KMGTPE".index((spelt[2] or " ").upper()))
    if isinstance(value, float):
        value = int(value) if value.is_integer() else Decimal(str(value))
    if isinstance(value, Decimal):
        return None if value.is_nan() else value
    return value if isinstance(value, int) and not isinstance(value, bool) else None


def _rounded(number: Amount) -> Amount:
    if isinstance(number, int):
        return number
    return from_millionths(int(_WIDE.multiply(_WIDE.quantize(number, _MILLIONTH), MILLION)))


def from_millionths(millionths: int) -> Amount:
    return _WIDE.divide(millionths, MILLION) if millionths % MILLION else millionths // MILLION


def difference(reported: Amount, ledger: Amount) -> Amount:
    """Zero if it is only residue."""
    by = _WIDE.subtract(reported, ledger)
    return 0 if by.copy_abs() < RESIDUE else _rounded(by)


def shown(value: object) -> str:
    return f"{value:.60}" if isinstance(value, Decimal) else f"{value!r:.60}"


def amounts(by_resource: Mapping[str, Any], sign: bool = False) -> str:
    return ", ".join(
        f"{name} {amount(name, part, sign) if isinstance(part, int | Decimal) else '+'.join(part)}"
        for name, part in by_resource.items()
    )
