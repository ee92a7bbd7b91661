"""What the ledger answers with: the rows of its tables, and the record of a rejection."""

from datetime import datetime
from typing import Final

import msgspec
from msgspec import Struct

from resledger.schemas.amounts import Amount
from resledger.schemas.events import Basis, Kind, Status

Cause = str  # One of those in projections/drift/mistakes.py. A later release may add more.

# msgspec by itself would write a fraction as a string.
encode_json: Final = msgspec.json.Encoder(decimal_format="number").encode


class Row(Struct, frozen=True, gc=False):
    """A row of some table."""


class PoolRow(Row, frozen=True):
    """A worker's resources. Amounts of zero are left out of `in_use` and `reserved`."""

    worker: str
    status: Status
    frozen: bool
    in_use: dict[str, Amount]
    reserved: dict[str, Amount]
    capacity: dict[str, Amount]
    jobs: int
    frozen_since: datetime | None
    reason: str | None = None
    kind: Kind = "machine"


class JobRow(Row, frozen=True):
    """A running job's share of one worker, or of a counter if `kind` is not machine."""

    worker: str
    job: str
    account: str | None
    user: str | None
    partition: str | None
    started_at: datetime | None
    reserved: dict[str, Amount]
    usage: dict[str, Amount]
    charge: dict[str, Amount]
    devices: dict[str, tuple[str, ...]]
    qos: str | None = None
    alias: str | None = None
    suspended: bool = False
    kind: Kind = "machine"


class FindingRow(Row, frozen=True):
    """Something wrong on a worker, and the place in the log at which it was seen."""

    worker: str
    kind: str
    log_partition: int
    offset: int
    at: datetime
    jobs: tuple[str, ...]
    detail: str


class ResolvedFindingRow(FindingRow, frozen=True):
    """A finding as a stream worker last saw it, and the cluster's time when it was gone."""

    resolved_at: datetime


class RemovedRow(Row, frozen=True):
    """A worker that was removed, and has not returned."""

    worker: str
    removed_at: datetime
    reason: str | None
    kind: Kind


class SilentWorker(Row, frozen=True):
    """A worker whose reports have stopped, while others' events go on."""

    worker: str
    latest_event_at: datetime


class EventRef(Struct, frozen=True, gc=False):
    """An event, and its position in the log."""

    type: str
    at: datetime
    log_partition: int
    offset: int


class Explanation(Struct, frozen=True, gc=False):
    """A mistake that accounts for a difference, and the first event at which it was made."""

    cause: Cause
    job: str | None
    event: EventRef | None


class Victim(Struct, frozen=True, gc=False):
    """A job whose devices the scheduler freed, and its last suspension before that."""

    job: str
    suspended_at: datetime | None
    resumed_at: datetime | None


class Step(Struct, frozen=True, gc=False):
    """One change in a difference, made between the reports at `since` and `at`.

    `jobs` are to blame. `suspects` fit equally well, and some may be innocent. Where nothing
    fits, `window` has the events between the two reports, if they are few.
    """

    at: datetime
    amount: Amount
    cause: Cause
    jobs: tuple[str, ...]
    event: EventRef | None
    since: datetime | None
    suspects: tuple[str, ...]
    window: tuple[EventRef, ...]
    victims: tuple[Victim, ...] = ()


class Episode(Row, frozen=True):
    """Drift. `cause`, `job` and `event` are what its steps share.

    With `worker_removed`, it ended at `resolved_at` for that reason, and was not seen to heal.
    """

    worker: str
    resource: str
    basis: Basis
    first_seen: datetime
    last_seen: datetime
    resolved_at: datetime | None
    peak: Amount
    reports: int
    cause: Cause
    job: str | None
    event: EventRef | None
    candidates: int
    explanations: tuple[Explanation, ...]
    steps: tuple[Step, ...] = ()
    kind: Kind = "machine"
    worker_removed: bool = False


class UnconfirmedRun(Row, frozen=True):
    """Reports that differed, too briefly or too near other events to be called drift."""

    worker: str
    resource: str
    basis: Basis
    first_seen: datetime
    last_seen: datetime
    peak: Amount
    reports: int


class TimingRow(Row, frozen=True):
    """The flaws of timing that a worker's events have shown."""

    worker: str
    lag_seconds: float
    skew_seconds: float | None
    dropped: dict[str, int]
    unjudged: int


class WithheldRow(Row, frozen=True):
    """Reports that were due and were not made. `ongoing` if none has been made since."""

    worker: str
    reason: str
    first_seen: datetime
    last_seen: datetime
    reports: int
    ongoing: bool


class ReportRow(Row, frozen=True):
    """The scheduler's latest figure beside the ledger's at that moment, and counts for all time."""

    worker: str
    resource: str
    basis: Basis
    at: datetime
    reported: Amount
    ledger: Amount
    reports: int
    unconfirmed: int


class HistoryRow(Row, frozen=True):
    """The two figures at a report, or the ledger's alone where a freeze began or ended."""

    worker: str
    resource: str
    basis: Basis
    at: datetime
    ledger: Amount
    reported: Amount | None
    frozen: bool


class RoundRow(Row, frozen=True):
    """A round that every log partition has folded, and how many machines it found in each state."""

    at: datetime
    round: int
    workers: int
    frozen: int
    corrected: int


class PartitionRow(Row, frozen=True):
    """A cluster partition's known workers, summed. `frozen` is the part of `in_use` that is.

    Only workers that take new jobs have anything `free`.
    """

    partition: str
    accounts: tuple[str, ...] | None
    workers: int
    unknown_workers: int
    frozen_workers: int
    capacity: dict[str, Amount]
    in_use: dict[str, Amount]
    free: dict[str, Amount]
    frozen: dict[str, Amount]
    frozen_capacity: dict[str, Amount]
    state: str = "UP"
    denied_accounts: tuple[str, ...] | None = None


class AccountRow(Row, frozen=True):
    """An account's jobs, and the `capacity` and `free` of the partitions that admit it."""

    account: str | None
    jobs: int
    reserved: dict[str, Amount]
    in_use: dict[str, Amount]
    frozen: dict[str, Amount]
    capacity: dict[str, Amount]
    free: dict[str, Amount]
    parent: str | None = None


class FitRow(Row, frozen=True):
    """Whether a worker could take a request, and if not, every reason."""

    worker: str
    fits: bool
    reason: str | None


class ChangeRow(Row, frozen=True):
    at: datetime
    kind: str
    name: str
    change: str
    detail: str


class CountRow(Row, frozen=True):
    """How many events or samples were stale, skipped, ignored or rejected for one reason."""

    reason: str
    count: int


class Rejected(Row, frozen=True):
    """A record or input line that is not a valid event, kept whole."""

    source: str
    log_partition: int | None
    offset: int
    reason: str
    detail: str
    received_at: datetime
    key: bytes | None
    value: bytes | None
