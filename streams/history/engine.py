"""DuckDB. It and pyarrow are slow to import, so nothing imports this module before it is needed."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

import duckdb
import pyarrow as pa

from resledger.projections.history.billing import Row
from resledger.projections.history.question import moment, quoted
from resledger.projections.history.schema import HistoryTable
from resledger.schemas.errors import BadInput, LedgerError
from resledger.streams.history.packing import Packed, joined, pack

_PARQUET: Final = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, PARQUET_VERSION v2"


class UnreadableHistory(LedgerError):
    """A file is missing or damaged."""


@cache
def _spill_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="resledger-")


def connect() -> duckdb.DuckDBPyConnection:
    """It never fetches or loads an extension, and what outgrows its memory goes to disk."""
    return duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "allow_community_extensions": False,
            "python_enable_replacements": False,
            "enable_external_file_cache": False,
            "memory_limit": "400MB",
            "temp_directory": _spill_folder().name,
            "threads": min(4, os.cpu_count() or 1),
        }
    )


_shared: Final = cache(connect)


class Session:
    """For one thread. The tables that it is given last as long as it does."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.connection = connection
        self._names = (f"given_{number}" for number in count())

    def rows(self, sql: str) -> list[Any]:
        return self.connection.execute(sql).fetchall()

    def given(self, columns: Mapping[str, Sequence[Any]]) -> str:
        arrays = {
            name: pa.array(some, None if some else pa.string()) for name, some in columns.items()
        }
        return self._register(pa.table(arrays))

    def stored(self, sql: str) -> str:
        self.connection.execute(f"CREATE TEMPORARY TABLE {(name := next(self._names))} AS {sql}")
        return name

    def unwritten(
        self, table: HistoryTable, packed: list[Packed], rows: Sequence[Row] = (), horizon: int = 0
    ) -> str:
        """SQL for a recorder's rows. What is ongoing lasts at least until `horizon`."""
        name = self._register(joined(table, [*packed, pack(table, rows)]))
        if not horizon or "ongoing" not in table.columns:
            return f"FROM {name}"
        so_far = f"greatest(started_at, ended_at, {moment(horizon)})"
        return f"SELECT * REPLACE (if(ongoing, {so_far}, ended_at) AS ended_at) FROM {name}"

    def files(self, paths: Iterable[Path]) -> str:
        """SQL for their rows."""
        names = ", ".join(quoted(glob.escape(str(path))) for path in paths)
        return f"FROM read_parquet([{names}], hive_partitioning = false)"

    def write(self, sql: str, path: Path) -> int:
        """Returns how many rows there were."""
        try:
            written: int = self.rows(f"COPY ({sql}) TO {quoted(str(path))} ({_PARQUET})")[0][0]
        except duckdb.IOException as error:
            raise LedgerError(f"cannot write history: {_first_line(error)}") from None
        return written

    def _register(self, table: Any) -> str:
        self.connection.register(name := next(self._names), table)
        return name


@contextmanager
def session() -> Iterator[Session]:
    try:
        with _shared().cursor() as cursor:
            yield Session(cursor)
    except (duckdb.OutOfRangeException, duckdb.ConversionException):
        raise BadInput("the sums would have over 38 digits: ask for a shorter period") from None
    except duckdb.OutOfMemoryException:
        raise BadInput("the answer needs too much memory: ask for less at a time") from None
    except duckdb.ProgrammingError as error:
        if not isinstance(error, duckdb.InvalidInputException):
            raise
        raise _unreadable(error) from None
    except duckdb.Error as error:
        raise _unreadable(error) from None


def _unreadable(error: Exception) -> UnreadableHistory:
    advice = "`resledger reset` discards it, so that it is derived again"
    return UnreadableHistory(f"history cannot be read ({_first_line(error)}): {advice}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
