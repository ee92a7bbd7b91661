"""Who may use each partition and reservation, as sets. The definitions hold only lists."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from resledger.projections.fold.facts import NEVER, Job
from resledger.projections.fold.fixed_point import fixed
from resledger.projections.fold.topology import Definitions
from resledger.schemas.events import Devices, PartitionDefined, ReservationDefined


class Accounts(NamedTuple):
    allowed: frozenset[str] | None  # None is all.
    denied: frozenset[str]
    spared_until: int  # A job that had started by then may stay.

    def admits(self, account: str | None) -> bool:
        return account not in self.denied and (self.allowed is None or account in self.allowed)

    def tolerates(self, job: Job) -> bool:
        return (
            job.account is None or self.admits(job.account) or job.started_at <= self.spared_until
        )


def _spared_until(one: PartitionDefined | ReservationDefined) -> int:
    return one.at if one.spares_running else NEVER - 1


class Reservation(NamedTuple):
    """What one holds of a worker."""

    name: str
    start: int
    end: int
    accounts: Accounts
    whole: bool
    devices: Mapping[str, Mapping[str, int]]  # By resource, each with its place in the definition.
    unnamed: Mapping[str, int] = {}  # Amounts whose devices are not known.
    is_part: bool = False  # A job then runs wholly inside it, or wholly outside.

    def is_overridden(self, account: str | None, wholes: Iterable["Reservation"]) -> bool:
        """By one of those that hold the whole worker, if it overlaps and admits the account."""
        return any(
            one.start < self.end and self.start < one.end and one.accounts.admits(account)
            for one in wholes
        )


class Admission:
    def __init__(self, defined: Definitions) -> None:
        self.restricted = {
            name: Accounts(
                frozenset(one.accounts) if one.accounts else None,
                frozenset(one.denied_accounts or ()),
                _spared_until(one),
            )
            for name, one in defined.partitions.items()
            if one.accounts or one.denied_accounts
        }
        self._oversubscribed = {
            (name, resource)
            for name, one in defined.partitions.items()
            for resource in one.oversubscribed or ()
        }
        self._of_worker = defined.reservations_of
        self._indexed: dict[str, tuple[Reservation, dict[str, Reservation]]] = {}

    def admits(self, partition: str, account: str) -> bool:
        return partition not in self.restricted or self.restricted[partition].admits(account)

    def may_share(self, job: Job, resource: str) -> bool:
        return (job.partition, resource) in self._oversubscribed and not job.double_booked

    def reservations(self, worker: str) -> list[Reservation]:
        """Those that at some time hold all or part of the worker, in order of name."""
        indexed = map(self._index, self._of_worker.get(worker, ()))
        return [parts.get(worker, usual) for usual, parts in indexed]

    def _index(self, one: ReservationDefined) -> tuple[Reservation, dict[str, Reservation]]:
        if (name := one.reservation) not in self._indexed:
            denied = frozenset(one.denied_accounts or ())
            accounts = Accounts(
                None if denied else frozenset(one.accounts), denied, _spared_until(one)
            )
            whole = one.devices is None
            usual = Reservation(name, one.start, one.end, accounts, whole, _places(one.devices))
            parts = {}
            for part in one.parts or ():
                devices = _places(part.devices)
                unnamed = {of: fixed(of, n) for of, n in part.amounts.items() if of not in devices}
                parts[part.worker] = usual._replace(
                    whole=False, devices=devices, unnamed=unnamed, is_part=True
                )
            self._indexed[name] = usual, parts
        return self._indexed[name]


def _places(devices: Devices | None) -> dict[str, dict[str, int]]:
    return {
        resource: {device: place for place, device in enumerate(ids)}
        for resource, ids in (devices or {}).items()
    }


_KNOWN: WeakKeyDictionary[Definitions, Admission] = WeakKeyDictionary()


def admission(defined: Definitions) -> Admission:
    """Made once for each state of the topology, however many shards and queries ask."""
    if defined not in _KNOWN:
        _KNOWN[defined] = Admission(defined)
    return _KNOWN[defined]
