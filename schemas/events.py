"""Typed events. The `.avsc` files define the wire format and say what each field means.

The annotations carry the contract's ranges and limits. Constructors do not check them:
`from_fields` does, and every way into the ledger passes through it. It also turns an amount such
as 0.25 or "250m" into a `Decimal`, and any whole amount into an `int`.
"""

from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Final, Literal, TypeGuard, get_args

import msgspec
from msgspec import Meta, Struct

from resledger.schemas.amount_fields import MAX_AMOUNT as MAX_AMOUNT
from resledger.schemas.amount_fields import MAX_LONG as MAX_LONG
from resledger.schemas.amount_fields import MIN_LONG as MIN_LONG
from resledger.schemas.amount_fields import is_whole, with_amounts
from resledger.schemas.amount_fields import saturate as saturate
from resledger.schemas.errors import InvalidEvent
from resledger.schemas.times import END_OF_TIME, HOUR, Micros, rfc3339

MAX_NAME_LENGTH: Final = 512
MAX_RESOURCES: Final = 256

Time = Annotated[Micros, Meta(ge=0, le=END_OF_TIME)]
Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
Long = Annotated[int, Meta(ge=MIN_LONG, le=MAX_LONG)]
Whole = Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
Amounts = Annotated[Mapping[Name, Whole | Decimal], Meta(max_length=MAX_RESOURCES)]
Devices = Annotated[dict[Name, tuple[Name, ...]], Meta(max_length=MAX_RESOURCES)]
Status = Literal["OK", "CLOSED", "RECONCILING", "UNAVAIL", "REMOVED"]
Basis = Literal["charged", "reserved", "distinct"]
Kind = Literal["machine", "account", "queue", "quota", "license"]


