"""What a table is, and how a query over it is split across shards and put together again.

`select` runs where the shards are. `combine` joins what each holder selected. A replay, the
embedded worker and a fleet of Faust workers all answer through these two functions.
"""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import chain, islice
from types import NoneType
from typing import Any, Generic, TypeVar, get_args

import msgspec

from resledger.projections.fold.pool import Pool
from resledger.projections.fold.topology import Topology
from resledger.projections.shard.shard import Shard
from resledger.projections.tables.sorting import check_sort, is_scalar, sort_rows
from resledger.schemas.errors import BadInput
from resledger.schemas.rows import Row

R = TypeVar("R", bound=Row)
Key = tuple[Any, ...]


@dataclass(frozen=True)
class Table(Generic[R]):
    name: str
    row: type[R]
    key: tuple[str, ...]
    # One shard's rows in key order. It may use the query to skip rows, and need not.
    scan: Callable[[Shard, "Query[R]", Topology], Iterable[Any]]
    # For a table to which each shard gives partials instead: the rows, from all the partials and
    # the number of shards.
    merge: Callable[[list[Any], int, Topology], Iterable[R]] | None = None
    partial: Any = None  # What `scan` gives, if not rows.
    joins_topology: bool = False  # Then every shard must be scanned with the same definitions.
    arguments: type | None = None  # What a query must say for there to be rows at all.
    # Whether its rows would change if a partition's workers were divided among several shards.
    needs_whole_shard: bool = False

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        return {column.name: column.type for column in msgspec.structs.fields(self.row)}

    @cached_property
    def filters(self) -> Mapping[str, Any]:
        """The columns that hold one value, which a query can ask for."""
        return {name: kind for name, kind in self.columns.items() if is_scalar(kind)}

    @property
    def is_by_worker(self) -> bool:
        """Whether each row depends on one worker's state alone."""
        return self.merge is None and self.key[0] == "worker"

    @cached_property
    def key_types(self) -> tuple[type, ...]:
        kinds = (self.columns[name] for name in self.key)
        return tuple(kind if kind in (int, datetime) else str for kind in kinds)

    def key_of(self, row: R) -> Key:
        # No name is empty, so that can stand for none, and sorts first.
        return tuple("" if (part := getattr(row, name)) is None else part for name in self.key)

    def parse_key(self, parts: Sequence[object]) -> Key:
        """What `key_of` gave, after its way through JSON."""
        try:
            return tuple(
                msgspec.convert(part, kind)
                for part, kind in zip(parts, self.key_types, strict=True)
            )
        except (ValueError, msgspec.ValidationError):
            raise BadInput(f"{parts!r:.60} is not a key of the table {self.name}") from None

    def parse(self, column: str, value: object) -> Any:
        """A column's value, given as itself or as text. The text for None is empty."""
        if column not in self.filters:
            raise BadInput(
                f"{self.name} cannot be filtered by {column!r}: use {', '.join(self.filters)}"
            )
        if value == "" and NoneType in get_args(self.filters[column]):
            return None
        try:
            parsed = msgspec.convert(value, self.filters[column], strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise BadInput(f"{value!r:.60} is not a value of {column}: {error}") from None
        if getattr(parsed, "tzinfo", True) is None:
            raise BadInput(f"the time {value} has no zone: add Z or an offset such as +02:00")
        return parsed

    def query(
        self,
        where: Mapping[str, object],
        after: Key | None = None,
        limit: int | None = None,
        arguments: object = None,
        sort: Sequence[str] = (),
        containing: str = "",
    ) -> "Query[R]":
        """A list, tuple or set in `where` asks for any of its values."""
        if after is not None:
            after = self.parse_key(after)
        check_sort(self.row, sort)
        allowed = {
            column: frozenset(self.parse(column, one) for one in values_of(column, value))
            for column, value in where.items()
        }
        only = {column: next(iter(some)) for column, some in allowed.items() if len(some) == 1}
        among = {column: some for column, some in allowed.items() if column not in only}
        return Query(self, only, after, limit, arguments, among, tuple(sort), containing.casefold())


def values_of(column: str, value: object) -> Collection[Any]:
    if not isinstance(value, list | tuple | set | frozenset):
        return [value]
    if not value:
        raise BadInput(f"give at least one value of {column}")
    return value


@dataclass(frozen=True)
class Query(Generic[R]):
    table: Table[R]
    where: Mapping[str, Any]
    after: Key | None
    limit: int | None
    arguments: Any = None
    among: Mapping[str, frozenset[Any]] = field(default_factory=dict)  # Filters of several values.
    sort: tuple[str, ...] = ()  # Goes before the order of the key.
    containing: str = ""  # Text that some name in a row must have, in any letter case.

    def allowed(self, column: str) -> frozenset[Any] | None:
        """The values that the column may have, if it is filtered."""
        return frozenset([self.where[column]]) if column in self.where else self.among.get(column)

    def is_named_in(self, cells: Iterable[object]) -> bool:
        """Whether one of these, or a name in a list among them, has the text asked for."""
        return any(
            self.is_named_in(cell)
            if isinstance(cell, tuple)
            else isinstance(cell, str) and self.containing in cell.casefold()
            for cell in cells
        )

    @property
    def only_worker(self) -> str | None:
        """The one worker whose events decide the answer, if there is one."""
        return None if self.table.merge else self.where.get("worker")

    def page(self, ordered: Iterable[R]) -> list[R]:
        wanted = filter(self._wants, ordered)
        return list(islice(sort_rows(wanted, self.sort) if self.sort else wanted, self.limit))

    def _wants(self, row: R) -> bool:
        for column, value in self.where.items():
            if getattr(row, column) != value:
                return False
        for column, values in self.among.items():
            if getattr(row, column) not in values:
                return False
        if self.containing and not self.is_named_in(msgspec.structs.astuple(row)):
            return False
        return self.after is None or self.table.key_of(row) > self.after

    def pools(self, shard: Shard) -> Iterator[tuple[str, Pool]]:
        """The shard's workers in order, for a table whose key begins with `worker`."""
        return ((name, shard.pools[name]) for name in self.workers(shard.pools))

    def workers(self, names: Collection[str]) -> Sequence[str]:
        if "worker" in self.among:
            names = {name for name in self.among["worker"] if name in names}
        return names_from(self.after[0] if self.after else "", names, self.where.get("worker"))


def names_from(first: str, names: Collection[str], wanted: str | None) -> Sequence[str]:
    if wanted is not None:
        return [wanted] if wanted in names else []
    return sorted(name for name in names if name >= first)


def select(query: Query[R], shards: Iterable[Shard], topology: Topology) -> list[Any]:
    table = query.table
    scans = [table.scan(shard, query, topology) for shard in shards]
    if table.merge:
        return list(chain(*scans))  # Shares cannot be filtered before they are added up.
    return query.page(heapq.merge(*scans, key=table.key_of))


def combine(
    query: Query[R], selections: Iterable[list[Any]], partitions: int, topology: Topology
) -> list[R]:
    table = query.table
    rows: Iterable[R] = chain(*selections)
    if table.merge:
        rows = table.merge(list(rows), partitions, topology)
    return query.page(sorted(rows, key=table.key_of))
