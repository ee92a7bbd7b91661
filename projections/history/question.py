"""What a question about a period is, and the pieces of SQL that the questions share.

As with a table, `select` runs where the partitions are and `combine` joins what each holder found.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Final, Generic, Literal, NamedTuple, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from resledger.projections.fold.clock import cluster_time
from resledger.projections.fold.topology import Topology
from resledger.projections.history.rates import Rates
from resledger.projections.history.recorder import Present
from resledger.projections.history.saved import Clock
from resledger.projections.history.schema import RUNS, HistoryTable
from resledger.schemas.errors import BadInput
from resledger.schemas.times import END_OF_TIME

A = TypeVar("A")
Bucket = Literal["hour", "day", "month"]

MAX_ROWS: Final = 250_000  # From SQL, for one answer. So many take about 400 MB in Python.
LABELS: Final = "account", "user", "partition", "qos", "worker"
_FEW: Final = 16  # So many values are spelt out, which lets DuckDB pass over parts of a file.


class Asked(Struct, frozen=True, forbid_unknown_fields=True):
    """The arguments of any question. Each takes only some."""

    since: int = 0
    until: int | None = None
    where: dict[str, tuple[str | None, ...]] = {}  # The values that a column may have.
    by: tuple[str, ...] = ()
    bucket: Bucket | None = None
    zone: str = "UTC"
    rollup: bool = False
    rates: Rates | None = None
    resource: str | None = None
    top: int | None = None
    points: int = 1000
    unconfirmed: bool = False
    containing: str = ""

    @property
    def end(self) -> int:
        return END_OF_TIME if self.until is None else self.until

    @property
    def workers(self) -> frozenset[str] | None:
        return frozenset(filter(None, self.where["worker"])) if "worker" in self.where else None


class Database(Protocol):
    """Some partitions' history, at one place in the log."""

    presents: Sequence[Present]
    topology: Topology

    def table(self, table: HistoryTable, since: int = 0, until: int = END_OF_TIME) -> str:
        """SQL for its rows. It may leave out those that do not touch the period."""

    def given(self, columns: Mapping[str, Sequence[Any]]) -> str:
        """SQL for a table of these values."""

    def stored(self, sql: str) -> str:
        """SQL for a table of its rows. DuckDB then knows how many there are, to plan a join."""

    def rows(self, sql: str) -> list[Any]: ...


@dataclass(frozen=True)
class Question(Generic[A]):
    name: str
    summary: str
    answer: Any  # The type of a row, or of the whole answer if that is not a list.
    tables: frozenset[str]
    select: Callable[[Database, Asked], Any]
    combine: Callable[[list[Any], Asked, Topology], A]
    takes: tuple[str, ...] = ()  # The fields of `Asked`, besides the period, `where` and `by`.
    filters: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()  # What `by` may name.
    default_by: tuple[str, ...] = ()
    partial: Any = list[tuple[Any, ...]]  # What `select` gives.
    looks_ahead: bool = True  # Whether what is ongoing lasts until `until`, though that is to come.

    @property
    def needs_drift(self) -> bool:
        return not self.tables.isdisjoint({"reports", "verdicts"})

    def horizon(self, asked: Asked) -> int | None:
        """Until when what is ongoing lasts. None is the cluster's time."""
        return asked.until if self.looks_ahead else None

    def needs_clock(self, asked: Asked) -> bool:
        return self.horizon(asked) is None and not self.tables.isdisjoint({"runs", "states"})

    def check(self, asked: Asked) -> None:
        for names, known, verb in (
            (asked.by, self.groups, "grouped"),
            (asked.where, self.filters, "filtered"),
        ):
            if unknown := [name for name in names if name not in known]:
                advice = f": use {', '.join(known)}" if known else ""
                raise BadInput(f"{self.name} cannot be {verb} by {unknown[0]!r:.60}{advice}")
        if len(set(asked.by)) < len(asked.by):
            raise BadInput("name each column to group by once")
        if not 0 <= asked.since <= asked.end <= END_OF_TIME:
            raise BadInput("since is after until, or is not between 1970 and 9999")
        if asked.rollup and "account" not in asked.by:
            raise BadInput("a roll-up needs the rows to be by account")


def time_now(clocks: Iterable[Clock], topology: Topology) -> int:
    known = list(clocks)
    scheduler_time = max([0, topology.clock, *(clock.round_at for clock in known)])
    return cluster_time(scheduler_time, [at for clock in known for at in clock.latest])


