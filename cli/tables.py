"""One command for each table."""

import asyncio
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Final

import click
import msgspec
from msgspec.structs import replace

from resledger.cli import options
from resledger.cli.fetch import (
    can_ask_again,
    check_workers,
    connect,
    fetch_rows,
    is_live,
    query_source,
)
from resledger.cli.filters import VOCABULARIES, is_job, say_if_unknown, sort_option
from resledger.cli.output import print_rows, printable
from resledger.cli.parquet import format_option, show_rows
from resledger.projections import ACCOUNTS, FINDINGS, PARTITIONS
from resledger.projections.tables.catalog import (
    COUNTS,
    DRIFT,
    HISTORY,
    JOBS,
    POOLS,
    REMOVED,
    REPORTS,
    ROUNDS,
    TIMING,
    WITHHELD,
)
from resledger.projections.tables.query import Key, Table
from resledger.projections.tables.sorting import check_sort, sort_rows
from resledger.schemas.rows import encode_json
from resledger.streams.log.address import Address, Service
from resledger.streams.replay.replay import Moment

_OPTIONS: Final[Mapping[str, Mapping[str, Any]]] = {
    "worker": {"type": options.WORKERS, "help": "Only these workers, such as gpu[01-04]."},
    "job": {"type": options.NAMES, "help": "Only these jobs, such as 42,2_5, or an array's tasks."},
    "status": {"type": str.upper, "metavar": "TEXT"},
}


def _exact(asked: Mapping[str, Any]) -> dict[str, Any]:
    """The filters that a table applies itself. `_wanted` finds a job by any of its names."""
    return {column: values for column, values in asked.items() if column != "job"}


def _wanted(asked: Mapping[str, Any], rows: Iterable[Any]) -> list[Any]:
    jobs = asked.get("job")
    return [row for row in rows if not jobs or any(is_job(job, row) for job in jobs)]


async def _show(
    address: Address,
    table: Table[Any],
    asked: dict[str, Any],
    moment: Moment,
    form: str,
    sort: list[str],
) -> None:
    check_sort(table.row, sort)
    rows = _wanted(asked, await fetch_rows(address, table, _exact(asked), moment))
    show_rows(sort_rows(rows, sort), table.row, form)
    for column, values in asked.items() if not rows and can_ask_again(address) else ():
        if column == "worker":
            await check_workers(address, values, moment)
        elif words := VOCABULARIES.get((table.name, column)):
            say_if_unknown(column, values, words, "this release")
        elif "" not in values:
            every = await fetch_rows(address, table, {}, moment)
            known = [getattr(row, column) for row in every]
            if column != "job" or not _wanted({"job": values}, every):
                say_if_unknown(column, values, known, f"the {table.name} table")


async def _watch(service: Service, table: Table[Any], asked: dict[str, Any], form: str) -> None:
    shown: set[Key] = set()
    is_first = True
    async with connect(service) as client:
        async for update in client.follow(table, **_exact(asked)):
            rows = _wanted(asked, update.rows)
            deleted = [key for key in update.deleted if key in shown]
            shown.difference_update(deleted)
            shown.update(map(table.key_of, rows))
            if not (is_first or rows or deleted):
                continue
            update, is_first = replace(update, rows=rows, deleted=deleted), False
            if form == "json":
                sys.stdout.buffer.write(encode_json(update) + b"\n")
            else:
                click.echo(f"\nAt position {update.position}:")
                if update.rows or not update.deleted:
                    print_rows(update.rows, table.columns, form)
                for key in msgspec.to_builtins(update.deleted):
                    click.echo(printable(f"Gone: {'/'.join(map(str, key))}"))
            sys.stdout.flush()


def table_command(table: Table[Any], summary: str, *filters: str) -> click.Command:
    @query_source
    @options.moment_options
    @sort_option
    @format_option
    @click.option("--watch", is_flag=True, help="Then print each change. Needs a running worker.")
    def show(
        address: Address, moment: Moment, form: str, watch: bool, sort: list[str], **asked: Any
    ) -> None:
        where = {column: values for column, values in asked.items() if values}
        for column in where.keys() & {"worker", "job"}:
            where[column] = frozenset().union(*where[column])
        if not watch:
            asyncio.run(_show(address, table, where, moment, form, sort))
        elif is_live(address, moment) and form in ("table", "json") and not sort:
            asyncio.run(_watch(address, table, where, form))
        else:
            raise click.UsageError(
                "--watch needs a worker's http(s):// address, and no --at, --sort, CSV or Parquet"
            )

    examples = (
        f"\b\nExamples:\n  resledger {table.name} --from http://127.0.0.1:6066\n"
        f"  resledger {table.name} --from ledger.db --at 2026-09-15T09:00:00Z --format json"
    )
    command = click.command(table.name, help=f"{summary}\n\n{examples}")(show)
    command.params += [
        click.Option(
            [f"--{column}"],
            multiple=True,
            **{"help": f"Only rows with this {column}.", **_OPTIONS.get(column, {})},
        )
        for column in filters
    ]
    return command


COMMANDS: Final = (
    table_command(POOLS, "Each worker's status and resources in use.", "worker", "status"),
    table_command(
        JOBS, "The running jobs.", "worker", "job", "account", "user", "partition", "qos"
    ),
    table_command(REMOVED, "The workers that were removed and have not returned.", "worker"),
    table_command(
        DRIFT, "Open and recent drift episodes, as workers keep them.", "worker", "cause"
    ),
    table_command(REPORTS, "The scheduler's latest figures beside the ledger's.", "worker"),
    table_command(
        HISTORY, "Recent reports and freezes, and those of the last episode.", "worker", "resource"
    ),
    table_command(TIMING, "The lag and skew that each worker's events have shown.", "worker"),
    table_command(WITHHELD, "Reports that a bridge could not make, and why.", "worker"),
    table_command(FINDINGS, "What the ledger found wrong on a worker.", "worker", "kind"),
    table_command(PARTITIONS, "Each cluster partition's capacity and use.", "partition"),
    table_command(ACCOUNTS, "What each account holds, and what is open to it.", "account"),
    table_command(ROUNDS, "The latest rounds, and what each rebuild found.", "round"),
    table_command(COUNTS, "How much was stale, skipped, ignored or rejected, by reason."),
)
