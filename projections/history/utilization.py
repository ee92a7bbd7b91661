"""Utilization: where the machines' declared capacity went.

What jobs are billed for is allocated, whatever the worker's status. The rest is idle, drained or
down. So a draining node of 8 cores that runs a job of 2 for an hour has 2 core-hours allocated and
6 drained.
"""

from collections import Counter, defaultdict
from itertools import chain, pairwise
from typing import Any, Final

from resledger.projections.fold.topology import Topology
from resledger.projections.history.amounts import millionths, seconds_by_resource
from resledger.projections.history.buckets import buckets_for
from resledger.projections.history.question import (
    Asked,
    Database,
    Question,
    check_size,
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
_RUNS_AT_A_TIME: Final = 500_000  # DuckDB sorts so many in memory.


def _columns(asked: Asked) -> list[str]:
    return ["bucket"] * bool(asked.bucket) + list(asked.by)


def _select(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    tests = [on_machines(database), "resource IS NOT NULL"]
    if "worker" in asked.where:
        tests.append(matching(database, {"worker": asked.where["worker"]}))
    states = spans(database, STATES, asked, *tests)
    # By day at least, so that a run is compared with few of its worker's states.
    buckets = buckets_for(database, states, asked.bucket or "day", asked.zone)
    ((count, first, last),) = database.rows(
        f"SELECT count(*), min(a), max(b) FROM {spans(database, RUNS, asked, *tests)}"
    )
    parts = 1 + count // _RUNS_AT_A_TIME
    cuts = [first + (last - first) * part // parts for part in range(1, parts)]
    sums: dict[tuple[Any, ...], tuple[int, int]] = {}
    for since, until in pairwise([asked.since, *cuts, asked.end]):
        period = Asked(since, until)
        states = buckets.split(_once(spans(database, STATES, period, *tests)))
        runs = buckets.split(spans(database, RUNS, period, *tests))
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
    """It goes step by step, or holding too much at one time would hide idleness at another."""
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
    numbered = database.stored(f"SELECT *, row_number() OVER () AS id FROM {states}")
    return f"""
        WITH states AS (FROM {numbered}), steps AS (
            SELECT id, unnest([greatest(r.a, s.a), least(r.b, s.b)]) AS t,
                unnest([weight * reserved, -weight * reserved]) AS step
            FROM {runs} r JOIN states s USING (bucket, worker, resource)
            WHERE r.a < s.b AND s.a < r.b
        ), levels AS (
            SELECT id, sum(step) OVER so_far AS level, lead(t, 1, t) OVER so_far - t AS length
            FROM steps WINDOW so_far AS (PARTITION BY id ORDER BY t ROWS UNBOUNDED PRECEDING)
        ), sums AS (
            SELECT id, sum(level * length) AS held, sum(least(level, capacity) * length) AS filled
            FROM levels JOIN states USING (id) GROUP BY id
        )
        SELECT {listed(shown)} state, reason, resource, coalesce(sum(held), 0),
            sum(capacity * (b - a) - coalesce(filled, 0))
        FROM states LEFT JOIN sums USING (id) JOIN {placed} USING (worker) GROUP BY ALL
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
