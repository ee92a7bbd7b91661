"""The sql command."""

import asyncio
import re
import sys
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Final

import click

from resledger.cli import options
from resledger.cli.fetch import query_source, replaying, warn_of_rejected
from resledger.cli.output import print_csv, print_json, print_table, printable
from resledger.cli.parquet import format_option
from resledger.projections.history.amounts import trimmed
from resledger.projections.history.question import MAX_ROWS
from resledger.projections.history.schema import HISTORY_TABLES
from resledger.schemas.errors import BadInput
from resledger.streams.history.local import open_history
from resledger.streams.log.address import Address
from resledger.streams.replay.replay import Moment, find_bound

_PLAIN: Final = ("int", "decimal", "double", "float", "boolean", "varchar")  # How their names end.
_UNWRITABLE: Final = re.compile(r"\b(INTERVAL|UNION)\b")


@click.command()
@click.argument("statement")
@query_source
@options.moment_options
@format_option
def sql(statement: str, address: Address, moment: Moment, form: str) -> None:
    """Run a DuckDB query on the history tables, on this machine.

    They are runs, overage, states, reports, episodes and changes. Times are in UTC.

    \b
    Examples:
      resledger sql --from ledger.db "DESCRIBE runs"
      resledger sql --from ledger.db "SELECT cause, count(*) FROM episodes GROUP BY ALL"
      resledger sql --from ledger.db "FROM runs WHERE user = 'ann'" --format parquet > ann.parquet
    """
    asyncio.run(_run(statement, address, moment, form))


async def _run(statement: str, address: Address, moment: Moment, form: str) -> None:
    from resledger.streams.history.sql import check_statement, run_sql

    check_statement(statement)  # Before a replay, which may be long.
    async with (
        replaying(address) as source,
        open_history(source, await find_bound(source, moment)) as history,
    ):
        warn_of_rejected(history.rejected)
        with run_sql(history.view(frozenset(HISTORY_TABLES)), statement) as result:
            if form == "parquet":
                _stream_parquet(result)
            else:
                _print(result, form)


def _stream_parquet(result: Any) -> None:
    import pyarrow.parquet as pq

    result = result.project("*")  # Which gives repeated names a number.
    columns = [  # pyarrow cannot write these types.
        f'#{n}{"::VARCHAR" * bool(_UNWRITABLE.search(str(kind)))} AS "{name}"'
        for n, (name, kind) in enumerate(zip(map(_doubled, result.columns), result.types), 1)
    ]
    batches = result.project(", ".join(columns)).to_arrow_reader(100_000)
    with pq.ParquetWriter(sys.stdout.buffer, batches.schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(batch)


def _doubled(name: str) -> str:
    return name.replace('"', '""')


def _print(result: Any, form: str) -> None:
    result = result.project("*")  # Which gives repeated names a number.
    names = result.columns
    columns = [f"#{n}{_cast(kind)}" for n, kind in enumerate(result.types, 1)]
    rows = result.project(", ".join(columns)).limit(MAX_ROWS + 1).fetchall()
    if len(rows) > MAX_ROWS:
        raise BadInput(f"the answer has over {MAX_ROWS:,} rows: use LIMIT or --format parquet")
    cells = [[_cell(value) for value in row] for row in rows]
    if form == "json":
        print_json([dict(zip(names, row)) for row in cells])
    elif form == "table" and names == ["explain_key", "explain_value"]:
        for line in (line for _, plan in rows for line in plan.splitlines()):
            click.echo(printable(line))
    else:
        (print_csv if form == "csv" else print_table)(names, cells)


def _cast(kind: Any) -> str:
    """Any type that the formats lack becomes text."""
    if kind.id.startswith("timestamp"):
        return "::TIMESTAMP"
    is_plain = kind.id.endswith((*_PLAIN, "integer")) or str(kind) == "VARCHAR[]"
    return "" if is_plain else "::VARCHAR"


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.replace(tzinfo=UTC)
    if isinstance(value, Decimal):
        return trimmed(value)
    return tuple(value) if isinstance(value, list) else value
