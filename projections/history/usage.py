"""Usage: what each job held, times how long it held it.

Sums are whole numbers, so usage over adjoining periods adds up exactly. The charge is the
reservation, and any overage that falls in a time for which the job is billed.

Joining every run to its overages would take most of the time. So a run's row has their sum, and
only rows that are cut, by a record or the edge of a period or bucket, are joined.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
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
from resledger.projections.history.buckets import Buckets, buckets_for
from resledger.projections.history.question import (
    LABELS,
    Asked,
    Database,
    Question,
    check_size,
    extent_of,
    in_order,
    limited,
    listed,
    matching,
    moment,
    on_machines,
    spans,
)
from resledger.projections.history.schema import OVERAGE, RUNS
from resledger.schemas.amounts import MILLION
from resledger.schemas.history_rows import UsageRow
from resledger.schemas.times import as_datetime

_ROWS_AT_A_TIME: Final = 4_000_000  # So that those which buckets cut can be joined in memory.
_IS_CUT: Final = """exceeded_in IS NOT NULL
    AND (overage_area IS NULL OR a != epoch_us(started_at) OR b != epoch_us(ended_at))"""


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
    tests = matching(database, where), on_machines(database)
    buckets, periods = None, [asked]
    if asked.bucket:
        extent = extent_of(database, spans(database, RUNS, asked, *tests))
        buckets = buckets_for(database, extent, asked.bucket, asked.zone)
        periods = extent.slices(asked, _ROWS_AT_A_TIME)
    sums: Counter[tuple[Any, ...]] = Counter()
    for period in periods:
        for key, count in _sums(database, period, tests, buckets):
            sums[key] += millionths(count)
        check_size(len(sums))
    return [(*key, count) for key, count in sums.items() if count]


def _sums(
    database: Database, asked: Asked, tests: Sequence[str], buckets: Buckets | None
) -> Iterator[tuple[tuple[Any, ...], Decimal]]:
    """By columns, resource and source, which is "overage" for what is charged besides."""

    def sided(*more: str) -> str:
        runs = spans(database, RUNS, asked, *tests, *more)
        runs = buckets.split(runs) if buckets else runs
        return f"(SELECT *, if({_IS_CUT}, b = {asked.end}, NULL) AS cut_last FROM {runs})"

    columns = listed(_columns(asked))
    # The cut rows at the period's end are joined apart from the rest, which are usually all at its
    # start. Then neither join reads what lies between.
    reach: dict[bool, list[int]] = defaultdict(list)
    for *key, source, cut_last, reserved, overage, first, last in limited(
        database,
        f"""SELECT {columns} resource, source, cut_last,
            sum(reserved * (weight * (b - a))), sum(overage_area * weight), min(a), max(b)
        FROM {sided()} GROUP BY ALL""",
    ):
        yield (*key, source), reserved
        if cut_last is not None:
            reach[cut_last] += first, last
        elif overage:
            yield (*key, "overage"), overage
    may_be_cut = f"({_IS_CUT} OR {buckets.may_split if buckets else 'false'})"
    for cut_last, times in reach.items():
        period = Asked(min(times), max(times))
        within = f"started_at < {moment(period.end)} AND ended_at > {moment(period.since)}"
        cut = database.stored(
            f"""SELECT {listed({*_columns(asked), "worker", "job", "resource"})}
                reserved, exceeded_in, weight, a, b
            FROM {sided(within, "exceeded_in IS NOT NULL", may_be_cut)}
            WHERE cut_last = {cut_last}"""
        )
        for *key, overage in limited(
            database,
            f"""SELECT {columns} resource, sum(overage * (b - a))
            FROM {overage_in(database, cut, period)} GROUP BY ALL""",
        ):
            yield (*key, "overage"), overage


def overage_in(database: Database, runs: str, period: Asked, *tests: str) -> str:
    """SQL for these rows of `runs`, once for each `overage` that is charged, from `a` to `b`.

    An earlier run's overage may reach into them, if its finish was dated before its last samples.
    A record may have another reservation than the one that a sample was measured against.
    """
    return f"""(
        SELECT run.* REPLACE (greatest(run.a, o.a) AS a, least(run.b, o.b) AS b),
            greatest(o.reserved + amount - run.reserved, 0) * weight AS overage
        FROM {spans(database, OVERAGE, period, *tests)} o
        JOIN {runs} run USING (worker, job, resource)
        WHERE run.a < o.b AND o.a < run.b AND run_started_at >= exceeded_in
    )"""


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
