"""The tables, and how a query over them is split across shards and put together again.

`select` runs where the shards are. `combine` joins what each holder selected. A replay, the
embedded worker and a fleet of Faust workers all answer through these two functions.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, Final, Generic, TypeVar, get_args, get_origin

import msgspec

from resledger.projections.facts import NEVER
from resledger.projections.pool import Pool
from resledger.projections.shard import Shard
from resledger.projections.topology import Topology
from resledger.schemas.errors import BadInput
from resledger.schemas.rows import (
    CountRow,
    Episode,
    EventRef,
    FindingRow,
    JobRow,
    PoolRow,
    ReportRow,
    RoundRow,
    Row,
)
from resledger.schemas.times import as_datetime

R = TypeVar("R", bound=Row)
Key = tuple[Any, ...]


def _is_scalar(kind: Any) -> bool:
    return get_origin(kind) not in (dict, tuple) and EventRef not in get_args(kind)


@dataclass(frozen=True)
class Table(Generic[R]):
    name: str
    row: type[R]
    key: tuple[str, ...]
    # One shard's rows in key order. It may use the query to skip rows, and need not.
    scan: Callable[[Shard, "Query[R]"], Iterable[R]]
    # For a table of which every shard holds a share of each row: the whole rows.
    add_up: Callable[[list[R], int, Topology], Iterable[R]] | None = None

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        return {field.name: field.type for field in msgspec.structs.fields(self.row)}

    @cached_property
    def filters(self) -> Mapping[str, Any]:
        """The columns that hold one value, which a query can ask for."""
        columns = self.columns.items()
        return {name: kind for name, kind in columns if _is_scalar(kind)}

    def key_of(self, row: R) -> Key:
        return tuple(getattr(row, column) for column in self.key)

    def parse(self, column: str, value: object) -> Any:
        """A column's value, given as itself or as text."""
        if column not in self.filters:
            raise BadInput(
                f"{self.name} cannot be filtered by {column!r}: use {', '.join(self.filters)}"
            )
        try:
            parsed = msgspec.convert(value, self.filters[column], strict=False)
        except msgspec.ValidationError as error:
            raise BadInput(f"{value!r:.60} is not a value of {column}: {error}") from None
        if getattr(parsed, "tzinfo", True) is None:
            raise BadInput(f"the time {value} has no zone: add Z or an offset such as +02:00")
        return parsed

    def query(
        self, where: Mapping[str, object], after: Key | None = None, limit: int | None = None
    ) -> "Query[R]":
        if after is not None:
            if len(after) != len(self.key):
                raise BadInput(f"the cursor is not one of the table {self.name}")
            after = tuple(map(self.parse, self.key, after))
        parsed = {column: self.parse(column, value) for column, value in where.items()}
        return Query(self, parsed, after, limit)


@dataclass(frozen=True)
class Query(Generic[R]):
    table: Table[R]
    where: Mapping[str, Any]
    after: Key | None
    limit: int | None

    def page(self, ordered: Iterable[R]) -> list[R]:
        return list(islice(filter(self._wants, ordered), self.limit))

    def _wants(self, row: R) -> bool:
        for column, value in self.where.items():
            if getattr(row, column) != value:
                return False
        return self.after is None or self.table.key_of(row) > self.after


def select(query: Query[R], shards: Iterable[Shard]) -> list[R]:
    table = query.table
    scans = [table.scan(shard, query) for shard in shards]
    if table.add_up:
        return list(chain(*scans))  # Shares cannot be filtered before they are added up.
    return query.page(heapq.merge(*scans, key=table.key_of))


def combine(
    query: Query[R], selections: Iterable[list[R]], partitions: int, topology: Topology
) -> list[R]:
    table = query.table
    rows: Iterable[R] = chain(*selections)
    if table.add_up:
        rows = table.add_up(list(rows), partitions, topology)
    return query.page(sorted(rows, key=table.key_of))


def pool_row(name: str, pool: Pool) -> PoolRow:
    worker = pool.worker
    return PoolRow(
        name,
        worker.status,
        worker.frozen,
        _sorted(pool.in_use),
        _sorted(pool.reserved),
        {} if worker.status == "REMOVED" else _sorted(worker.capacity),
        len(worker.jobs),
        None if worker.frozen_since is None else as_datetime(worker.frozen_since),
    )


