"""Amounts as the fold and drift keep them: whole millionths, or for `mem`, whole bytes.

So fractions add up exactly, and in machine integers. Half a GPU comes in as Decimal("0.5"), is
500_000 here, and goes out as Decimal("0.5"). Events and rows are never in fixed point.
"""

from collections.abc import Mapping
from typing import Final

from resledger.schemas.amounts import MILLION, Amount, from_millionths
from resledger.schemas.events import MAX_AMOUNT, MAX_LONG

THOUSANDTH: Final = MILLION // 1000


def scale(resource: str) -> int:
    """What one whole unit of it is."""
    return 1 if resource == "mem" else MILLION


def fixed(resource: str, amount: Amount) -> int:
    if isinstance(amount, int):
        return amount if resource == "mem" else amount * MILLION
    numerator, denominator = amount.as_integer_ratio()
    return numerator * scale(resource) // denominator


def fixed_all(amounts: Mapping[str, Amount]) -> dict[str, int]:
    return {resource: fixed(resource, amount) for resource, amount in amounts.items()}


def exact(resource: str, amount: int) -> Amount:
    if resource == "mem":
        return amount
    return from_millionths(amount) if amount % MILLION else amount // MILLION


def exact_all(amounts: dict[str, int]) -> dict[str, Amount]:
    """In order of name."""
    return {resource: exact(resource, amounts[resource]) for resource in sorted(amounts)}


def is_measured(resource: str, sample: int) -> bool:
    # No product for a usual sample: compiled, one so large takes the slow path.
    return sample >= 0 and (sample <= MAX_AMOUNT or sample <= MAX_AMOUNT * scale(resource))


def is_saturated(resource: str, figure: int) -> bool:
    return figure >= MAX_LONG and figure == MAX_LONG * scale(resource)


def may_be_rounded(resource: str, amount: int) -> bool:
    """A third is 0.333333, which is a little off. Thousandths are taken to be meant."""
    return resource != "mem" and amount % THOUSANDTH != 0
