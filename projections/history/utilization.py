"""Utilization: where the machines' declared capacity went.

What jobs hold is allocated, whatever the worker's status. The rest is idle, drained or down. So a
draining node of 8 cores that runs a job of 2 for an hour has 2 core-hours allocated, 6 drained.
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


def _columns(asked: Asked) -> list[str]:
    return ["bucket"] * bool(asked.bucket) + list(asked.by)


def _select(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    members = database.topology.defined.partitions_of
    tests = [on_machines(database), "resource IS NOT NULL"]
    if "worker" in asked.where:
        tests.append(matching(database, {"worker": asked.where["worker"]}))
    states = spans(database, STATES, asked, *tests)
    # By day at least, so that a run is compared with few of its worker's states.
    buckets = buckets_for(database, states, asked.bucket or "day", asked.zone)
    states, runs = buckets.split(states), buckets.split(spans(database, RUNS, asked, *tests))
    pairs = [(worker, name) for worker, names in members.items() for name in names]
    membership = database.given(
        {"worker": [w for w, _ in pairs], "partition": [p for _, p in pairs]}
    )
    wanted = matching(database, {k: v for k, v in asked.where.items() if k == "partition"})
    bucket, shown = "bucket," * bool(asked.bucket), _columns(asked)
    # A worker counts in each of its partitions, but once in a row that does not name one.
    placed = f"""(
        SELECT DISTINCT worker {', "partition"' * ("partition" in shown)}
        FROM (SELECT DISTINCT worker FROM sums) LEFT JOIN {membership} USING (worker) WHERE {wanted}
    )"""
    sums = limited(
        database,
        f"""
        WITH states AS MATERIALIZED {states}, sums AS MATERIALIZED (
            SELECT {bucket} worker, resource, state, reason, sum(offered) AS offered,
                sum(held) AS held
            FROM (
                SELECT bucket, worker, resource, state, reason, capacity * (b - a) AS offered,
                    0 AS held
                FROM states
                UNION ALL
                SELECT bucket, worker, resource, state, reason, 0,
                    reserved * (weight * (least(r.b, s.b) - greatest(r.a, s.a)))
                FROM {runs} r JOIN states s USING (bucket, worker, resource)
                WHERE r.a < s.b AND s.a < r.b
            ) GROUP BY ALL
        )
        SELECT {listed(shown)} state, reason, resource, sum(held), sum(greatest(offered - held, 0))
        FROM sums JOIN {placed} USING (worker) GROUP BY ALL
        """,
    )
    return [(*row[:-2], millionths(row[-2]), millionths(row[-1])) for row in sums]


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