class _Event(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    at: Time


class WorkerDeclared(_Event, frozen=True, tag="worker_declared"):
    worker: Name
    capacity: Amounts
    devices: Devices | None = None
    kind: Kind = "machine"


class WorkerStatus(_Event, frozen=True, tag="worker_status"):
    worker: Name
    status: Status
    reason: Name | None = None


class JobStarted(_Event, frozen=True, tag="job_started"):
    worker: Name
    job: Name
    reserved: Amounts
    account: Name | None = None
    user: Name | None = None
    partition: Name | None = None
    devices: Devices | None = None
    billed: Amounts | None = None
    suspended: bool = False
    double_booked: bool = False
    qos: Name | None = None
    alias: Name | None = None
    estimated: bool = False


class JobResized(_Event, frozen=True, tag="job_resized"):
    worker: Name
    job: Name
    reserved: Amounts
    devices: Devices | None = None
    billed: Amounts | None = None
    suspended: bool = False
    double_booked: bool = False


class JobFinished(_Event, frozen=True, tag="job_finished"):
    worker: Name
    job: Name


class Suspension(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    start: Time
    end: Time


class JobAccounted(_Event, frozen=True, tag="job_accounted"):
    worker: Name
    job: Name
    start: Time
    end: Time
    reserved: Amounts
    account: Name | None = None
    user: Name | None = None
    partition: Name | None = None
    qos: Name | None = None
    alias: Name | None = None
    suspensions: tuple[Suspension, ...] | None = None
    continued: bool = False


class Rusage(_Event, frozen=True, tag="rusage"):
    worker: Name
    usage: Annotated[Mapping[Name, Mapping[Name, Long | Decimal]], Meta(max_length=MAX_RESOURCES)]


class ListedJob(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    job: Name
    reserved: Amounts
    started_at: Time | None = None
    account: Name | None = None
    user: Name | None = None
    partition: Name | None = None
    devices: Devices | None = None
    billed: Amounts | None = None
    suspended: bool = False
    double_booked: bool = False
    qos: Name | None = None
    alias: Name | None = None
    estimated: bool = False


class Resync(_Event, frozen=True, tag="resync"):
    worker: Name
    complete: bool
    jobs: tuple[ListedJob, ...]


class PoolReported(_Event, frozen=True, tag="pool_reported"):
    worker: Name
    in_use: Annotated[Mapping[Name, Long | Decimal], Meta(max_length=MAX_RESOURCES)]
    basis: Basis = "charged"
    in_order: bool = False


class ReportWithheld(_Event, frozen=True, tag="report_withheld"):
    worker: Name
    reason: Name


class Round(_Event, frozen=True, tag="round"):
    round: Long


class PartitionDefined(_Event, frozen=True, tag="partition_defined"):
    partition: Name
    workers: tuple[Name, ...]
    accounts: tuple[Name, ...] | None = None
    denied_accounts: tuple[Name, ...] | None = None
    state: Name | None = None
    default_seconds: Whole | None = None
    max_seconds: Whole | None = None
    max_amounts: Amounts | None = None
    spares_running: bool = False
    oversubscribed: tuple[Name, ...] | None = None


class PartitionRemoved(_Event, frozen=True, tag="partition_removed"):
    partition: Name


class ReservedPart(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    worker: Name
    amounts: Amounts
    devices: Devices | None = None


class ReservationDefined(_Event, frozen=True, tag="reservation_defined"):
    reservation: Name
    workers: tuple[Name, ...]
    accounts: tuple[Name, ...]
    start: Time
    end: Time
    devices: Devices | None = None
    denied_accounts: tuple[Name, ...] | None = None
    parts: tuple[ReservedPart, ...] | None = None
    spares_running: bool = False


class ReservationRemoved(_Event, frozen=True, tag="reservation_removed"):
    reservation: Name


class AccountDefined(_Event, frozen=True, tag="account_defined"):
    account: Name
    parent: Name | None = None


class SchedulerStarted(_Event, frozen=True, tag="scheduler_started"):
    pass


class AccountingRead(_Event, frozen=True, tag="accounting_read"):
    pass


class WorkersOrdered(_Event, frozen=True, tag="workers_ordered"):
    workers: tuple[Name, ...]


WorkerEvent = (
    WorkerDeclared
    | WorkerStatus
    | JobStarted
    | JobResized
    | JobFinished
    | Rusage
    | Resync
    | PoolReported
    | JobAccounted
    | ReportWithheld
)
TopologyEvent = (
    PartitionDefined
    | PartitionRemoved
    | ReservationDefined
    | ReservationRemoved
    | AccountDefined
    | SchedulerStarted
    | WorkersOrdered
    | AccountingRead
)
Event = WorkerEvent | Round | TopologyEvent

EVENT_TYPES: Final[Mapping[str, type[Event]]] = {
    kind.__struct_config__.tag: kind for kind in get_args(Event)
}
TYPE_NAMES: Final[Mapping[type[Event], str]] = {kind: name for name, kind in EVENT_TYPES.items()}
_OF_WORKERS: Final = frozenset(get_args(WorkerEvent))
_OF_TOPOLOGY: Final = frozenset(get_args(TopologyEvent))


def is_of_worker(event: Event) -> TypeGuard[WorkerEvent]:
    """`isinstance` would ask each Struct's metaclass in turn, at ten times the cost."""
    return type(event) in _OF_WORKERS


def is_of_topology(event: Event) -> TypeGuard[TopologyEvent]:
    return type(event) in _OF_TOPOLOGY


def plain_fields(event: Event) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = msgspec.to_builtins(event, builtin_types=(Decimal,))
    except (TypeError, UnicodeError) as error:
        raise InvalidEvent(f"{TYPE_NAMES[type(event)]}: {error}") from None
    return fields


def from_fields(kind: type[Event], fields: Any) -> Event:
    """Build an event from plain values, checking each against its range."""
    return checked(kind, fields if is_whole(fields) else with_amounts(fields))


def checked(kind: type[Event], fields: Any) -> Event:
    """The same, where each amount is an int or has been read."""
    try:
        event: Event = msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidEvent(f"{TYPE_NAMES[kind]}: {error}".replace("`$.", "`")) from None
    return event


def validated(event: Event) -> Event:
    """Check an event that came from its constructor."""
    return from_fields(type(event), plain_fields(event))


def check_date(event: Event, appended_at: int) -> None:
    """Refuse an event from the future, which would make all later ones look stale."""
    if event.at > appended_at + HOUR:
        raise InvalidEvent(
            f"`at` is {rfc3339(event.at)}, over an hour ahead of {rfc3339(appended_at)}: "
            "check the sender's clock and time zone",
            "future",
        )
