"""Efficiency: what jobs reserved of one resource, against what their samples show that they used.

Each stretch of a run has one peak and one mean. A period counts its share of the stretch at those.
Time with no sample is no evidence of waste, so it is kept apart.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Final

from resledger.projections.fold.topology import Topology
from resledger.projections.history.amounts import millionths, seconds_of
from resledger.projections.history.question import (
    LABELS,
    Asked,
    Database,
    Question,
    check_size,
    in_order,
    limited,
    listed,
    matching,
    on_machines,
    one_of,
    spans,
)
from resledger.projections.history.schema import RUNS
from resledger.schemas.history_rows import EfficiencyRow

_ROWS_AT_A_TIME: Final = 1_500_000  # DuckDB cannot group many more jobs in the memory that it has.
_SKIPPED: Final = 1_200_000  # The first share is smaller by so many, since it is often the last.
_LOTS: Final = 1 << 19


def efficiency_columns(asked: Asked) -> list[str]:
    """A job has a row for each of its workers, since memory runs out on one of them."""
    more = ["alias", "worker"] if "job" in asked.by else []
    return list(dict.fromkeys([*asked.by, *more]))


def _select(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    tests = matching(database, asked.where), one_of(database, "resource", [asked.resource or "mem"])
    runs = spans(database, RUNS, asked, *tests, on_machines(database))
    found: list[Any] = []
    for some, most_waste in _shares(database, runs, asked):
        if len(found) == asked.top and found[-1][-4] - found[-1][-2] > most_waste:
            break
        rows = limited(database, _sums(some, asked))
        found += [(*row[:-4], *map(millionths, row[-4:])) for row in rows]
        if "job" in asked.by:
            found = sorted(found, key=lambda row: _rank(row[:-4], row[-4:]))[: asked.top]
        check_size(len(found))
    return found


def _shares(database: Database, runs: str, asked: Asked) -> Iterator[tuple[str, int]]:
    """SQL for few enough jobs at a time, and the most that one of them or a later one can waste.

    Jobs fall in lots by a hash, and none wastes more than the wasteful rows of its lot do. So with
    the worst lots first, the worst jobs are nearly always all in the first share.
    """
    if "job" not in asked.by:
        yield runs, 0
        return
    lot = f"(hash(worker, job) % {_LOTS})::INT"
    lots = database.stored(
        f"""SELECT lot, waste,
            (sum(size) OVER (ROWS UNBOUNDED PRECEDING) + {_SKIPPED}) // {_ROWS_AT_A_TIME} AS share
        FROM (
            SELECT {lot} AS lot, count(*) AS size,
                sum(greatest((reserved - peak) * (weight * (b - a)), 0)) AS waste
            FROM {runs} GROUP BY ALL ORDER BY waste DESC
        )"""
    )
    for share, waste in database.rows(
        f"SELECT share, max(waste) FROM {lots} GROUP BY 1 ORDER BY 1"
    ):
        wanted = f"{lot} IN (SELECT lot FROM {lots} WHERE share = {share})"
        yield f"(FROM {runs} WHERE {wanted})", millionths(waste)


def _rank(key: Sequence[Any], figures: Sequence[int]) -> tuple[int, list[Any]]:
    """The most waste first."""
    return figures[2] - figures[0], in_order(key)


def _sums(runs: str, asked: Asked) -> str:
    columns = efficiency_columns(asked)
    sql = f"""
        SELECT {listed(columns)}
            coalesce(sum(if(peak IS NULL, 0, reserved) * length), 0) AS asked,
            coalesce(sum(mean * length), 0) AS used, coalesce(sum(peak * length), 0) AS needed,
            coalesce(sum(if(peak IS NULL, reserved, 0) * length), 0) AS unmeasured
        FROM (SELECT *, weight * (b - a) AS length FROM {runs})
        GROUP BY ALL HAVING asked != 0 OR needed != 0 OR unmeasured != 0
    """
    if asked.top and "worker" in columns:  # Then no other partition or pass adds to a row.
        order = "".join(f', "{column}" NULLS FIRST' for column in columns)
        sql += f"ORDER BY asked - needed DESC {order} LIMIT {asked.top:d}"
    return sql


def _combine(partials: list[Any], asked: Asked, topology: Topology) -> list[EfficiencyRow]:
    totals: dict[tuple[Any, ...], list[int]] = {}
    for row in chain(*partials):
        key = tuple(row[:-4])
        totals[key] = [old + new for old, new in zip(totals.get(key, [0] * 4), row[-4:])]
    rows = []
    for key in sorted(totals, key=lambda key: _rank(key, totals[key])):
        reserved, used, peak, unmeasured = totals[key]
        rows.append(
            EfficiencyRow(
                **dict(zip(efficiency_columns(asked), key)),
                resource=asked.resource or "mem",
                reserved_seconds=seconds_of(reserved),
                used_seconds=seconds_of(used),
                peak_seconds=seconds_of(peak),
                unmeasured_seconds=seconds_of(unmeasured),
                used_share=round(used / reserved, 6) if reserved else None,
                peak_share=round(peak / reserved, 6) if reserved else None,
            )
        )
    return rows[: asked.top]


EFFICIENCY: Final[Question[list[EfficiencyRow]]] = Question(
    "efficiency",
    "What jobs reserved of memory, or of another resource, against what they used",
    EfficiencyRow,
    frozenset({"runs"}),
    _select,
    _combine,
    takes=("resource", "top"),
    filters=(*LABELS, "job"),
    groups=("job", *LABELS),
    default_by=("user",),
)
