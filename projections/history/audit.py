"""An audit from history: the verdicts are told to a tally again, in the order of the log."""

from typing import Any, Final

import msgspec
from msgspec.structs import replace

from resledger.projections.drift.silence import Heard
from resledger.projections.drift.verdict import Scope, Tally
from resledger.projections.fold.topology import Topology
from resledger.projections.history.question import (
    Asked,
    Database,
    Question,
    limited,
    matching,
    moment,
)
from resledger.projections.history.schema import (
    REJECTED,
    REPORTS,
    UNJUDGED,
    VERDICTS,
    HistoryTable,
)
from resledger.projections.shard.shard import count_rejected
from resledger.schemas.rows import Episode, TimingRow, UnconfirmedRun, WithheldRow
from resledger.schemas.times import as_datetime


class _Part(msgspec.Struct):
    episodes: list[tuple[Episode, bool]]  # With whether its worker is short of evidence.
    compared: int
    unconfirmed: int
    runs: list[UnconfirmedRun]
    timing: list[TimingRow]
    withheld: list[WithheldRow]
    heard: list[Heard]
    rejected: int


def scope_of(asked: Asked) -> Scope:
    return Scope(asked.workers, asked.resource, asked.since, asked.end, asked.unconfirmed)


def _select(database: Database, asked: Asked) -> _Part:
    tally, workers = Tally(scope_of(asked)), matching(database, asked.where)
    resource = matching(database, {"resource": [asked.resource]} if asked.resource else {})

    def within(table: HistoryTable, test: str) -> str:
        first, last = table.span
        return f"""FROM {database.table(table, asked.since, asked.end)}
            WHERE {first} <= {moment(asked.end)} AND {last} >= {moment(asked.since)}
                AND {workers} AND {test}"""

    told = "true" if asked.unconfirmed else "verdict != 'unconfirmed'"
    columns = (
        "number, verdict, evidence_lost, detail, worker, resource, basis, epoch_us(first_seen)"
    )
    for _, verdict, evidence_lost, detail, *key, first_seen in sorted(
        limited(database, f"SELECT {columns} {within(VERDICTS, told)}"), key=lambda row: row[0]
    ):
        if verdict == "episode":
            tally.note_episode(msgspec.json.decode(detail, type=Episode), evidence_lost)
        elif verdict == "withdrawn":
            tally.on_withdrawn((key[0], key[1], key[2], as_datetime(first_seen)))
        else:
            tally.note_unconfirmed(msgspec.json.decode(detail, type=UnconfirmedRun))
    once = resource if asked.resource else "is_first"
    unjudged = dict(database.rows(f"SELECT worker, count(*) {within(UNJUDGED, once)} GROUP BY ALL"))
    ((compared, untold, rejected),) = database.rows(
        f"""SELECT (SELECT count(*) {within(REPORTS, once)}),
            (SELECT count(*) {within(VERDICTS, f"NOT ({told}) AND {resource}")}),
            (SELECT count(*) FROM {database.table(REJECTED)} WHERE worker IS NULL OR {workers})"""
    )
    timing = (row for present in database.presents for row in present.timing)
    return _Part(
        [(one, one.worker in tally.short_of_evidence) for one in tally.episodes.values()],
        compared,
        tally.unconfirmed + untold,
        tally.runs,
        [replace(row, unjudged=unjudged.get(row.worker, 0)) for row in timing],
        [row for present in database.presents for row in present.withheld],
        [one for some in database.presents for one in some.heard if tally.scope.has(one.worker)],
        rejected,
    )


def _combine(partials: list[Any], asked: Asked, topology: Topology) -> tuple[Tally, int]:
    tally, rejected = Tally(scope_of(asked)), count_rejected(topology.counts.items())
    part: _Part
    for part in partials:
        for episode, is_short in part.episodes:
            tally.note_episode(episode, is_short)
        tally.compared += part.compared
        tally.unconfirmed += part.unconfirmed
        tally.runs += part.runs
        tally.timing += part.timing
        tally.withheld += part.withheld
        tally.heard += part.heard
        rejected += part.rejected
    return tally, rejected


# Its answer is what `conclude` takes.
AUDIT: Final[Question[tuple[Tally, int]]] = Question(
    "audit",
    "Where a scheduler's figures drifted from the ledger's, since when, and why",
    None,
    frozenset({"reports", "unjudged", "verdicts", "rejected"}),
    _select,
    _combine,
    takes=("resource", "unconfirmed"),
    filters=("worker",),
    partial=_Part,
)
