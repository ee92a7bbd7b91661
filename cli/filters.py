"""Filters as admins type them, and a word for one that matches nothing."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Final, get_args

import click

from resledger.cli.output import printable
from resledger.projections.drift.mistakes import MISTAKES, SEVERAL, UNEXPLAINED
from resledger.projections.tables.findings import KINDS
from resledger.schemas import hosts
from resledger.schemas.events import Status
from resledger.schemas.rows import JobRow

_LISTED: Final = 8
VOCABULARIES: Final[Mapping[tuple[str, str], Collection[str]]] = {
    ("pools", "status"): get_args(Status),
    ("drift", "cause"): (*MISTAKES, SEVERAL, UNEXPLAINED),
    ("findings", "kind"): KINDS,
}

sort_option: Final = click.option(
    "--sort",
    multiple=True,
    metavar="COLUMN",
    callback=lambda _, __, given: [key.strip() for some in given for key in some.split(",")],
    help="A column of the CSV, such as -in_use.cpu. A minus puts the greatest first.",
)


def is_job(asked: str, row: JobRow) -> bool:
    """By its id or its alias. An array's id is that of each of its tasks too, as in squeue."""
    return asked in (row.job, row.alias, re.sub(r"^(\d+)[_+]\d+$", r"\1", row.alias or row.job))


def say_if_unknown(what: str, asked: Collection[Any], known: Iterable[Any], where: str) -> None:
    """On standard error, so that the answer is still just an empty list."""
    names = sorted({str(one) for one in known if one is not None})
    if not {str(one) for one in asked}.isdisjoint(names):
        return
    shown = hosts.collect([str(one) for one in asked if not re.search(r"[,\[]", str(one))])
    shown = shown or str(next(iter(asked)))
    lowered = {name.lower(): name for name in names}
    if nearest := difflib.get_close_matches(shown[:60].lower(), lowered, n=1, cutoff=0.7):
        hint = f" Did you mean {lowered[nearest[0]]}?"
    else:
        hint = f" There are: {', '.join(names)}." if 0 < len(names) <= _LISTED else ""
    click.echo(printable(f"There is no {what} {shown!r:.200} in {where}.{hint}"), err=True)
