"""Who may use each partition and reservation, as sets. The definitions hold only lists."""

from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from resledger.projections.fold.topology import Definitions
from resledger.schemas.events import ReservationDefined


class Reservation(NamedTuple):
    name: str
    start: int
    end: int
    accounts: frozenset[str]
    whole: bool  # It holds all of each worker.
    devices: Mapping[str, Mapping[str, int]]  # By resource, each with its place in the definition.


class Admission:
    def __init__(self, defined: Definitions) -> None:
        self._admitted = {
            name: frozenset(one.accounts or ()) for name, one in defined.restricted.items()
        }
        self._of_worker = defined.reservations_of
        self._indexed: dict[str, Reservation] = {}

    def admits(self, partition: str, account: str) -> bool:
        return partition not in self._admitted or account in self._admitted[partition]

    def reservations(self, worker: str) -> list[Reservation]:
        """Those that at some time hold all or part of the worker, in order of name."""
        return [self._index(one) for one in self._of_worker.get(worker, ())]

    def _index(self, one: ReservationDefined) -> Reservation:
        if (name := one.reservation) not in self._indexed:
            devices = {
                resource: {device: place for place, device in enumerate(devices)}
                for resource, devices in (one.devices or {}).items()
            }
            self._indexed[name] = Reservation(
                name, one.start, one.end, frozenset(one.accounts), one.devices is None, devices
            )
        return self._indexed[name]


_KNOWN: WeakKeyDictionary[Definitions, Admission] = WeakKeyDictionary()


def admission(defined: Definitions) -> Admission:
    """Made once for each state of the topology, however many shards and queries ask."""
    if defined not in _KNOWN:
        _KNOWN[defined] = Admission(defined)
    return _KNOWN[defined]
