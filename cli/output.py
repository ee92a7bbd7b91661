"""Rows as a table for people, or as JSON or CSV for programs. Users' text always stays text."""

import csv
import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Final

import humanize
import msgspec

from resledger.schemas.rows import EventRef, Explanation

_FORMULA_STARTS: Final = ("=", "+", "-", "@", "\t", "\r", "\n")


def printable(text: str) -> str:
    """Text with anything that a terminal would act on spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class PrintableFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(super().formatMessage(record))


def amount(resource: str, value: int, sign: bool = False) -> str:
    plus = "+" if sign and value > 0 else ""
    if resource != "mem" or value == 0:
        return f"{plus}{value}"
    return plus + humanize.naturalsize(value, binary=True).replace(" Bytes", " B")


def amounts(by_resource: Mapping[str, Any], sign: bool = False) -> str:
    return ", ".join(
        f"{name} {amount(name, part, sign) if isinstance(part, int) else '+'.join(part)}"
        for name, part in by_resource.items()
    )


def short_time(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def print_json(answer: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(answer)) + b"\n")


def print_rows(rows: Sequence[Any], columns: Iterable[str], form: str) -> None:
    if form == "json":
        print_json(rows)
        return
    names = list(columns)
    cells = [[getattr(row, name) for name in names] for row in rows]
    if form == "csv":
        print_csv(names, cells)
    else:
        print_table(names, cells)


def print_csv(names: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(names)
    writer.writerows(map(_csv_cell, row) for row in rows)


def print_table(names: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    from tabulate import tabulate

    headers = [name.replace("_", " ").upper() for name in names]
    cells = [[printable(_table_cell(cell)) for cell in row] for row in rows]
    print(tabulate(cells, headers, "plain", disable_numparse=True))


def _table_cell(value: Any) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case datetime():
            return short_time(value)
        case Mapping() if value:
            return amounts(value)
        case tuple() if value:
            return ", ".join(map(_table_cell, value))
        case None | () | {}:
            return "-"
        case EventRef():
            return f"{value.type} at {value.log_partition}:{value.offset}"
        case Explanation():
            return f"{value.cause} {value.job or ''}".strip()
    return str(value)


def _csv_cell(value: Any) -> object:
    plain = msgspec.to_builtins(value)
    if isinstance(plain, str):
        # The quote keeps a spreadsheet from running the cell as a formula.
        return "'" * plain.lstrip(" ").startswith(_FORMULA_STARTS) + printable(plain)
    return "" if plain is None else printable(msgspec.json.encode(plain).decode())
