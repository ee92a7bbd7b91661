"""Amounts as people read and write them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Final

import humanize

from resledger.schemas.errors import BadInput

_SIZE: Final = re.compile(r"([-+]?\d{1,40}(?:\.\d{1,20})?) ?(?:([KMGTPE])i?B?|B)?", re.I | re.A)
_BEYOND_LONG: Final = 2**64


def amount(resource: str, value: int, sign: bool = False) -> str:
    plus = "+" if sign and value > 0 else ""
    if resource != "mem" or value == 0:
        return f"{plus}{value}"
    return plus + humanize.naturalsize(value, binary=True).replace(" Bytes", " B")


def parse_amount(value: object) -> int:
    """A whole number, perhaps spelt as a size such as "4G" or "512MiB"."""
    # A bare "m" is Kubernetes' thousandths as often as it is megabytes, so it is refused.
    if isinstance(value, str) and (size := _SIZE.fullmatch(value.strip())) and size[0][-1] != "m":
        value = Decimal(size[1]) * 1024 ** " KMGTPE".index((size[2] or " ").upper())
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        # Clamped first, because converting 1e999999 would take minutes.
        bounded = min(max(value, -_BEYOND_LONG), _BEYOND_LONG)
        if bounded % 1 == 0:
            return int(bounded)
    raise BadInput(f'{shown(value)} is not a whole number or a size such as "4G"')


def shown(value: object) -> str:
    return f"{value:.60}" if isinstance(value, Decimal) else f"{value!r:.60}"


def amounts(by_resource: Mapping[str, Any], sign: bool = False) -> str:
    return ", ".join(
        f"{name} {amount(name, part, sign) if isinstance(part, int) else '+'.join(part)}"
        for name, part in by_resource.items()
    )
