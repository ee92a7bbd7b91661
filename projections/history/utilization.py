"""Utilization: where the machines' declared capacity went.

What jobs are billed for is allocated, whatever the worker's status. The rest is idle, drained or
down. So a draining node of 8 cores that runs a job of 2 for an hour has 2 core-hours allocated and
6 drained.
"""

from collections import Counter, defaultdict
from itertools import chain
from typing import Any, Final

from resledger.projections.fold.topology import Topology
from resledger.projections.history.amounts import millionths, seconds_by_resource
from resledger.projections.history.buckets import buckets_for
from resledger.projections.history.question import (
    Asked,
    Database,
    Question,
    check_size,
    extent_of,
    in_order,
    limited,
    listed,
    matching,
    on_machines,
    spans,
)
from resledger.projections.history.schema import RUNS, STATES
from resledger.schemas.history_rows import UtilizationRow
from resledger.schemas.times import as_datetime

_ORDER: Final = "allocated", "idle", "drained", "down"
_ROWS_AT_A_TIME: Final = 1_000_000  # DuckDB sorts so many in memory.


def _columns(asked: Asked) -> list[str]:
    return ["bucket"] * bool(asked.bucket) + list(asked.by)


def _select(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    tests = [on_machines(database), "resource IS NOT NULL"]
    if "worker" in asked.where:
        tests.append(matching(database, {"worker": asked.where["worker"]}))
    states = spans(database, STATES, asked, *tests)
    buckets = None
    if asked.bucket:
        buckets = buckets_for(database, extent_of(database, states), asked.bucket, asked.zone)
    both = f"""(
        SELECT a, b FROM {spans(database, RUNS, asked, *tests)}
        UNION ALL SELECT a, b FROM {buckets.split(states) if buckets else states}
    )"""
    sums: dict[tuple[Any, ...], tuple[int, int]] = {}
    for period in extent_of(database, both).slices(asked, _ROWS_AT_A_TIME):
        states = _once(spans(database, STATES, period, *tests))
        states = buckets.split(states) if buckets else states
        runs = spans(database, RUNS, period, *tests)
        for *key, held, rest in limited(database, _sums(database, asked, states, runs)):
            before = sums.get(tuple(key), (0, 0))
            sums[tuple(key)] = before[0] + millionths(held), before[1] + millionths(rest)
        check_size(len(sums))
    return [key + both for key, both in sums.items()]


def _once(states: str) -> str:
    """A worker's states overlap if its events are sent again after it has been forgotten."""
    return f"""(
        FROM (
            SELECT * REPLACE (greatest(a, max(b) OVER earlier) AS a) FROM {states}
            WINDOW earlier AS (
                PARTITION BY worker, resource ORDER BY started_at, ended_at, state, reason, capacity
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
            )
        ) WHERE a < b
    )"""


def _sums(database: Database, asked: Asked, states: str, runs: str) -> str:
    """It goes step by step, or holding too much at one time would hide idleness at another.

    Running sums give the state's `id`, and the excess of what is held over its capacity. Each
    pool's steps come back to 0, so one sum serves all, which DuckDB makes as the rows go by.
    """
    members = database.topology.defined.partitions_of
    pairs = [(worker, name) for worker, names in members.items() for name in names]
    membership = database.given(
        {"worker": [w for w, _ in pairs], "partition": [p for _, p in pairs]}
    )
    wanted = matching(database, {k: v for k, v in asked.where.items() if k == "partition"})
    shown = _columns(asked)
    # A worker counts in each of its partitions, but once in a row that does not name one.
    placed = f"""(
        SELECT DISTINCT worker {', "partition"' * ("partition" in shown)}
        FROM (SELECT DISTINCT worker FROM states) LEFT JOIN {membership} USING (worker)
        WHERE {wanted}
    )"""
    return f"""
        WITH states AS MATERIALIZED (
            SELECT *, row_number() OVER () AS id,
                dense_rank() OVER (ORDER BY worker, resource) AS pool
            FROM {states}
        ), parts AS MATERIALIZED (
            SELECT pool::INT AS pool, a, b, weight * reserved AS step, 0 AS id
            FROM {runs} JOIN (SELECT DISTINCT worker, resource, pool FROM states)
                USING (worker, resource)
            UNION ALL SELECT pool::INT, a, b, -capacity, id::INT FROM states
        ), steps AS (
            SELECT pool, a AS t, step, id FROM parts
            UNION ALL SELECT pool, b, -step, -id FROM parts ORDER BY pool, t
        ), levels AS (
            SELECT sum(id) OVER so_far AS id, sum(step) OVER so_far AS excess,
                lead(t) OVER () - t AS length
            FROM steps WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)
        ), sums AS (
            SELECT id, excess < 0 AS has_room, sum(excess * length) AS excess
            FROM levels WHERE length > 0 GROUP BY ALL
        )
        SELECT {listed(shown)} state, reason, resource, sum(capacity * (b - a) + excess), sum(rest)
        FROM states JOIN {placed} USING (worker) JOIN (
            SELECT id, sum(excess) AS excess, -sum(if(has_room, excess, 0)) AS rest
            FROM sums GROUP BY id
        ) USING (id) GROUP BY ALL
    """


def _combine(partials: list[Any], asked: Asked, topology: Topology) -> list[UtilizationRow]:
    groups: dict[tuple[Any, ...], dict[tuple[int, str | None], Counter[str]]]
    groups = defaultdict(lambda: defaultdict(Counter))
    for *labels, state, reason, resource, held, rest in chain(*partials):
        group = groups[tuple(labels)]
        group[0, None][resource] += held
        group[_ORDER.index(state), reason][resource] += rest
    rows = []
    for key in sorted(groups, key=in_order):
        fields, group = dict(zip(_columns(asked), key)), groups[key]
        if asked.bucket:
            fields["bucket"] = as_datetime(fields["bucket"])
        whole = sum(group.values(), Counter[str]())
        for state, reason in sorted(group, key=in_order):
            if seconds := seconds_by_resource(counts := group[state, reason]):
                share = {name: round(counts[name] / whole[name], 6) for name in seconds}
                fields |= {"state": _ORDER[state], "reason": reason}
                rows.append(UtilizationRow(**fields, seconds=seconds, share=share))
    return rows


UTILIZATION: Final[Question[list[UtilizationRow]]] = Question(
    "utilization",
    "The capacity that was allocated, idle, drained and down, with the reasons",
    UtilizationRow,
    frozenset({"runs", "states"}),
    _select,
    _combine,
    takes=("bucket", "zone"),
    filters=("partition", "worker"),
    groups=("partition", "worker"),
)
