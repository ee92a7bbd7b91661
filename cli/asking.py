"""What the commands about a period share: their options, and getting an answer."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Final

import click
from msgspec.structs import replace

from resledger.cli import options
from resledger.cli.fetch import connect, is_live, query_source, replaying, warn_of_rejected
from resledger.cli.filters import say_if_unknown, sort_option
from resledger.cli.parquet import format_option
from resledger.projections.history.listings import NAMES
from resledger.projections.history.question import Asked, Question
from resledger.projections.tables.sorting import check_sort, sort_rows
from resledger.schemas.times import as_datetime
from resledger.streams.history.local import open_history
from resledger.streams.log.address import Address
from resledger.streams.replay.replay import Moment, find_bound

Ask = Callable[[Question[Any], Asked], Awaitable[Any]]

_FILTER_HELP: Final = {
    "worker": "Only these workers, such as gpu[01-04].",
    "job": "Only this job, such as 42 or 2_5, or this array's tasks.",
}


def question_options(question: Question[Any], *filters: str) -> Callable[[Any], Any]:
    """The source, the period, the filters, --by if the question has groups, and the format."""
    decorators = [query_source]
    if question.groups:
        decorators.append(
            click.option(
                "--by",
                multiple=True,
                default=question.default_by,
                show_default=bool(question.default_by),
                metavar="|".join(question.groups),
                help="A row for each. Repeat it, or give several with commas.",
            )
        )
    decorators.append(options.period_options("From this time.", "Until just before this time."))
    if "bucket" in question.takes:
        sizes = click.Choice(["hour", "day", "month"], case_sensitive=False)
        decorators += [
            click.option("--bucket", type=sizes, help="A row for each hour, day or month."),
            options.zone_option("Where a day begins at midnight.  [default: UTC]", "UTC"),
        ]
    decorators += [
        click.option(
            f"--{column}",
            multiple=True,
            type=options.WORKERS if column == "worker" else options.NAMES,
            help=_FILTER_HELP.get(column, f"Only this {column}.") + " Repeat it, or use commas.",
        )
        for column in filters or question.filters
    ]

    def decorate(command: Any) -> Any:
        for decorator in reversed(
            [*decorators, sort_option, options.moment_options, format_option]
        ):
            command = decorator(command)
        return command

    return decorate


def read_options(question: Question[Any], given: dict[str, Any]) -> Asked:
    where = {}
    for column in question.filters:
        if names := sorted({name for some in given.pop(column, ()) for name in some}):
            where[column] = tuple(name or None for name in names)
    by = (name.strip().lower() for some in given.pop("by", ()) for name in some.split(","))
    if "zone" in given:
        given["zone"] = given["zone"].key
    asked = Asked(**given, where=where, by=tuple(dict.fromkeys(filter(None, by))))
    question.check(asked)
    return asked


def as_parameters(question: Question[Any], asked: Asked) -> dict[str, Any]:
    """For the client."""
    given = {name: getattr(asked, name) for name in question.takes}
    given |= {"by": asked.by} if question.groups else {}
    until = None if asked.until is None else as_datetime(asked.until)
    return given | asked.where | {"since": as_datetime(asked.since), "until": until}


@asynccontextmanager
async def asking(
    address: Address, moment: Moment, question: Question[Any], asked: Asked
) -> AsyncIterator[Ask]:
    """For this question and others about the same workers, with one replay at most."""
    if is_live(address, moment):
        async with connect(address) as client:

            async def ask_service(other: Question[Any], others: Asked) -> Any:
                answered = await client.answer(other, **as_parameters(other, others))
                warn_of_rejected(answered.rejected_records if other is question else 0)
                return answered.rows

            yield ask_service
        return
    is_narrow = asked.where.keys() == {"worker"} and not question.needs_clock(asked)
    workers = asked.workers if is_narrow else None
    async with replaying(address) as source:
        bound = await find_bound(source, moment)
        async with open_history(source, bound, question.needs_drift, workers) as history:

            async def ask(question: Question[Any], asked: Asked) -> Any:
                return history.ask(question, asked)

            warn_of_rejected(history.rejected)
            yield ask


def answer(
    address: Address,
    moment: Moment,
    question: Question[Any],
    asked: Asked,
    sort: Sequence[str] = (),
) -> list[Any]:
    check_sort(question.answer, sort)

    async def ask_and_check() -> list[Any]:
        async with asking(address, moment, question, asked) as ask:
            rows: list[Any] = await ask(question, asked)
            if not rows:
                await _check_filters(ask, asked)
            return rows

    return sort_rows(asyncio.run(ask_and_check()), sort)


async def _check_filters(ask: Ask, asked: Asked) -> None:
    """An empty answer is what a mistyped name would give too."""
    filters = asked.where | ({"resource": (asked.resource,)} if asked.resource else {})
    for column, values in filters.items():
        if column in NAMES.groups and None not in values:
            every = Asked(by=(column,))
            if not await ask(NAMES, replace(every, where={column: values})):
                known = [row.name for row in await ask(NAMES, every)]
                say_if_unknown(column, values, known, "the log's history")