def _sorted(by_resource: Mapping[str, Any]) -> dict[str, Any]:
    return dict(sorted(by_resource.items()))


def _names(names: Collection[str], wanted: str | None, first: str) -> list[str]:
    if wanted is not None:
        return [wanted] if wanted in names else []
    return sorted(name for name in names if name >= first)


def _workers(shard: Shard, query: Query[Any]) -> Iterator[tuple[str, Pool]]:
    first = query.after[0] if query.after else ""
    for name in _names(shard.pools, query.where.get("worker"), first):
        yield name, shard.pools[name]


def _pools(shard: Shard, query: Query[PoolRow]) -> Iterator[PoolRow]:
    return (pool_row(name, pool) for name, pool in _workers(shard, query) if pool.worker.listed)


def _jobs(shard: Shard, query: Query[JobRow]) -> Iterator[JobRow]:
    for worker, pool in _workers(shard, query):
        first = query.after[1] if query.after and query.after[0] == worker else ""
        for name in _names(pool.worker.jobs, query.where.get("job"), first):
            job = pool.worker.jobs[name]
            yield JobRow(
                worker,
                name,
                job.account,
                job.user,
                job.partition,
                None if job.started_at == NEVER else as_datetime(job.started_at),
                _sorted(job.reserved),
                _sorted(job.samples),
                _sorted(job.charge()),
                _sorted(job.devices or {}),
            )


def _findings(shard: Shard, query: Query[FindingRow]) -> list[FindingRow]:
    return sorted(shard.findings, key=query.table.key_of)


def _episodes(shard: Shard, query: Query[Episode]) -> list[Episode]:
    drift = shard.drift
    still_open = (one for name, _ in _workers(shard, query) for one in drift.open_episodes(name))
    return sorted(chain(drift.ended, still_open), key=query.table.key_of)


def _reports(shard: Shard, query: Query[ReportRow]) -> Iterator[ReportRow]:
    for name, _ in _workers(shard, query):
        watch = shard.drift.watches.get(name)
        for gauge in sorted(watch.gauges if watch else (), key=lambda g: (g.resource, g.basis)):
            yield ReportRow(
                name,
                gauge.resource,
                gauge.basis,
                as_datetime(gauge.reported_at),
                gauge.reported,
                gauge.reported - gauge.last.differences[gauge.resource],
                gauge.reports,
                gauge.unconfirmed + bool(gauge.run and not gauge.run.is_episode),
            )


def _add_rounds(shares: list[RoundRow], partitions: int, topology: Topology) -> Iterator[RoundRow]:
    by_marker = defaultdict(list)
    for share in shares:
        by_marker[share.at, share.round].append(share)
    for (at, number), parts in by_marker.items():
        if len(parts) == partitions:  # Anything less would be a partial sum.
            yield RoundRow(
                at,
                number,
                sum(part.workers for part in parts),
                sum(part.frozen for part in parts),
                sum(part.corrected for part in parts),
            )


def _counts(shard: Shard, query: Query[CountRow]) -> Iterator[CountRow]:
    return (CountRow(reason, count) for reason, count in shard.counts.items())


def _add_counts(shares: list[CountRow], partitions: int, topology: Topology) -> Iterator[CountRow]:
    counts = topology.counts.copy()
    for share in shares:
        counts[share.reason] += share.count
    return (CountRow(reason, count) for reason, count in counts.items())


POOLS: Final = Table("pools", PoolRow, ("worker",), _pools)
JOBS: Final = Table("jobs", JobRow, ("worker", "job"), _jobs)
DRIFT: Final = Table("drift", Episode, ("worker", "resource", "basis", "first_seen"), _episodes)
REPORTS: Final = Table("reports", ReportRow, ("worker", "resource", "basis"), _reports)
FINDINGS: Final = Table("findings", FindingRow, ("worker", "kind", "offset"), _findings)
ROUNDS: Final = Table(
    "rounds", RoundRow, ("at", "round"), lambda shard, _: shard.rounds.values(), _add_rounds
)
COUNTS: Final = Table("counts", CountRow, ("reason",), _counts, _add_counts)

_ALL: Final[tuple[Table[Any], ...]] = (POOLS, JOBS, DRIFT, REPORTS, FINDINGS, ROUNDS, COUNTS)
TABLES: Final[Mapping[str, Table[Any]]] = {table.name: table for table in _ALL}
