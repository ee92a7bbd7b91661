"""A worker's ledger and scheduler figures over a period, thinned for a chart.

A series is either the reports on one basis, or one of the levels that need no report. The period is
cut into even parts, and each gives the least and the greatest in it, so no peak is lost. The row
after a gap says so, so that a chart draws no line through a time of which nothing is known.
"""

from itertools import chain
from typing import Any, Final

from msgspec.structs import replace

from resledger.projections.fold.topology import Topology
from resledger.projections.history.amounts import amount_of
from resledger.projections.history.levels import LEVELS, levels
from resledger.projections.history.question import (
    Asked,
    Database,
    Question,
    limited,
    matching,
    moment,
)
from resledger.projections.history.schema import REPORTS
from resledger.schemas.amounts import MILLION
from resledger.schemas.errors import BadInput
from resledger.schemas.history_rows import FigureRow
from resledger.schemas.times import HOUR, SECOND, as_datetime

MAX_POINTS: Final = 10_000
_MISSED: Final = 3  # A silence of over so many usual intervals is a gap.
_LONGEST_SILENCE: Final = 900 * SECOND  # So is this, whatever seems usual.
_SERIES: Final = "PARTITION BY resource, basis ORDER BY a"
# Of those nearby, as the pace may change, and above the median, as reports may come in bursts.
_USUAL: Final = f"""quantile_disc(nullif(silence, 0), 0.9)
    OVER ({_SERIES} ROWS BETWEEN 10 PRECEDING AND 10 FOLLOWING EXCLUDE CURRENT ROW)"""


def _select(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    if len(asked.workers or ()) != 1:
        raise BadInput("figures are of one worker: name it")
    if not 1 <= asked.points <= MAX_POINTS:
        raise BadInput(f"points must be from 1 to {MAX_POINTS:,}")
    series = _reports(database, asked)
    if bases := [one for one in LEVELS if one in asked.where.get("basis", LEVELS)]:
        series += f" UNION ALL BY NAME {_levels(database, asked, bases)}"
    series = database.stored(series)
    first, end = asked.since, asked.end
    if not first or asked.until is None:
        ((first, end),) = database.rows(f"SELECT min(a), max(b + reports) FROM {series}")
    if first is None or first == end:
        return []
    return limited(database, _thinned(series, first, end, asked.points))


def _reports(database: Database, asked: Asked) -> str:
    """Those just outside the period also show what is usual, so a close view has the same gaps."""
    where = asked.where | ({"resource": (asked.resource,)} if asked.resource else {})
    since, until = asked.since - HOUR, asked.end + HOUR
    return f"""
        SELECT *, a AS b, 1 AS reports,
            silence > least({_MISSED} * {_USUAL}, {_LONGEST_SILENCE}) AS after_gap
        FROM (
            SELECT resource, basis, epoch_us(reported_at) AS a, frozen, ledger, reported,
                a - lag(a) OVER ({_SERIES}) AS silence
            FROM {database.table(REPORTS, since, until)}
            WHERE reported_at >= {moment(since)} AND reported_at < {moment(until)}
                AND {matching(database, where)}
        ) QUALIFY a >= {asked.since} AND a < {asked.end}"""


def _levels(database: Database, asked: Asked, bases: list[str]) -> str:
    return f"""
        SELECT resource, basis, a, b, frozen, 0 AS reports, silence, silence > 0 AS after_gap,
            if(basis = 'usage_charged', charged, reserved) AS ledger
        FROM (
            SELECT *, a - lag(b) OVER (PARTITION BY resource ORDER BY a) AS silence
            FROM {levels(database, asked)}
        ), unnest({bases}) bases(basis)"""


def _thinned(series: str, first: int, end: int, points: int) -> str:
    """A gap also ends a row within a part, unless the series has `points` longer ones."""
    width = -((first - end) // points)
    start = f"{first} + part * {width}"
    extremes = [
        f"({extreme}({figure}) * {MILLION})::HUGEINT"
        for figure in ("ledger", "reported", "reported - ledger")
        for extreme in ("min", "max")
    ]
    return f"""
        WITH cuts AS (
            SELECT resource, basis, a FROM {series} WHERE after_gap
            QUALIFY row_number() OVER (PARTITION BY resource, basis ORDER BY silence DESC, a)
                <= {points}
        ), pieces AS (
            SELECT one.*, cuts.a AS piece, unnest(generate_series(
                (one.a - {first}) // {width}, (b + reports - 1 - {first}) // {width}
            )) AS part
            FROM {series} one ASOF LEFT JOIN cuts USING (resource, basis, a)
        )
        SELECT resource, basis, greatest(min(a), {start}), least(max(b), {start} + {width}),
            sum(reports), min(a) IS NOT DISTINCT FROM
                min(a) FILTER (after_gap IS NOT false AND a >= {start}),
            bool_or(frozen), {", ".join(extremes)}
        FROM pieces GROUP BY resource, basis, part, piece"""


def _combine(partials: list[Any], asked: Asked, topology: Topology) -> list[FigureRow]:
    rows: list[FigureRow] = []
    for resource, basis, first, last, count, after_gap, frozen, *figures in sorted(
        chain(*partials), key=lambda part: part[:3]
    ):
        is_new = not rows or (rows[-1].resource, rows[-1].basis) != (resource, basis)
        amounts: list[Any] = [None if one is None else amount_of(one) for one in figures]
        span = as_datetime(first), as_datetime(last)
        row = FigureRow(resource, basis, *span, count, after_gap or is_new, frozen, *amounts)
        if not row.after_gap and not count and _is_flat(rows[-1], row):
            rows[-1] = replace(rows[-1], last_at=row.last_at)
        else:
            rows.append(row)
    return rows


def _is_flat(*rows: FigureRow) -> bool:
    return len({(row.frozen, end) for row in rows for end in (row.ledger_min, row.ledger_max)}) == 1


FIGURES: Final[Question[list[FigureRow]]] = Question(
    "figures",
    "One worker's ledger and scheduler figures, thinned for a chart",
    FigureRow,
    frozenset({"reports", "runs", "overage", "states"}),
    _select,
    _combine,
    takes=("resource", "points"),
    filters=("worker", "basis"),
    looks_ahead=False,
)