def moment(at: int) -> str:
    return f"make_timestamp({at:d}::BIGINT)"


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def one_of(database: Database, column: str, values: Iterable[str | None]) -> str:
    """SQL for whether a column has one of these values."""
    wanted = set(values)
    names = sorted(name for name in wanted if name is not None and _is_unicode(name))
    tests = [f"{column} IS NULL"] * (None in wanted)
    if len(names) > _FEW or not all(name.isprintable() for name in names):
        tests.append(f"{column} IN (FROM {database.given({'name': names})})")
    elif names:
        tests.append(f"{column} IN ({', '.join(map(quoted, names))})")
    return f"({' OR '.join(tests) or 'false'})"


def _is_unicode(text: str) -> bool:
    """Bytes from a command line may not be, and then match no name."""
    return text.encode(errors="replace").decode() == text


def matching(database: Database, where: Mapping[str, Iterable[str | None]]) -> str:
    """A job is also known by its alias, and an array's tasks by the array's id."""
    tests = ["true"]
    for column, values in where.items():
        names = ["job", "alias", r"regexp_extract(coalesce(alias, job), '^(\d+)[_+]\d+$', 1)"]
        names = names if column == "job" else [f'"{column}"']
        tests.append(f"({' OR '.join(one_of(database, name, values) for name in names)})")
    return " AND ".join(tests)


def on_machines(database: Database) -> str:
    counters = [name for present in database.presents for name in present.counters]
    return f"NOT {one_of(database, 'worker', counters)}"


def spans(
    database: Database, table: HistoryTable, asked: Asked, *tests: str, whole: bool = False
) -> str:
    """SQL for the rows that pass the tests, and their part of the period: `a` to `b`, in µs.

    `whole` also keeps what has only just begun, and so has no length yet.
    """
    since, until = asked.since, asked.end
    rows = database.table(table, since, until)
    if table is RUNS and "job" in asked.where:
        rows = _of_jobs(rows, asked.where["job"])
    lasts = f"ended_at > {moment(since)} AND started_at < ended_at" if since < until else "false"
    return f"""(
        SELECT *, if(started_at < {moment(since)}, {since}, epoch_us(started_at)) AS a,
            if(ended_at > {moment(until)}, {until}, epoch_us(ended_at)) AS b
        FROM {rows}
        WHERE started_at < {moment(until)} AND ({lasts} {"OR ongoing" * whole})
            AND {" AND ".join(tests) or "true"}
    )"""


class Extent(NamedTuple):
    rows: int
    first: int
    last: int

    def slices(self, asked: Asked, rows: int) -> list[Asked]:
        """The same question for successive periods, each with about so many of the rows."""
        parts = 1 + self.rows // rows
        cuts = [self.first + (self.last - self.first) * part // parts for part in range(1, parts)]
        edges = pairwise([asked.since, *cuts, asked.end])
        return [replace(asked, since=since, until=until) for since, until in edges]


def extent_of(database: Database, spans: str) -> Extent:
    ((rows, first, last),) = database.rows(f"SELECT count(*), min(a), max(b) FROM {spans}")
    return Extent(rows, first or 0, last or 1)


def _of_jobs(runs: str, jobs: Sequence[str | None]) -> str:
    """SQL for those that may be of these jobs. A test of one column skips most of a file."""
    names = [name for name in jobs if name and name.isprintable()]
    if not 0 < len(names) == len(jobs) <= _FEW:
        return runs
    by_id, by_alias = (
        " OR ".join(f"starts_with({column}, {quoted(name)})" for name in names)
        for column in ("job", "alias")
    )
    return f"(FROM {runs} WHERE {by_id} UNION ALL FROM {runs} WHERE ({by_alias}) AND NOT ({by_id}))"


def limited(database: Database, sql: str) -> list[Any]:
    rows = database.rows(f"FROM ({sql}) LIMIT {MAX_ROWS + 1}")
    check_size(len(rows))
    return rows


def check_size(rows: int) -> None:
    if rows > MAX_ROWS:
        raise BadInput(
            f"the answer has over {MAX_ROWS:,} figures: ask for a shorter period or fewer rows, "
            "or use `resledger sql`"
        )


def listed(columns: Iterable[str]) -> str:
    """SQL for these columns, each followed by a comma."""
    return "".join(f'"{column}", ' for column in columns)


def in_order(key: Iterable[Any]) -> list[Any]:
    """For sorting by labels, with the rows that lack one first."""
    return [(part is not None, part) for part in key]
