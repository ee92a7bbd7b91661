"""The bodies of the API's answers, shared by the server, the client and the OpenAPI document."""

from datetime import datetime
from typing import Any, Final, Generic, Literal

from msgspec import Struct

from resledger.projections.drift.verdict import Audit
from resledger.projections.tables.catalog import SERVED
from resledger.projections.tables.query import R, Table
from resledger.schemas.rows import Episode
from resledger.streams.log.address import Embedded, LogAddress

DEFAULT_LIMIT: Final = 1000
MAX_LIMIT: Final = 10_000
MAX_QUERIES: Final = 16  # That one connection follows.
MAX_ANSWER: Final = 10_000_000  # So that a question's rows can all be had at one position.
DATED: Final = (
    "dated"  # The filter on a column called `at`, since that parameter asks for a moment.
)
NO_SUCH_ROW: Final = "urn:resledger:no-such-row"  # A problem's type. Other 404s are wrong paths.

State = Literal["live", "behind", "paused", "unavailable"]


class Page(Struct, Generic[R]):
    """Rows in key order. Pass `next` as `cursor` for those that follow."""

    rows: list[R]
    next: str | None
    position: str


class Answer(Struct, Generic[R]):
    """Some of the `total` rows that answer a question. Pass `next` as `cursor` for more."""

    rows: list[R]
    next: str | None
    position: str
    total: int
    rejected_records: int


class FaultSummary(Struct):
    """Episodes that are one mistake, by their places in the audit's list, and what happened."""

    workers: list[str]
    episodes: list[int]
    first_seen: datetime
    resolved_at: datetime | None
    cause: str
    sentence: str


class AuditAnswer(Audit):
    """An audit of the log itself may name more causes on the workers `short_of_evidence`."""

    faults: list[FaultSummary]
    caveats: list[str]
    short_of_evidence: list[str]
    position: str


class Explained(Struct):
    """What happened on a worker, event by event, with a sentence for the fault and each step."""

    worker: str
    episode: Episode | None
    sentence: str | None
    steps: list[str]
    timeline: list[dict[str, Any]]
    cut_short: bool


class Heartbeat(Struct):
    """Whether the answers are of the present: the fold's state, and how lately sources spoke.

    `silent_workers` used to be reported, and have had no event for 5 minutes. In each of the
    `silent_partitions` that holds for all such workers, and the time is of their latest event.
    """

    now: datetime
    state: State
    reason: str | None  # Unless it is live.
    position: str = ""
    latest_event_at: datetime | None = None
    unfolded_records: int = 0
    silent_workers: int = 0
    silent_partitions: dict[str, datetime] = {}


class Lookup(Struct, Generic[R]):
    """One row, and how far into the log it reaches."""

    row: R
    position: str


class Update(Struct, Generic[R]):
    """New or changed rows, and the keys of those that are gone, as of at least `position`."""

    rows: list[R]
    deleted: list[tuple[Any, ...]]
    position: str


class TableInfo(Struct):
    """A table's key and columns, and those of the columns that a query can filter by."""

    name: str
    key: list[str]
    columns: list[str]
    filters: list[str]


class Catalog(Struct):
    """The tables, and the log that they are derived from."""

    log: str
    tables: list[TableInfo]


class Problem(Struct):
    """RFC 9457 problem details."""

    type: str
    title: str
    status: int
    detail: str


def _filters(table: Table[Any]) -> list[str]:
    return [DATED if name == "at" else name for name in table.filters]


def describe_tables(log: LogAddress) -> Catalog:
    return Catalog(
        str(log.path.absolute() if isinstance(log, Embedded) else log),
        [
            TableInfo(table.name, list(table.key), list(table.columns), _filters(table))
            for table in SERVED.values()
        ],
    )
