"""The questions that list what happened: runs, statuses, changes, and the names in use."""

from collections import defaultdict
from itertools import chain
from typing import Any, Final

from resledger.projections.fold.rules import FROZEN_STATUSES
from resledger.projections.fold.topology import Topology
from resledger.projections.history import schema
from resledger.projections.history.amounts import amount_of, millionths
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
    moment,
    on_machines,
    spans,
)
from resledger.schemas.errors import BadInput
from resledger.schemas.history_rows import NameRow, RunRow, StatusRow
from resledger.schemas.rows import ChangeRow
from resledger.schemas.times import as_datetime

MAX_NAMES: Final = 1000
_RUN: Final = "worker", "job", "alias", "account", "user", "partition", "qos", "source"
_TIMES: Final = "epoch_us(started_at), CASE WHEN NOT ongoing THEN epoch_us(ended_at) END"


def _select_runs(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    runs = spans(
        database,
        schema.RUNS,
        asked,
        matching(database, asked.where),
        on_machines(database),
        whole=True,
    )
    if "job" not in asked.where:  # Counting is far quicker than grouping too many.
        check_size(database.rows(f"SELECT coalesce(sum(weight), 0) FROM {runs}")[0][0])
    found = limited(
        database,
        f"""SELECT {_TIMES}, {listed(_RUN)} resource, devices, reserved, peak, sum(weight) AS copies
        FROM {runs} GROUP BY ALL HAVING copies > 0""",
    )
    return [
        (*rest, millionths(reserved) * copies, None if peak is None else millionths(peak))
        for *rest, reserved, peak, copies in found
    ]


def _combine_runs(partials: list[Any], asked: Asked, topology: Topology) -> list[RunRow]:
    parts = defaultdict(list)
    for row in chain(*partials):
        parts[tuple(row[:-4])].append(row[-4:])
    rows = []
    for key in sorted(parts, key=lambda key: in_order([key[0], *key[2:], key[1]])):
        start, end, *labels = key
        reserved: dict[str, int] = defaultdict(int)
        held = sorted(parts[key], key=lambda part: part[0])
        for resource, _, amount, _ in held:
            reserved[resource] += amount
        rows.append(
            RunRow(
                **dict(zip(_RUN, labels)),
                started_at=as_datetime(start),
                ended_at=None if end is None else as_datetime(end),
                reserved={name: amount_of(amount) for name, amount in reserved.items() if amount},
                peak={name: amount_of(peak) for name, _, _, peak in held if peak is not None},
                devices={name: tuple(devices) for name, devices, _, _ in held if devices},
            )
        )
    return rows


def _select_statuses(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    states = spans(database, schema.STATES, asked, matching(database, asked.where), whole=True)
    return limited(database, f"SELECT DISTINCT worker, {_TIMES}, status, reason FROM {states}")


def _combine_statuses(partials: list[Any], asked: Asked, topology: Topology) -> list[StatusRow]:
    return [
        StatusRow(
            worker,
            as_datetime(start),
            None if end is None else as_datetime(end),
            status,
            status in FROZEN_STATUSES,
            reason,
        )
        for worker, start, end, status, reason in sorted(chain(*partials), key=in_order)
    ]


def _select_changes(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    return limited(
        database,
        f"""SELECT epoch_us(changed_at), kind, name, worker IS NULL, number, change, detail
        FROM {database.table(schema.CHANGES, asked.since, asked.end)}
        WHERE changed_at >= {moment(asked.since)} AND changed_at < {moment(asked.end)}
            AND {matching(database, asked.where)}""",
    )


def _combine_changes(partials: list[Any], asked: Asked, topology: Topology) -> list[ChangeRow]:
    """Every holder has the topology's."""
    return [
        ChangeRow(as_datetime(at), kind, name, change, detail)
        for at, kind, name, _, _, change, detail in sorted(set(map(tuple, chain(*partials))))
    ]


def _select_names(database: Database, asked: Asked) -> list[tuple[Any, ...]]:
    if len(asked.by) != 1:
        raise BadInput("ask for the names of one kind at a time")
    (kind,), tests = asked.by, matching(database, asked.where)
    column = "coalesce(alias, job)" if kind == "job" else f'"{kind}"'
    runs = spans(database, schema.RUNS, asked, tests, on_machines(database), whole=True)
    parts = [f"SELECT {column} AS name, weight FROM {runs}"]
    if {kind, *asked.where} <= {"worker", "resource"}:  # Some have had no job.
        states = spans(database, schema.STATES, asked, tests, whole=True)
        reports = f"{database.table(schema.REPORTS, asked.since, asked.end)} WHERE {tests}"
        parts += [f"SELECT {column}, 1 FROM {source}" for source in (states, reports)]
    text = asked.containing.encode(errors="replace").hex()
    return database.rows(
        f"""SELECT name FROM ({" UNION ALL ".join(parts)})
        WHERE contains(lower(name), lower(decode(unhex('{text}'))))
        GROUP BY name HAVING sum(weight) > 0 ORDER BY name LIMIT {MAX_NAMES}"""
    )


def _combine_names(partials: list[Any], asked: Asked, topology: Topology) -> list[NameRow]:
    return [NameRow(name) for name in sorted({row[0] for row in chain(*partials)})[:MAX_NAMES]]


RUNS: Final[Question[list[RunRow]]] = Question(
    "runs",
    "The runs of jobs, with their devices",
    RunRow,
    frozenset({"runs"}),
    _select_runs,
    _combine_runs,
    filters=(*LABELS, "job"),
)
STATUSES: Final[Question[list[StatusRow]]] = Question(
    "statuses",
    "The statuses that workers had, with their freezes",
    StatusRow,
    frozenset({"states"}),
    _select_statuses,
    _combine_statuses,
    filters=("worker", "status"),
)
CHANGES: Final[Question[list[ChangeRow]]] = Question(
    "changes",
    "What changed in the workers, the partitions, the reservations and the accounts",
    ChangeRow,
    frozenset({"changes"}),
    _select_changes,
    _combine_changes,
    filters=("worker", "kind", "name", "change"),
)
NAMES: Final[Question[list[NameRow]]] = Question(
    "names",
    f"The first {MAX_NAMES:,} names of one kind that contain some text, in any letter case",
    NameRow,
    frozenset({"runs", "states", "reports"}),
    _select_names,
    _combine_names,
    takes=("containing",),
    filters=(*LABELS, "job", "resource"),
    groups=(*LABELS, "job", "resource"),
    default_by=("worker",),
)
