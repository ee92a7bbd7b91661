"""One command for each table."""

import asyncio
from typing import Any, Final

import click

from resledger.cli import options
from resledger.cli.output import print_rows
from resledger.cli.sources import fetch_rows, query_source
from resledger.projections import ACCOUNTS, FINDINGS, PARTITIONS
from resledger.projections.query import Table
from resledger.projections.tables import COUNTS, DRIFT, JOBS, POOLS, REPORTS, ROUNDS
from resledger.streams.address import Address
from resledger.streams.replay import Moment


def table_command(table: Table[Any], summary: str, *filters: str) -> click.Command:
    @query_source
    @options.moment_options
    @options.format_option
    def show(address: Address, moment: Moment, form: str, **asked: Any) -> None:
        where = {column: value for column, value in asked.items() if value is not None}
        rows = asyncio.run(fetch_rows(address, table, where, moment))
        print_rows(rows, table.columns, form)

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
    table_command(FINDINGS, "What the ledger found wrong on a worker.", "worker", "kind"),
    table_command(PARTITIONS, "Each cluster partition's capacity and use.", "partition"),
    table_command(ACCOUNTS, "What each account holds, and what is open to it.", "account"),
    table_command(ROUNDS, "The latest rounds, and what each rebuild found.", "round"),
    table_command(COUNTS, "How much was stale, skipped, ignored or rejected, by reason."),
)
