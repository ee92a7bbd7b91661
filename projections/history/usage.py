"""Usage: what each job held, times how long it held it.

Sums are whole numbers, so usage over adjoining periods adds up exactly. The charge is the
reservation, and any overage that falls in a time for which the job is billed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from typing import Any, Final

from resledger.projections.fold.topology import Topology
from resledger.projections.history.amounts import (
    amount_of,
    millionths,
    seconds_by_resource,
)
from resledger.projections.history.buckets import buckets_for
from resledger.projections.history.question import (
    LABELS,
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
from resledger.projections.history.schema import OVERAGE, RUNS
from resledger.schemas.amounts import MILLION
from resledger.schemas.history_rows import UsageRow
from resledger.schemas.times import as_datetime


def _columns(asked: Asked) -> list[str]:
    """Those of the answer, and then those that only a price depends on."""
    priced = ["partition", "qos"] if asked.rates else []
    return list(dict.fromkeys(["bucket"] * bool(asked.bucket) + [*asked.by, *priced]))


def lineage(account: str | None, parents: Mapping[str, str | None]) -> Iterator[str | None]:
    """The account and those above it, each once even if they form a cycle."""
    seen = {account}
    yield account
    while account and (account := parents.get(account)) and account not in seen:
        seen.add(account)
        yield account


def _accounts(asked: Asked, topology: Topology) -> set[str | None] | None:
    """Those asked for, and in a roll-up also those below them."""
    if "account" not in asked.where:
        return None
    named, parents = set(asked.where["account"]), topology.defined.parents
    below = (one for one in parents if not named.isdisjoint(lineage(one, parents)))
    return named.union(below if asked.rollup else ())


def _select(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    where: dict[str, Any] = dict(asked.where)
    if (accounts := _accounts(asked, database.topology)) is not None:
        where["account"] = accounts
    runs = spans(database, RUNS, asked, matching(database, where), on_machines(database))
    workers = matching(database, {"worker": where["worker"]} if "worker" in where else {})
    above = f"""(
        SELECT runs.* REPLACE (greatest(runs.a, o.a) AS a, least(runs.b, o.b) AS b), amount
        FROM {runs} runs JOIN {spans(database, OVERAGE, asked, workers)} o
            USING (worker, job, resource)
        WHERE exceeded AND runs.a < o.b AND o.a < runs.b
    )"""
    if asked.bucket:
        buckets = buckets_for(database, runs, asked.bucket, asked.zone)
        runs, above = buckets.split(runs), buckets.split(above)
    columns = listed(_columns(asked))
    sums = limited(
        database,
        f"""
        SELECT {columns} resource, source, sum(reserved * (weight * (b - a)))
        FROM {runs} GROUP BY ALL
        UNION ALL
        SELECT {columns} resource, 'overage', sum(amount * (weight * (b - a)))
        FROM {above} GROUP BY ALL
        """,
    )
    return [(*row[:-1], millionths(row[-1])) for row in sums if row[-1]]


class _Sums:
    __slots__ = ("charged", "charged_cost", "cost", "estimated", "reserved")

    def __init__(self) -> None:
        self.reserved, self.charged, self.estimated = (Counter[str]() for _ in range(3))
        self.cost: Fraction | int = 0
        self.charged_cost: Fraction | int = 0

    def add(self, resource: str, source: str, count: int, cost: Fraction | int) -> None:
        self.charged[resource] += count
        self.charged_cost += cost
        if source != "overage":
            self.reserved[resource] += count
            self.cost += cost
        if source == "estimate":
            self.estimated[resource] += count


def _combine(partials: list[Any], asked: Asked, topology: Topology) -> list[UsageRow]:
    columns, parents = _columns(asked), topology.defined.parents
    shown = columns[: len(asked.by) + bool(asked.bucket)]
    accounts = _accounts(asked, topology)
    totals: dict[tuple[Any, ...], _Sums] = defaultdict(_Sums)
    for *values, resource, source, count in chain(*partials):
        labels, cost = dict(zip(columns, values)), 0
        if asked.rates:
            cost = count * asked.rates.per_second(resource, labels["partition"], labels["qos"])
        own = labels.get("account")
        for labels["account"] in lineage(own, parents) if asked.rollup else [own]:
            if not asked.rollup or accounts is None or labels["account"] in accounts:
                totals[tuple(labels[name] for name in shown)].add(resource, source, count, cost)
    rows = []
    for key in sorted(totals, key=in_order):
        fields, sums = dict(zip(shown, key)), totals[key]
        if asked.bucket:
            fields["bucket"] = as_datetime(fields["bucket"])
        if asked.rollup:
            fields["parent"] = parents.get(fields["account"])
        if asked.rates:
            fields |= {"cost": _money(sums.cost), "charged_cost": _money(sums.charged_cost)}
        if charged := seconds_by_resource(sums.charged):
            reserved, estimated = map(seconds_by_resource, (sums.reserved, sums.estimated))
            fields |= {"reserved_seconds": reserved, "estimated_seconds": estimated}
            rows.append(UsageRow(**fields, charged_seconds=charged))
    return rows


def _money(cost: Fraction | int) -> int | Decimal:
    """To six places. It is a price a second, times millionths, times microseconds."""
    return amount_of(round(Fraction(cost, MILLION)))


USAGE: Final[Question[list[UsageRow]]] = Question(
    "usage",
    "What jobs reserved and were charged, times how long they ran",
    UsageRow,
    frozenset({"runs", "overage"}),
    _select,
    _combine,
    takes=("bucket", "zone", "rollup", "rates"),
    filters=(*LABELS, "job"),
    groups=LABELS,
    default_by=("account",),
)
