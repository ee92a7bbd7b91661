"""A digest of every row, by which two histories are compared without sending either."""

from itertools import chain
from typing import Any, Final

from resledger.projections.fold.topology import Topology
from resledger.projections.history.question import Asked, Database, Question, listed
from resledger.projections.history.schema import CHANGES, HISTORY_TABLES
from resledger.schemas.history_rows import DigestRow


def _select(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    """Sums, so that neither the rows' order nor a cancelled pair of them makes a difference."""
    found = []
    for table in HISTORY_TABLES.values():
        columns = [name for name in table.columns if name != "weight"]
        weight = "weight" if "weight" in table.columns else "1"
        test = "worker IS NOT NULL" if table is CHANGES else "true"  # The rest are never written.
        digest = f"md5_number_lower(row({listed(columns)} 0)::VARCHAR)::HUGEINT"
        found += database.rows(
            f"""SELECT '{table.name}', coalesce(worker, ''), sum({weight}) AS size,
                sum({digest} * {weight}) AS digest
            FROM {database.table(table)} WHERE {test}
            GROUP BY ALL HAVING size != 0 OR digest != 0"""
        )
    return found


def _combine(partials: list[Any], asked: Asked, topology: Topology) -> list[DigestRow]:
    totals: dict[tuple[str, str], tuple[int, int]] = {}
    for table, worker, size, digest in chain(*partials):
        before = totals.get((table, worker), (0, 0))
        totals[table, worker] = before[0] + size, before[1] + digest
    return [
        DigestRow(*key, size, f"{digest % 2**64:016x}")
        for key, (size, digest) in sorted(totals.items())
    ]


DIGESTS: Final[Question[list[DigestRow]]] = Question(
    "digests",
    "A digest of each worker's rows in each history table, for `resledger verify`",
    DigestRow,
    frozenset(HISTORY_TABLES),
    _select,
    _combine,
)
