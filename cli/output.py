"""Rows as a table for people, or as JSON or CSV for programs. Users' text always stays text."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Final

import msgspec

from resledger.schemas.amounts import amounts
from resledger.schemas.csv_form import printable as printable
from resledger.schemas.csv_form import write_csv
from resledger.schemas.rows import EventRef, Explanation, Step, encode_json
from resledger.schemas.times import spelling

# Exit statuses.
DRIFT_FOUND: Final = 3
NO_VERDICT: Final = 4


class PrintableFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(super().formatMessage(record))


def print_json(answer: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(encode_json(answer)) + b"\n")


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
    write_csv(sys.stdout, names, rows)


def print_table(names: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Not by tabulate, which guesses at every cell's type and takes most of a command's time."""
    headers = [printable(name.replace("_", " ").upper()) for name in names]
    values = [list(row) for row in rows]
    spell = spelling(cell for row in values for cell in row if isinstance(cell, datetime))
    cells = [[printable(_table_cell(cell, spell)).strip() for cell in row] for row in values]
    lines = [[f"{one}  " for one in headers], *cells]
    widths = [max(map(len, column)) for column in zip(*lines)]
    print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def _table_cell(value: Any, spell: Callable[[datetime], str]) -> str:
    match value:
        case str():
            return value
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case datetime():
            return spell(value)
        case Mapping() if value:
            return amounts(value)
        case tuple() if value:
            return ", ".join(_table_cell(one, spell) for one in value)
        case () | {}:
            return "-"
        case EventRef():
            return f"{value.type} at {value.log_partition}:{value.offset}"
        case Explanation():
            return f"{value.cause} {value.job or ''}".strip()
        case Step():
            return " ".join([f"{value.amount:+}", value.cause, *value.jobs])
    return str(value)


def time_log_lines() -> None:
    """For a command that keeps running."""
    formatter = PrintableFormatter("%(asctime)s %(levelname)s %(message)s")
    logging.getLogger().handlers[0].setFormatter(formatter)
