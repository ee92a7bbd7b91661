"""A user's own SQL on the history tables. It can read those, and do nothing else."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import duckdb

from resledger.projections.history import schema
from resledger.projections.history.question import on_machines, quoted
from resledger.schemas.errors import BadInput
from resledger.streams.history.engine import Session, connect
from resledger.streams.history.partition import netted
from resledger.streams.history.view import HistoryDatabase, View

_AS_STORED: Final = schema.STATES, schema.REPORTS, schema.CHANGES
_EPISODES: Final = """
    SELECT worker, resource, basis, first_seen, (detail->>'last_seen')::TIMESTAMP AS last_seen,
        (detail->>'resolved_at')::TIMESTAMP AS resolved_at,
        (detail->>'peak')::DECIMAL(38, 6) AS peak, (detail->>'reports')::BIGINT AS reports,
        detail->>'cause' AS cause, detail->>'job' AS job, detail::JSON AS detail
    FROM {} WHERE verdict != 'unconfirmed'
    QUALIFY row_number() OVER (PARTITION BY worker, resource, basis, first_seen
        ORDER BY number DESC) = 1 AND verdict = 'episode'
"""


def check_statement(text: str) -> None:
    with _plain_errors(), connect() as connection:
        kinds = [statement.type for statement in connection.extract_statements(text)]
    if kinds != [duckdb.StatementType.SELECT]:
        raise BadInput(
            "give one statement that only reads, such as SELECT, DESCRIBE or SHOW TABLES"
        )


@contextmanager
def run_sql(view: View, text: str) -> Iterator[duckdb.DuckDBPyRelation]:
    check_statement(text)
    with _plain_errors(), connect() as connection:
        connection.execute("SET TimeZone = 'UTC'")
        database = HistoryDatabase(Session(connection), view)
        machines = on_machines(database)
        views = {table.name: f"FROM {database.table(table)}" for table in _AS_STORED}
        views["runs"] = netted(f"FROM {database.table(schema.RUNS)} WHERE {machines}")
        views["overage"] = f"FROM {database.table(schema.OVERAGE)} WHERE {machines}"
        views["episodes"] = _EPISODES.format(database.table(schema.VERDICTS))
        for name, sql in views.items():
            connection.execute(f"CREATE VIEW {name} AS {sql}")
        paths = ", ".join(
            quoted(one) for path in database.paths for one in {path, glob.escape(path)}
        )
        connection.execute(
            f"""SET allowed_paths = [{paths}]; SET enable_external_access = false;
            SET lock_configuration = true"""
        )
        yield connection.sql(text)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        raise BadInput(" ".join(str(error).partition("\n\nLINE")[0].split())) from None
    except (UnicodeError, TypeError):
        raise BadInput("the SQL is not Unicode text") from None
