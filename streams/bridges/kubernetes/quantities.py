"""Kubernetes' quantities, held in thousandths, which is as finely as its API server keeps them."""

from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from math import ceil
from typing import Final

from kubernetes.utils.quantity import parse_quantity

from resledger.schemas.events import MAX_AMOUNT, MAX_RESOURCES, Amounts
from resledger.streams.bridges.kubernetes.objects import Quantities

Millis = Mapping[str, int]

ONE: Final = 1000
MOST: Final = MAX_AMOUNT * ONE  # Anyone can ask for an exabyte, and that must not stop the bridge.


@lru_cache(maxsize=8192)
def _parse(quantity: str) -> int:
    number: Decimal = parse_quantity(quantity)  # type: ignore[no-untyped-call]
    return ceil(min(number, Decimal(MAX_AMOUNT)) * ONE)


def millis(quantities: Quantities) -> Millis:
    return {name: _parse(quantity) for name, quantity in quantities.items()}


def total(*parts: Millis) -> Millis:
    result: dict[str, int] = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = result.get(name, 0) + amount
    return result


def greatest(*parts: Millis) -> Millis:
    result: dict[str, int] = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = max(result.get(name, 0), amount)
    return result


def excess(some: Millis, other: Millis) -> Millis:
    return {name: by for name, amount in some.items() if (by := amount - other.get(name, 0)) > 0}


def shared(amounts: Millis) -> Millis:
    """One copy for all the pods of a size."""
    return _copy(tuple(amounts.items()))


@lru_cache(maxsize=8192)
def _copy(items: tuple[tuple[str, int], ...]) -> Millis:
    return dict(items)


def exactly(amounts: Millis) -> Amounts:
    """For an event. Equal amounts share the result, so it is not to be changed."""
    return _exactly(tuple(islice(amounts.items(), MAX_RESOURCES)))


@lru_cache(maxsize=8192)
def _exactly(items: tuple[tuple[str, int], ...]) -> Amounts:
    return {
        name: Decimal(amount) / ONE if amount % ONE and amount < MOST else min(amount, MOST) // ONE
        for name, amount in items
    }


def on_node(amounts: Millis) -> Amounts:
    """As the scheduler counts them: all but CPUs are rounded up to a whole number."""
    first = {"cpu": 0, "memory": 0, "pods": 0}  # So that they are never among those cut off.
    return exactly(
        {
            "mem" if name == "memory" else name: amount if name == "cpu" else amount + -amount % ONE
            for name, amount in (first | dict(amounts)).items()
            if amount
        }
    )
