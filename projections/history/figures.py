"""A worker's ledger and scheduler figures over a period, thinned for a chart.

The period is cut into even parts, and each gives the least and the greatest of its reports, so no
peak is lost. A part with no report has no row, and the row after a silence says so, so that a chart
draws no line through a time of which nothing is known.
"""

from itertools import chain, groupby, pairwise
from statistics import median
from typing import Any, Final

from resledger.projections.fold.topology import Topology
from resledger.projections.history.amounts import amount_of, millionths
from resledger.projections.history.question import (
    Asked,
    Database,
    Question,
    limited,
    matching,
    moment,
)
from resledger.projections.history.schema import REPORTS
from resledger.schemas.errors import BadInput
from resledger.schemas.history_rows import FigureRow
from resledger.schemas.times import SECOND, as_datetime

MAX_POINTS: Final = 10_000
_MISSED: Final = 3  # A silence of over so many usual intervals is a gap.
_LONGEST_SILENCE: Final = 900 * SECOND  # So is this, whatever seems usual.


def _select(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    if len(asked.workers or ()) != 1:
        raise BadInput("figures are of one worker: name it")
    if not 1 <= asked.points <= MAX_POINTS:
        raise BadInput(f"points must be from 1 to {MAX_POINTS:,}")
    where = asked.where | ({"resource": (asked.resource,)} if asked.resource else {})
    reports = f"""(
        SELECT *, epoch_us(reported_at) AS t, reported - ledger AS difference
        FROM {database.table(REPORTS, asked.since, asked.end)}
        WHERE reported_at >= {moment(asked.since)} AND reported_at < {moment(asked.end)}
            AND {matching(database, where)}
    )"""
    first, end = asked.since, asked.end
    if not first or asked.until is None:
        ((first, end),) = database.rows(f"SELECT min(t), max(t) + 1 FROM {reports}")
    if first is None or first == end:
        return []
    width = -((first - end) // asked.points)
    parts = limited(
        database,
        f"""SELECT resource, basis, min(t), max(t), count(*), bool_or(frozen),
            min(ledger), max(ledger), min(reported), max(reported), min(difference), max(difference)
        FROM {reports} GROUP BY resource, basis, (t - {first}) // {width}""",
    )
    return [(*row[:6], *map(millionths, row[6:])) for row in parts]


def _combine(partials: list[Any], asked: Asked, topology: Topology) -> list[FigureRow]:
    rows = []
    for _, series in groupby(sorted(map(tuple, chain(*partials))), key=lambda part: part[:2]):
        parts = list(series)
        intervals = [(after[2] - part[2]) / part[4] for part, after in pairwise(parts)]
        allowed = min(_MISSED * median(intervals or [0]), _LONGEST_SILENCE)
        previous = None
        for resource, basis, first, last, count, frozen, *figures in parts:
            after_gap = previous is None or first - previous > allowed
            span, previous = (as_datetime(first), as_datetime(last)), last
            amounts = map(amount_of, figures)
            rows.append(FigureRow(resource, basis, *span, count, after_gap, frozen, *amounts))
    return rows


FIGURES: Final[Question[list[FigureRow]]] = Question(
    "figures",
    "One worker's ledger and scheduler figures, thinned for a chart",
    FigureRow,
    frozenset({"reports"}),
    _select,
    _combine,
    takes=("resource", "points"),
    filters=("worker", "basis"),
)
