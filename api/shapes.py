"""The bodies of the API's answers, shared by the server, the client and the OpenAPI document."""

from typing import Final, Generic

from msgspec import Struct

from resledger.projections.tables import TABLES, R

DEFAULT_LIMIT: Final = 1000
MAX_LIMIT: Final = 10_000


class Page(Struct, Generic[R]):
    """Rows in key order. Pass `next` as `cursor` for those that follow."""

    rows: list[R]
    next: str | None
    position: str


class Lookup(Struct, Generic[R]):
    """One row, and how far into the log it reaches."""

    row: R
    position: str


class TableInfo(Struct):
    """A table's key and columns, and those of the columns that a query can filter by."""

    name: str
    key: list[str]
    columns: list[str]
    filters: list[str]


class Catalog(Struct):
    """The tables."""

    tables: list[TableInfo]


class Problem(Struct):
    """RFC 9457 problem details."""

    type: str
    title: str
    status: int
    detail: str


def describe_tables() -> Catalog:
    return Catalog(
        [
            TableInfo(table.name, list(table.key), list(table.columns), list(table.filters))
            for table in TABLES.values()
        ]
    )
