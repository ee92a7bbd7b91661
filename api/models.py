"""The bodies of the API's answers, shared by the server, the client and the OpenAPI document."""

from typing import Any, Final, Generic

from msgspec import Struct

from resledger.projections.tables.catalog import TABLES
from resledger.projections.tables.query import R
from resledger.streams.log.address import Embedded, LogAddress

DEFAULT_LIMIT: Final = 1000
MAX_LIMIT: Final = 10_000
NO_SUCH_ROW: Final = "urn:resledger:no-such-row"  # A problem's type. Other 404s are wrong paths.


class Page(Struct, Generic[R]):
    """Rows in key order. Pass `next` as `cursor` for those that follow."""

    rows: list[R]
    next: str | None
    position: str


class Lookup(Struct, Generic[R]):
    """One row, and how far into the log it reaches."""

    row: R
    position: str


class Update(Struct, Generic[R]):
    """New or changed rows, and the keys of those that are gone, as of at least `position`."""

    rows: list[R]
    deleted: list[tuple[Any, ...]]
    position: str


class TableInfo(Struct):
    """A table's key and columns, and those of the columns that a query can filter by."""

    name: str
    key: list[str]
    columns: list[str]
    filters: list[str]


class Catalog(Struct):
    """The tables, and the log that they are derived from."""

    log: str
    tables: list[TableInfo]


class Problem(Struct):
    """RFC 9457 problem details."""

    type: str
    title: str
    status: int
    detail: str


def describe_tables(log: LogAddress) -> Catalog:
    return Catalog(
        str(log.path.absolute() if isinstance(log, Embedded) else log),
        [
            TableInfo(table.name, list(table.key), list(table.columns), list(table.filters))
            for table in TABLES.values()
        ],
    )
