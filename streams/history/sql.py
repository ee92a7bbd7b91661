"""A user's own SQL on the history tables. It can read those, and do nothing else."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

import duckdb

from resledger.projections.history import schema
from resledger.projections.history.question import on_machines, quoted
from resledger.schemas.errors import BadInput
from resledger.streams.history.engine import Session, connect
from resledger.streams.history.partition import netted
from resledger.streams.history.view import HistoryDatabase, View

_EXPLAIN: Final = re.compile(r"(?i)^\s*explain\b(\s+analy[sz]e\b)?")
_QUERIES: Final = b"pivot", b"select", b"from", b"with", b"("
_EPISODES: Final = """
    SELECT worker, resource, basis, first_seen, (detail->>'last_seen')::TIMESTAMP AS last_seen,
        (detail->>'resolved_at')::TIMESTAMP AS resolved_at,
        (detail->>'worker_removed')::BOOLEAN AS worker_removed,
        (detail->>'peak')::DECIMAL(38, 6) AS peak, (detail->>'reports')::BIGINT AS reports,
        detail->>'cause' AS cause, detail->>'job' AS job, detail::JSON AS detail
    FROM {} WHERE verdict != 'unconfirmed'
    QUALIFY row_number() OVER (PARTITION BY worker, resource, basis, first_seen
        ORDER BY number DESC) = 1 AND verdict = 'episode'
"""


class _Tidy(Session):
    """What it is given is kept out of the user's list of tables."""

    def _register(self, table: Any) -> str:
        name = super()._register(table)
        self.connection.execute(f"CREATE TABLE unwritten.{name} AS FROM {name}")
        self.connection.unregister(name)
        return f"unwritten.{name}"


def check_statement(text: str) -> None:
    with _plain_errors(), connect() as connection:
        # A PIVOT is of no one kind, and a WITH clause may hold a COPY, so the words count too.
        query = _EXPLAIN.sub("", text)
        kinds = [statement.type.name for statement in connection.extract_statements(query)]
        encoded = query.encode()
        starts = [at for at, kind in duckdb.tokenize(query) if kind.name != "comment"]
        words = [encoded[at : at + 7].lower() for at in starts]
    reads = kinds == ["SELECT"] or (kinds == ["MULTI"] and words[0].startswith(_QUERIES))
    if not reads or any(re.match(rb"copy\b", word) for word in words):
        raise BadInput(
            "give one statement that only reads, such as SELECT, DESCRIBE or SHOW TABLES"
        )


@contextmanager
def run_sql(view: View, text: str) -> Iterator[duckdb.DuckDBPyRelation]:
    check_statement(text)
    with _plain_errors(), connect() as connection:
        connection.execute("SET TimeZone = 'UTC'; CREATE SCHEMA unwritten")
        database = HistoryDatabase(_Tidy(connection), view)
        machines = on_machines(database)
        views = {
            one.name: f"FROM {database.table(one)}" for one in (schema.REPORTS, schema.CHANGES)
        }
        for table in schema.RUNS, schema.OVERAGE, schema.STATES:
            views[table.name] = f"FROM {database.table(table)} WHERE {machines}"
        views["runs"] = netted(views["runs"])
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
