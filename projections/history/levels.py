"""What a machine's jobs were billed for at each moment: the levels whose areas are its usage.

Each row of `runs` is a step up and a step down, and a running sum of the steps is the level. So
jobs of 2 cores from 0 to 30 s and of 4 from 10 to 20 s give 2, 6 and 2. While a worker has neither
a state nor a job it has no level, which is not a level of 0.
"""

from typing import Final

from resledger.projections.fold.rules import FROZEN_STATUSES
from resledger.projections.history.question import (
    Asked,
    Database,
    matching,
    on_machines,
    one_of,
    spans,
)
from resledger.projections.history.schema import RUNS, STATES
from resledger.projections.history.usage import overage_in

LEVELS: Final[tuple[str, ...]] = "usage_reserved", "usage_charged"


def levels(database: Database, asked: Asked) -> str:
    """SQL for one worker's `reserved`, `charged` and `frozen` by `resource`, from `a` to `b`."""
    worker = matching(database, {"worker": asked.where["worker"]})
    runs = database.stored(
        f"""SELECT worker, job, resource, reserved, exceeded_in, a, b, sum(weight)::BIGINT AS weight
        FROM {spans(database, RUNS, asked, worker, on_machines(database))}
        GROUP BY ALL HAVING sum(weight) != 0"""
    )
    states = database.stored(
        f"""SELECT resource, a, b, {one_of(database, "status", FROZEN_STATUSES)}::INT AS frozen
        FROM {spans(database, STATES, asked, worker, on_machines(database))}"""
    )
    wanted = matching(database, {"resource": [asked.resource]} if asked.resource else {})
    return f"""(
        WITH resources AS (
            FROM (SELECT resource FROM {runs} UNION SELECT resource FROM {states})
            WHERE resource IS NOT NULL AND {wanted}
        ), parts(resource, a, b, reserved, overage, known, frozen) AS (
            SELECT resource, a, b, reserved * weight, 0, 0, 0 FROM {runs} WHERE {wanted}
            UNION ALL SELECT resource, a, b, 0, overage, 0, 0
            FROM {overage_in(database, runs, asked, worker, wanted)}
            UNION ALL SELECT resource, a, b, 0, 0, 1, frozen FROM resources, (
                SELECT a, b, 0 AS frozen FROM {runs} UNION SELECT a, b, frozen FROM {states}
            )
        ), steps AS (
            SELECT resource, if(way = 1, a, b) AS t, sum(reserved * way) AS reserved,
                sum(overage * way) AS overage, sum(known * way) AS known,
                sum(frozen * way) AS frozen
            FROM parts, (VALUES (1), (-1)) ways(way) GROUP BY ALL
        )
        SELECT resource, t AS a, lead(t) OVER so_far AS b, sum(frozen) OVER so_far > 0 AS frozen,
            sum(reserved) OVER so_far AS reserved, sum(reserved + overage) OVER so_far AS charged
        FROM steps WINDOW so_far AS (PARTITION BY resource ORDER BY t ROWS UNBOUNDED PRECEDING)
        QUALIFY sum(known) OVER so_far > 0
    )"""
