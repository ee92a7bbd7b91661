"""Questions about a period."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Final, get_args

import click

from resledger.cli import options
from resledger.cli.asking import answer, question_options, read_options
from resledger.cli.fetch import query_source
from resledger.cli.output import print_table, printable
from resledger.cli.parquet import format_option, show_rows
from resledger.projections.history.buckets import zone_named
from resledger.projections.history.columns import columns_of
from resledger.projections.history.efficiency import EFFICIENCY, efficiency_columns
from resledger.projections.history.figures import FIGURES, MAX_POINTS
from resledger.projections.history.levels import LEVELS
from resledger.projections.history.listings import CHANGES, RUNS, STATUSES
from resledger.projections.history.question import Asked
from resledger.projections.history.rates import Rates, parse_rates
from resledger.projections.history.usage import USAGE
from resledger.projections.history.utilization import UTILIZATION
from resledger.schemas.amounts import amount
from resledger.schemas.errors import BadInput
from resledger.schemas.events import Basis
from resledger.schemas.history_rows import EfficiencyRow, FigureRow, UsageRow, UtilizationRow
from resledger.streams.log.address import Address
from resledger.streams.replay.replay import Moment

_UNITS: Final = {"cpu": ("core", 1), "mem": ("GiB", 1 << 30), "gpu": ("GPU", 1)}
_BASES: Final = click.Choice([*get_args(Basis), *LEVELS], case_sensitive=False)
_LONGEST_RATES_FILE: Final = 1 << 20
Columns = dict[str, Callable[[Any], object]]  # A table's headings, and how a row gives each cell.


def _read_rates(name: str) -> Rates:
    try:
        with Path(name).open(encoding="utf-8") as file:
            text = file.read(_LONGEST_RATES_FILE + 1)
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError:
        raise BadInput(f"{name} is not UTF-8 text") from None
    if len(text) > _LONGEST_RATES_FILE:
        raise BadInput(f"{name} is too long for a file of rates")
    return parse_rates(text)


@click.command()
@question_options(USAGE)
@click.option("--rollup", is_flag=True, help="Count each account in those above it too.")
@click.option("--rates", type=options.Parsed("file", _read_rates), help="A TOML file of prices.")
def usage(address: Address, moment: Moment, form: str, sort: list[str], **given: Any) -> None:
    """Add up what jobs reserved and were charged, times how long they ran.

    \b
    Examples:
      resledger usage --from ledger.db --by account
      resledger usage --from ledger.db --by account,user --since 2026-09-01 --bucket day
      resledger usage --from ledger.db --rollup --rates rates.toml --bucket month
    """
    asked = read_options(USAGE, given)
    rows: list[UsageRow] = answer(address, moment, USAGE, asked, sort)
    labels = _labels(asked) + ["parent"] * asked.rollup
    costs = ["cost", "charged_cost"] if asked.rates else []
    resources = sorted({name for row in rows for name in row.charged_seconds})
    estimated = {name for row in rows for name in row.estimated_seconds}
    if form == "table":
        columns: Columns = {
            f"{_unit(name)} {kind}": _hours_of(f"{kind}_seconds", name)
            for name in resources
            for kind in ["reserved", "charged", *["estimated"] * (name in estimated)]
        }
        columns |= {name: _money_of(name) for name in costs}
        _print(rows, labels, columns, asked)
    else:
        show_rows(rows, UsageRow, form, columns_of(USAGE, asked))
    if form == "table" and estimated:
        click.echo("Estimated hours are part of those reserved, and await a record.", err=True)
    if rows and asked.rates and (unused := asked.rates.resources.difference(resources)):
        click.echo(
            printable(f"These have a rate and no use: {', '.join(sorted(unused))}"), err=True
        )


@click.command()
@question_options(UTILIZATION)
def utilization(address: Address, moment: Moment, form: str, sort: list[str], **given: Any) -> None:
    """Show how much of the machines' capacity was allocated, idle, drained and down, and why.

    \b
    Examples:
      resledger utilization --from ledger.db --since 2026-09-01 --until 2026-10-01
      resledger utilization --from ledger.db --by partition --bucket day --format csv
    """
    asked = read_options(UTILIZATION, given)
    rows: list[UtilizationRow] = answer(address, moment, UTILIZATION, asked, sort)
    labels = [*_labels(asked), "state", "reason"]
    if form != "table":
        show_rows(rows, UtilizationRow, form, columns_of(UTILIZATION, asked))
        return
    columns: Columns = {}
    for name in sorted({name for row in rows for name in row.seconds}):
        columns[_unit(name)] = _hours_of("seconds", name)
        columns[f"{name} share"] = _share_of(name)
    _print(rows, labels, columns, asked)


@click.command()
@question_options(EFFICIENCY)
@click.option("--resource", default="mem", show_default=True)
@click.option("--top", type=click.IntRange(1, 10**9), metavar="N", help="Only the N worst.")
def efficiency(address: Address, moment: Moment, form: str, sort: list[str], **given: Any) -> None:
    """Compare the memory that jobs reserved with what they used. The most waste comes first.

    \b
    Examples:
      resledger efficiency --from ledger.db --by user --since 2026-09-01
      resledger efficiency --from ledger.db --by job,user --top 20
    """
    asked = read_options(EFFICIENCY, given)
    rows: list[EfficiencyRow] = answer(address, moment, EFFICIENCY, asked, sort)
    labels, resource = efficiency_columns(asked), given["resource"]
    if form != "table":
        show_rows(rows, EfficiencyRow, form, columns_of(EFFICIENCY, asked))
        return
    columns: Columns = {
        f"{_unit(resource)} reserved": lambda row: _hours(resource, row.reserved_seconds),
        "used": lambda row: _percent(row.used_share),
        "at peak": lambda row: _percent(row.peak_share),
        f"{_unit(resource)} unmeasured": lambda row: _hours(resource, row.unmeasured_seconds),
    }
    _print(rows, labels, columns, asked)


@click.command()
@question_options(RUNS)
def runs(address: Address, moment: Moment, form: str, sort: list[str], **given: Any) -> None:
    """List the runs of a job, or those on a worker in a period, with their devices.

    A run has a row for each worker, and another after each resize or suspension.

    \b
    Examples:
      resledger runs --from ledger.db --job 2_5
      resledger runs --from ledger.db --worker gpu01 --since 2026-09-15 --until 2026-09-16
    """
    show_rows(answer(address, moment, RUNS, read_options(RUNS, given), sort), RUNS.answer, form)


@click.command()
@question_options(STATUSES, "worker")
def statuses(address: Address, moment: Moment, form: str, sort: list[str], **given: Any) -> None:
    """List the statuses that workers had in a period, with their reasons and freezes.

    \b
    Example:
      resledger statuses --from ledger.db --worker gpu[01-04] --since 2026-09-15
    """
    rows = answer(address, moment, STATUSES, read_options(STATUSES, given), sort)
    show_rows(rows, STATUSES.answer, form)


@click.command()
@click.argument("worker")
@query_source
@options.period_options("From this time.", "Until just before this time.")
@click.option("--resource", help="Only this resource.")
@click.option("--basis", multiple=True, type=_BASES, help="Only this series. It may be repeated.")
@click.option(
    "--points",
    type=click.IntRange(1, MAX_POINTS),
    default=50,
    show_default=True,
    help="How many parts to cut the period into.",
)
@options.moment_options
@format_option
def figures(address: Address, worker: str, moment: Moment, form: str, **given: Any) -> None:
    """Show a worker's ledger and scheduler figures over a period.

    Each row has the least and the greatest in its time, so no peak is hidden. The series
    usage_reserved and usage_charged are what its jobs were billed for, and need no report.

    \b
    Example:
      resledger figures n2 --from ledger.db --resource mem --since 2026-09-15
    """
    asked = read_options(FIGURES, given | {"worker": [[worker]], "basis": [given["basis"]]})
    rows: list[FigureRow] = answer(address, moment, FIGURES, asked)
    if form != "table":
        show_rows(rows, FigureRow, form)
        return
    labels = ["resource", "basis", "first_at", "last_at", "reports", "after_gap", "frozen"]
    columns = {name: _range_of(name) for name in ("ledger", "reported", "difference")}
    _print(rows, labels, columns, asked)


@click.command()
@question_options(CHANGES, "worker")
def changes(address: Address, moment: Moment, form: str, sort: list[str], **given: Any) -> None:
    """List what changed in the workers' hardware, the partitions and the reservations.

    \b
    Example:
      resledger changes --from ledger.db --since 2026-09-15T08:00:00Z --until 2026-09-15T10:00:00Z
    """
    show_rows(
        answer(address, moment, CHANGES, read_options(CHANGES, given), sort), CHANGES.answer, form
    )


COMMANDS: Final = usage, utilization, efficiency, runs, statuses, figures, changes


def _labels(asked: Asked) -> list[str]:
    return ["bucket"] * bool(asked.bucket) + list(asked.by)


def _print(
    rows: Iterable[Any], labels: Sequence[str], columns: Mapping[str, Any], asked: Asked
) -> None:
    cells = (
        [*(_label(row, name, asked) for name in labels), *(cell(row) for cell in columns.values())]
        for row in rows
    )
    print_table([*labels, *columns], cells)


def _label(row: Any, name: str, asked: Asked) -> object:
    """A bucket is named by the zone's calendar. Two hours of one day may differ only in offset."""
    if name != "bucket":
        return getattr(row, name)
    local = row.bucket.astimezone(zone_named(asked.zone))
    if asked.bucket == "hour":
        return local.isoformat(timespec="minutes").replace("+00:00", "Z")
    return f"{local:%Y-%m-%d}" if asked.bucket == "day" else f"{local:%Y-%m}"


def _unit(resource: str) -> str:
    return f"{_UNITS.get(resource, (resource, 1))[0]}-hours"


def _hours(resource: str, seconds: int | Decimal) -> str:
    return f"{Decimal(seconds) / _UNITS.get(resource, (resource, 1))[1] / 3600:,.2f}"


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def _hours_of(column: str, resource: str) -> Callable[[Any], str]:
    return lambda row: _hours(resource, getattr(row, column).get(resource, 0))


def _share_of(resource: str) -> Callable[[Any], str | None]:
    return lambda row: _percent(row.share.get(resource, 0))


def _money_of(column: str) -> Callable[[Any], str]:
    return lambda row: f"{Decimal(getattr(row, column)):,.2f}"


def _range_of(figure: str) -> Callable[[Any], str | None]:
    def cell(row: FigureRow) -> str | None:
        ends = dict.fromkeys(getattr(row, f"{figure}_{end}") for end in ("min", "max"))
        if None in ends:
            return None
        return " to ".join(amount(row.resource, one, figure == "difference") for one in ends)

    return cell
