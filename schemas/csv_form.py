"""Rows as CSV. Users' text stays text, in a spreadsheet and in a terminal."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Number
from typing import Any, Final, TextIO

import msgspec

from resledger.schemas.rows import encode_json

_FORMULA_STARTS: Final = ("=", "+", "-", "@", "\t", "\r", "\n")


def printable(text: str) -> str:
    """Text with anything that a terminal would act on spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def write_csv(file: TextIO, names: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Amounts get a column for each resource, such as `in_use.cpu`, so that they can be summed."""
    records = [dict(zip(names, row, strict=True)) for row in rows]
    columns: list[tuple[str, str | None]] = []
    for name in names:
        cells = [record[name] for record in records if isinstance(record[name], Mapping)]
        numeric = all(isinstance(n, Number) for cell in cells for n in cell.values())
        found = {resource for cell in cells for resource in cell} if numeric else ()
        columns += [(name, resource) for resource in sorted(found)] or [(name, None)]
    writer = csv.writer(file)
    writer.writerow(_csv_cell(".".join(filter(None, column))) for column in columns)
    for record in records:
        writer.writerow(_csv_cell(_part(record[name], resource)) for name, resource in columns)


def _part(value: Any, resource: str | None) -> Any:
    return value if resource is None or value is None else value.get(resource, 0)


def _csv_cell(value: Any) -> object:
    plain = msgspec.to_builtins(value, builtin_types=[Decimal])
    if isinstance(plain, str):
        # The quote keeps a spreadsheet from running the cell as a formula.
        return "'" * plain.lstrip(" ").startswith(_FORMULA_STARTS) + printable(plain)
    return "" if plain in (None, {}) else printable(encode_json(plain).decode())
