"""One command for each table."""

import asyncio
import sys
from typing import Any, Final

import click
import msgspec

from resledger.cli import options
from resledger.cli.fetch import connect, fetch_rows, is_live, query_source
from resledger.cli.output import print_rows, printable
from resledger.projections import ACCOUNTS, FINDINGS, PARTITIONS
from resledger.projections.tables.catalog import (
    COUNTS,
    DRIFT,
    HISTORY,
    JOBS,
    POOLS,
    REPORTS,
    ROUNDS,
    TIMING,
)
from resledger.projections.tables.query import Table
from resledger.streams.log.address import Address, Service
from resledger.streams.replay.replay import Moment


async def _watch(service: Service, table: Table[Any], where: dict[str, Any], form: str) -> None:
    async with connect(service) as client:
        async for update in client.follow(table, **where):
            if form == "json":
                sys.stdout.buffer.write(msgspec.json.encode(update) + b"\n")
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
    @options.format_option
    @click.option("--watch", is_flag=True, help="Then print each change. Needs a running worker.")
    def show(address: Address, moment: Moment, form: str, watch: bool, **asked: Any) -> None:
        where = {column: value for column, value in asked.items() if value is not None}
        if not watch:
            print_rows(asyncio.run(fetch_rows(address, table, where, moment)), table.columns, form)
        elif is_live(address, moment) and form != "csv":
            asyncio.run(_watch(address, table, where, form))
        else:
            raise click.UsageError(
                "--watch needs a worker's http(s):// address, and no --at or CSV"
            )

    examples = (
        f"\b\nExamples:\n  resledger {table.name} --from http://127.0.0.1:6066\n"
        f"  resledger {table.name} --from ledger.db --at 2026-09-15T09:00:00Z --format json"
    )
    command = click.command(table.name, help=f"{summary}\n\n{examples}")(show)
    command.params += [
        click.Option([f"--{column}"], help=f"Only rows with this {column}.") for column in filters
    ]
    return command


COMMANDS: Final = (
    table_command(POOLS, "Each worker's status and resources in use.", "worker", "status"),
    table_command(JOBS, "The running jobs.", "worker", "job", "account", "user", "partition"),
    table_command(
        DRIFT, "Open and recent drift episodes, as workers keep them.", "worker", "cause"
    ),
    table_command(REPORTS, "The scheduler's latest figures beside the ledger's.", "worker"),
    table_command(
        HISTORY, "Recent reports and freezes, and those of the last episode.", "worker", "resource"
    ),
    table_command(TIMING, "The lag and skew that each worker's events have shown.", "worker"),
    table_command(FINDINGS, "What the ledger found wrong on a worker.", "worker", "kind"),
    table_command(PARTITIONS, "Each cluster partition's capacity and use.", "partition"),
    table_command(ACCOUNTS, "What each account holds, and what is open to it.", "account"),
    table_command(ROUNDS, "The latest rounds, and what each rebuild found.", "round"),
    table_command(COUNTS, "How much was stale, skipped, ignored or rejected, by reason."),
)
