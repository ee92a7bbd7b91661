"""The tables."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, Final

from resledger.projections.drift.chart_points import points
from resledger.projections.drift.state import Series
from resledger.projections.drift.timing import timing_row
from resledger.projections.drift.withheld import withheld_rows
from resledger.projections.fold.arithmetic import by_name
from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.fixed_point import exact, exact_all
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.topology import Topology
from resledger.projections.shard.shard import Shard, removed_row
from resledger.projections.tables.aggregates import ACCOUNTS, PARTITIONS
from resledger.projections.tables.findings import FINDINGS, RESOLVED_FINDINGS
from resledger.projections.tables.query import Query, Table, names_from
from resledger.schemas.rows import (
    CountRow,
    Episode,
    HistoryRow,
    JobRow,
    PoolRow,
    RemovedRow,
    ReportRow,
    RoundRow,
    TimingRow,
    WithheldRow,
)
from resledger.schemas.times import as_datetime

_JOB_LABELS: Final = "account", "user", "partition", "qos", "alias"
_labels_of: Final = attrgetter(*_JOB_LABELS)


def pool_row(name: str, pool: Pool) -> PoolRow:
    worker = pool.worker
    return PoolRow(
        name,
        worker.status,
        worker.frozen,
        exact_all(pool.in_use),
        exact_all(pool.reserved),
        exact_all(worker.offered),
        len(worker.jobs),
        None if worker.frozen_since is None else as_datetime(worker.frozen_since.at),
        worker.reason,
        worker.kind,
    )


def _pools(shard: Shard, query: Query[PoolRow], topology: Topology) -> Iterator[PoolRow]:
    return (pool_row(name, pool) for name, pool in query.pools(shard) if pool.worker.listed)


def _jobs(shard: Shard, query: Query[JobRow], topology: Topology) -> Iterator[JobRow]:
    # Making a row costs ten times as much as finding that it is not wanted.
    labels = [(name, some) for name in _JOB_LABELS if (some := query.allowed(name))]
    for worker, pool in query.pools(shard):
        first = query.after[1] if query.after and query.after[0] == worker else ""
        for name in names_from(first, pool.worker.jobs, query.where.get("job")):
            job = pool.worker.jobs[name]
            if labels and not all(getattr(job, label) in some for label, some in labels):
                continue
            if query.containing and not query.is_named_in(
                (worker, name, pool.worker.kind, *_labels_of(job))
            ):
                continue
            yield JobRow(
                worker,
                name,
                job.account,
                job.user,
                job.partition,
                None if job.started_at == NEVER else as_datetime(job.started_at),
                exact_all(job.reserved),
                exact_all(job.samples),
                exact_all(job.charge()),
                by_name(job.devices or {}),
                job.qos,
                job.alias,
                job.suspended,
                pool.worker.kind,
            )


def _episodes(shard: Shard, query: Query[Episode], topology: Topology) -> Iterable[Episode]:
    drift, key = shard.drift, query.table.key_of
    still_open = (
        one for name, _ in query.pools(shard) for one in sorted(drift.open_episodes(name), key=key)
    )
    workers = query.allowed("worker")
    ended = (one for one in drift.ended if workers is None or one.worker in workers)
    return heapq.merge(sorted(ended, key=key), still_open, key=key)


def _removed(shard: Shard, query: Query[RemovedRow], topology: Topology) -> Iterable[RemovedRow]:
    known = (
        removed_row(name, pool.worker)
        for name, pool in query.pools(shard)
        if not pool.worker.listed
    )
    gone = (name for name in query.workers(shard.forgotten) if name not in shard.pools)
    return heapq.merge(known, (shard.forgotten[name] for name in gone), key=query.table.key_of)


def _series(shard: Shard, query: Query[Any]) -> Iterator[tuple[str, Series]]:
    for name, _ in query.pools(shard):
        watch = shard.drift.watches.get(name)
        for series in sorted(
            watch.state.series if watch else (), key=lambda one: (one.resource, one.basis)
        ):
            yield name, series


def _history(shard: Shard, query: Query[HistoryRow], topology: Topology) -> Iterator[HistoryRow]:
    for name, series in _series(shard, query):
        for at, ledger, reported, frozen in points(series):
            yield HistoryRow(
                name, series.resource, series.basis, as_datetime(at), ledger, reported, frozen
            )


def _reports(shard: Shard, query: Query[ReportRow], topology: Topology) -> Iterator[ReportRow]:
    for name, series in _series(shard, query):
        yield ReportRow(
            name,
            series.resource,
            series.basis,
            as_datetime(series.reported_at),
            exact(series.resource, series.reported),
            exact(series.resource, series.ledger),
            series.reports,
            series.unconfirmed + bool(series.run and not series.run.is_episode),
        )


def _timing(shard: Shard, query: Query[TimingRow], topology: Topology) -> Iterator[TimingRow]:
    for name, _ in query.pools(shard):
        watch = shard.drift.watches.get(name)
        if watch and (row := timing_row(name, watch.state)):
            yield row


def _withheld(shard: Shard, query: Query[WithheldRow], topology: Topology) -> Iterator[WithheldRow]:
    for name, _ in query.pools(shard):
        if watch := shard.drift.watches.get(name):
            yield from withheld_rows(name, watch.state)


def _rounds(shard: Shard, query: Query[RoundRow], topology: Topology) -> Iterable[RoundRow]:
    return shard.rounds.values()


def _merge_rounds(
    partials: list[RoundRow], partitions: int, topology: Topology
) -> Iterator[RoundRow]:
    by_marker = defaultdict(list)
    for partial in partials:
        by_marker[partial.at, partial.round].append(partial)
    for (at, number), parts in by_marker.items():
        if len(parts) == partitions:  # Anything less would be a partial sum.
            yield RoundRow(
                at,
                number,
                sum(part.workers for part in parts),
                sum(part.frozen for part in parts),
                sum(part.corrected for part in parts),
            )


def _counts(shard: Shard, query: Query[CountRow], topology: Topology) -> Iterator[CountRow]:
    return (CountRow(reason, count) for reason, count in shard.counts.items())


def _merge_counts(
    partials: list[CountRow], partitions: int, topology: Topology
) -> Iterator[CountRow]:
    counts = topology.counts.copy()
    for partial in partials:
        counts[partial.reason] += partial.count
    return (CountRow(reason, count) for reason, count in counts.items())


POOLS: Final = Table("pools", PoolRow, ("worker",), _pools)
JOBS: Final = Table("jobs", JobRow, ("worker", "job"), _jobs)
REMOVED: Final = Table("removed", RemovedRow, ("worker",), _removed, needs_whole_shard=True)
DRIFT: Final = Table(
    "drift",
    Episode,
    ("worker", "resource", "basis", "first_seen"),
    _episodes,
    needs_whole_shard=True,
)
REPORTS: Final = Table("reports", ReportRow, ("worker", "resource", "basis"), _reports)
HISTORY: Final = Table("history", HistoryRow, ("worker", "resource", "basis", "at"), _history)
TIMING: Final = Table("timing", TimingRow, ("worker",), _timing)
WITHHELD: Final = Table("withheld", WithheldRow, ("worker", "reason"), _withheld)
ROUNDS: Final = Table(
    "rounds", RoundRow, ("at", "round"), _rounds, _merge_rounds, needs_whole_shard=True
)
COUNTS: Final = Table(
    "counts", CountRow, ("reason",), _counts, _merge_counts, needs_whole_shard=True
)

_ALL: Final[tuple[Table[Any], ...]] = (
    POOLS,
    JOBS,
    REMOVED,
    DRIFT,
    REPORTS,
    HISTORY,
    TIMING,
    WITHHELD,
    FINDINGS,
    PARTITIONS,
    ACCOUNTS,
    ROUNDS,
    COUNTS,
)
TABLES: Final[Mapping[str, Table[Any]]] = {table.name: table for table in _ALL}
# With the one that only a stream worker has, since it is observed and not derived from the log.
SERVED: Final[Mapping[str, Table[Any]]] = {**TABLES, RESOLVED_FINDINGS.name: RESOLVED_FINDINGS}
