"""One command for each table."""

import asyncio
from collections.abc import Mapping
from typing import Any, Final

import click

from resledger.cli import options
from resledger.cli.output import print_rows
from resledger.projections.tables import (
    COUNTS,
    DRIFT,
    FINDINGS,
    JOBS,
    POOLS,
    REPORTS,
    ROUNDS,
    R,
    Table,
)
from resledger.schemas.errors import BadInput
from resledger.streams.address import Address, Service, parse_address
from resledger.streams.replay import Moment, replay
from resledger.streams.source import open_source

query_source: Final = options.from_option(
    parse_address, f"A running worker's http:// address, {options.SOURCES}."
)


async def fetch_rows(
    address: Address, table: Table[R], where: Mapping[str, Any], moment: Moment
) -> list[R]:
    if isinstance(address, Service):
        from resledger.api.client import Client

        if moment != Moment():
            raise BadInput("a service answers for the present: to go back in time, name its log")
        async with Client(address.url) as client:
            return await client.rows(table, **where)
    table.query(where)  # Refuses a bad filter before the replay rather than after it.
    with options.progress_bar("Replaying") as progress:
        async with open_source(address, progress) as source:
            ledger = await replay(source, moment, [where["worker"]] if "worker" in where else None)
    if rejected := ledger.rejected:
        click.echo(f"Left out: {rejected} rejected. `resledger rejected` lists them.", err=True)
    return ledger.rows(table, **where)


def table_command(table: Table[Any], summary: str, *filters: str) -> click.Command:
    @query_source
    @options.moment_options
    @options.format_option
    def show(
        address: Address, at: int | None, at_round: int | None, form: str, **asked: Any
    ) -> None:
        where = {column: value for column, value in asked.items() if value is not None}
        rows = asyncio.run(fetch_rows(address, table, where, options.moment_of(at, at_round)))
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
    table_command(ROUNDS, "The latest rounds, and what each rebuild found.", "round"),
    table_command(COUNTS, "How much was stale, skipped, ignored or rejected, by reason."),
)
