"""Questions about a period: usage and changes."""

import asyncio
from decimal import Decimal
from typing import Any, Final

import click

from resledger.cli import options
from resledger.cli.fetch import feed, query_source
from resledger.cli.output import print_csv, print_json, print_rows, print_table
from resledger.projections.history.changes import ChangeLog
from resledger.projections.history.usage import Period, UsageMeter
from resledger.schemas.rows import ChangeRow, UsageRow
from resledger.schemas.times import END_OF_TIME
from resledger.streams.log.address import Address
from resledger.streams.replay.replay import Moment

_UNITS: Final = {"cpu": ("core", 1), "mem": ("GiB", 1 << 30), "gpu": ("GPU", 1)}


@click.command(context_settings={"show_default": True})
@query_source
@click.option(
    "--by", type=click.Choice(["account", "user", "partition", "worker"]), default="account"
)
@options.period_options("Count from this time.", "Count until just before this time.")
@click.option("--bucket", type=click.Choice(["hour", "day"]), help="A row for each hour or day.")
@options.zone_option("Where a day begins at midnight.", "UTC")
@options.moment_options
@options.format_option
def usage(address: Address, moment: Moment, form: str, **asked: Any) -> None:
    """Add up what jobs reserved and were charged, times how long they ran.

    \b
    Examples:
      resledger usage --from ledger.db --by account
      resledger usage --from ledger.db --by user --since 2026-09-01T00:00:00Z --bucket day
    """
    period = Period(**asked)
    meter = UsageMeter(period)
    asyncio.run(feed(address, moment, meter.apply))
    rows = meter.rows()
    labels = ["bucket"] * bool(period.bucket) + [period.by]

    def lead(row: UsageRow) -> list[Any]:
        return [row.bucket, row.label][-len(labels) :]

    if form == "table":
        resources = sorted({name for row in rows for name in row.charged_seconds})
        units = {name: _UNITS.get(name, (name, 1)) for name in resources}
        names = [
            f"{unit}-hours {kind}" for unit, _ in units.values() for kind in ("reserved", "charged")
        ]
        print_table([*labels, *names], ([*lead(row), *_hours(row, units)] for row in rows))
        return
    names = [*labels, "reserved_seconds", "charged_seconds"]
    cells = [[*lead(row), row.reserved_seconds, row.charged_seconds] for row in rows]
    if form == "csv":
        print_csv(names, cells)
    else:
        print_json([dict(zip(names, row, strict=True)) for row in cells])


def _hours(row: UsageRow, units: dict[str, tuple[str, int]]) -> list[str]:
    return [
        f"{Decimal(seconds.get(name, 0)) / size / 3600:,.2f}"
        for name, (_, size) in units.items()
        for seconds in (row.reserved_seconds, row.charged_seconds)
    ]


@click.command()
@query_source
@options.period_options("Only changes from this time.", "Only changes before this time.")
@options.moment_options
@options.format_option
def changes(address: Address, since: int, until: int | None, moment: Moment, form: str) -> None:
    """List what changed in the workers' hardware, the partitions and the reservations.

    \b
    Example:
      resledger changes --from ledger.db --since 2026-09-15T08:00:00Z --until 2026-09-15T10:00:00Z
    """
    changed = ChangeLog(since, END_OF_TIME if until is None else until)
    asyncio.run(feed(address, moment, changed.apply))
    rows = sorted(changed.rows, key=lambda row: (row.at, row.kind, row.name))
    print_rows(rows, ChangeRow.__struct_fields__, form)
