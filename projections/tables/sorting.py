"""Sorting rows by columns such as `jobs`, `-in_use.cpu`: a minus for the greatest first."""

from collections.abc import Iterable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from resledger.schemas.errors import BadInput

T = TypeVar("T")


def is_scalar(kind: Any) -> bool:
    return not any(
        get_origin(one) in (dict, tuple)
        or (isinstance(one, type) and issubclass(one, msgspec.Struct))
        for one in (kind, *get_args(kind))
    )


@cache
def sortable(row: type) -> tuple[list[str], list[str]]:
    """The columns that hold one value, and those that hold a number for each resource."""
    fields = msgspec.structs.fields(row)
    by_resource = [
        one.name
        for one in fields
        if get_origin(one.type) is dict and is_scalar(get_args(one.type)[1])
    ]
    return [one.name for one in fields if is_scalar(one.type)], by_resource


def check_sort(row: type, sort: Iterable[str]) -> None:
    plain, by_resource = sortable(row)
    for key in sort:
        column, _, resource = key.removeprefix("-").partition(".")
        if column not in (by_resource if resource else plain) or (
            key.endswith(".") and not resource
        ):
            known = ", ".join([*plain, *(f"{name}.RESOURCE" for name in by_resource)])
            raise BadInput(f"these rows cannot be sorted by {key!r:.60}: use {known}")


def sort_rows(rows: Iterable[T], sort: Sequence[str]) -> list[T]:
    """Rows that tie keep their order, and those with no value come last."""
    ordered = list(rows)
    for key in reversed(sort):
        column, _, resource = key.removeprefix("-").partition(".")
        known, unknown = [], []
        for row in ordered:
            value = getattr(row, column).get(resource, 0) if resource else getattr(row, column)
            if value is None or value is msgspec.UNSET:
                unknown.append(row)
            else:
                known.append((value, row))
        known.sort(key=itemgetter(0), reverse=key.startswith("-"))
        ordered = [row for _, row in known] + unknown
    return ordered
