"""Prices for an hour of each resource, from a TOML file such as this.

cpu = 0.02
mem = 0.004  # For a GiB.

[partition.gpu]
"gpu:a100" = 2.5

[qos.scavenger]
cpu = 0
"""

import tomllib
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any, Final
from urllib.parse import quote

from msgspec import Struct

from resledger.schemas.errors import BadInput

MAX_RATES_BYTES: Final = 7000  # So that they fit in an address.
_MOST: Final = 10**12
_SCOPES: Final = "qos", "partition"


class Rates(Struct, frozen=True):
    """A QOS's rate goes before a partition's, and that before the general one."""

    general: dict[str, Decimal]
    qos: dict[str, dict[str, Decimal]]
    partition: dict[str, dict[str, Decimal]]

    def per_second(self, resource: str, partition: str | None, qos: str | None) -> Fraction:
        for rates in self.qos.get(qos or ""), self.partition.get(partition or ""), self.general:
            if rates and resource in rates:
                return Fraction(rates[resource]) / 3600 / (1 << 30 if resource == "mem" else 1)
        return Fraction(0)

    @property
    def resources(self) -> set[str]:
        scopes = self.general, *self.qos.values(), *self.partition.values()
        return {resource for rates in scopes for resource in rates}

    def __str__(self) -> str:
        """As `parse_rates` reads them."""
        lines = [f"{_key(name)}={rate:f}" for name, rate in self.general.items()]
        for scope in _SCOPES:
            for label, rates in getattr(self, scope).items():
                lines.append(f"[{scope}.{_key(label)}]")
                lines += [f"{_key(name)}={rate:f}" for name, rate in rates.items()]
        return "\n".join(lines)


def _key(name: str) -> str:
    plain = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in name)
    return f'"{"".join(plain)}"'


def parse_rates(text: str) -> Rates:
    try:
        given = tomllib.loads(text.removeprefix("\ufeff"), parse_float=Decimal)
    except InvalidOperation:
        raise BadInput("a rate is not 0, nor from 1e-18 to 1e12") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the rates are not TOML such as cpu = 0.02: {error}") from None
    scoped = [
        {label: _prices(some, f"{scope}.{label}.") for label, some in _table(given, scope).items()}
        for scope in _SCOPES
    ]
    rates = Rates(_prices(given, ""), *scoped)
    if not rates.resources:
        raise BadInput("the rates name no resource: write lines such as cpu = 0.02")
    if len(quote(str(rates))) > MAX_RATES_BYTES:
        raise BadInput(f"the rates take over {MAX_RATES_BYTES:,} bytes in an address")
    return rates


def _table(given: dict[str, Any], scope: str) -> dict[str, dict[str, Any]]:
    table = given.pop(scope, {})
    if not isinstance(table, dict) or not all(isinstance(one, dict) for one in table.values()):
        raise BadInput(f"write the rates of a {scope} under a heading such as [{scope}.NAME]")
    return table


def _prices(given: dict[str, Any], place: str) -> dict[str, Decimal]:
    for resource, rate in given.items():
        name = f"{place}{resource}"
        if isinstance(rate, dict):
            raise BadInput(
                f"[{name:.60}] is not [partition.NAME] or [qos.NAME]. Quote a name that has a dot"
            )
        if resource != resource.lower() and resource.lower() in ("cpu", "mem", "gpu"):
            raise BadInput(f"write {resource} in small letters, or it would price nothing")
        if type(rate) not in (int, Decimal) or not Decimal(rate).is_finite():
            raise BadInput(f"the rate of {name:.60} is not a number")
        if not 0 <= rate <= _MOST or Decimal(rate).adjusted() < -18:
            raise BadInput(f"the rate of {name:.60} is not 0, nor from 1e-18 to 1e12")
    return {resource: Decimal(rate) for resource, rate in given.items()}
