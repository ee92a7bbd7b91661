"""The answers to questions about a period. A label that was not asked for is left unset."""

from datetime import datetime
from typing import Literal

from msgspec import UNSET, UnsetType

from resledger.schemas.amounts import Amount
from resledger.schemas.events import Basis, Status
from resledger.schemas.rows import Row

Label = str | UnsetType | None


class UsageRow(Row, frozen=True, kw_only=True):
    """Resource-seconds. `estimated_seconds` is the part of those reserved that awaits a record."""

    bucket: datetime | UnsetType = UNSET
    account: Label = UNSET
    parent: Label = UNSET
    user: Label = UNSET
    partition: Label = UNSET
    qos: Label = UNSET
    worker: Label = UNSET
    reserved_seconds: dict[str, Amount]
    charged_seconds: dict[str, Amount]
    estimated_seconds: dict[str, Amount]
    cost: Amount | UnsetType = UNSET
    charged_cost: Amount | UnsetType = UNSET


class UtilizationRow(Row, frozen=True, kw_only=True):
    """Resource-seconds that were allocated, idle, drained or down, and their share of all."""

    bucket: datetime | UnsetType = UNSET
    partition: Label = UNSET
    worker: Label = UNSET
    state: str
    reason: str | None
    seconds: dict[str, Amount]
    share: dict[str, float]


class EfficiencyRow(Row, frozen=True, kw_only=True):
    """Resource-seconds of runs that had samples, and apart from those, of runs that had none."""

    job: Label = UNSET
    alias: Label = UNSET
    account: Label = UNSET
    user: Label = UNSET
    partition: Label = UNSET
    qos: Label = UNSET
    worker: Label = UNSET
    resource: str
    reserved_seconds: Amount
    used_seconds: Amount
    peak_seconds: Amount
    unmeasured_seconds: Amount
    used_share: float | None
    peak_share: float | None


class RunRow(Row, frozen=True):
    """A billed stretch of a job on a worker. `source` is events, estimate or record."""

    worker: str
    job: str
    alias: str | None
    account: str | None
    user: str | None
    partition: str | None
    qos: str | None
    started_at: datetime
    ended_at: datetime | None
    source: str
    reserved: dict[str, Amount]
    peak: dict[str, Amount]
    devices: dict[str, tuple[str, ...]]


class StatusRow(Row, frozen=True):
    """A time in which a worker's status and capacity stayed the same."""

    worker: str
    started_at: datetime
    ended_at: datetime | None
    status: Status
    frozen: bool
    reason: str | None


class FigureRow(Row, frozen=True):
    """Some successive reports, or a level's stretch. Draw no line to a row that is `after_gap`."""

    resource: str
    basis: Literal[Basis, "usage_reserved", "usage_charged"]
    first_at: datetime
    last_at: datetime
    reports: int
    after_gap: bool
    frozen: bool
    ledger_min: Amount
    ledger_max: Amount
    reported_min: Amount | None
    reported_max: Amount | None
    difference_min: Amount | None
    difference_max: Amount | None


class NameRow(Row, frozen=True):
    name: str


class DigestRow(Row, frozen=True):
    table: str
    worker: str
    rows: int
    digest: str
