"""The history tables. A recorder gives each row as a tuple, in the order of these columns."""

from collections.abc import Mapping
from typing import Any, Final, Literal, NamedTuple

Kind = Literal["text", "texts", "time", "flag", "count", "amount", "area"]
Rows = dict[str, list[tuple[Any, ...]]]  # By table.


class HistoryTable(NamedTuple):
    name: str
    columns: Mapping[str, Kind]
    span: tuple[str, str]  # The columns that say when a row begins and ceases to matter.
    order: str = ""  # Of the rows in a large file, if a query gains by it.


_INTERVAL: Final[Mapping[str, Kind]] = {"started_at": "time", "ended_at": "time", "ongoing": "flag"}
_SPAN: Final = "started_at", "ended_at"
# A question about a period, a resource or a worker can then pass over most of a file.
_BY_WEEK: Final = "date_trunc('week', ended_at), resource, worker, ended_at"
_REPORT: Final[Mapping[str, Kind]] = {
    "worker": "text",
    "reported_at": "time",
    "resource": "text",
    "is_first": "flag",  # True in one row of each report.
}

RUNS: Final = HistoryTable(
    "runs",
    {
        **dict.fromkeys(("worker", "job", "alias", "account", "user", "partition", "qos"), "text"),
        "source": "text",
        **_INTERVAL,
        "resource": "text",
        "reserved": "amount",
        "devices": "texts",
        "peak": "amount",
        "mean": "amount",
        "exceeded_in": "time",
        "overage_area": "area",  # A recorder gives its digits, since few fit in 64 bits.
        "weight": "count",
    },
    _SPAN,
    _BY_WEEK,
)
OVERAGE: Final = HistoryTable(
    "overage",
    {
        "worker": "text",
        "job": "text",
        "run_started_at": "time",
        **_INTERVAL,
        "resource": "text",
        "reserved": "amount",
        "amount": "amount",
    },
    _SPAN,
    _BY_WEEK,
)
STATES: Final = HistoryTable(
    "states",
    {
        **dict.fromkeys(("worker", "status", "state", "reason"), "text"),
        **_INTERVAL,
        "resource": "text",
        "capacity": "amount",
    },
    _SPAN,
)
REPORTS: Final = HistoryTable(
    "reports",
    {**_REPORT, "basis": "text", "ledger": "amount", "reported": "amount", "frozen": "flag"},
    ("reported_at", "reported_at"),
    "worker, resource, reported_at",
)
UNJUDGED: Final = HistoryTable("unjudged", _REPORT, ("reported_at", "reported_at"))
VERDICTS: Final = HistoryTable(
    "verdicts",
    {
        "number": "count",
        **dict.fromkeys(("verdict", "worker", "resource", "basis"), "text"),
        "first_seen": "time",
        "matters_until": "time",
        "evidence_lost": "flag",
        "detail": "text",
    },
    ("first_seen", "matters_until"),
)
CHANGES: Final = HistoryTable(
    "changes",
    {
        "number": "count",
        "changed_at": "time",
        **dict.fromkeys(("kind", "name", "change", "detail"), "text"),
        "worker": "text",  # Its name, if it is a worker's. An account's counter is not the account.
    },
    ("changed_at", "changed_at"),
)
REJECTED: Final = HistoryTable(
    "rejected",
    {"received_at": "time", "worker": "text", "reason": "text"},
    ("received_at", "received_at"),
)
EVIDENCE: Final = HistoryTable(
    "evidence",
    {
        "number": "count",
        "worker": "text",
        "job": "text",
        "started_at": "time",
        "ended_at": "time",
        "detail": "text",
    },
    _SPAN,
)

HISTORY_TABLES: Final = {
    table.name: table
    for table in (RUNS, OVERAGE, STATES, REPORTS, UNJUDGED, VERDICTS, CHANGES, REJECTED, EVIDENCE)
}


def no_rows() -> Rows:
    return {name: [] for name in HISTORY_TABLES}
