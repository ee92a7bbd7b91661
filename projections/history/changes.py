"""The history of the topology: each definition that changed something, and what."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final

from resledger.projections.fold.topology import Topology, subject
from resledger.projections.fold.tracker import FactTracker
from resledger.schemas import hosts
from resledger.schemas.amounts import amount
from resledger.schemas.events import (
    Event,
    PartitionDefined,
    ReservationDefined,
    Round,
    TopologyEvent,
    WorkerDeclared,
    WorkerStatus,
)
from resledger.schemas.rows import ChangeRow
from resledger.schemas.times import as_datetime, rfc3339

# Each aspect of a definition is one value, or a set whose members come and go.
Aspects = dict[str, str | frozenset[str]]

_OPEN: Final = frozenset({"(all)"})


class ChangeLog:
    def __init__(self, since: int, until: int) -> None:
        self.rows: list[ChangeRow] = []
        self._period = range(since, until)
        self._topology = Topology()
        self._workers: dict[int, FactTracker] = defaultdict(FactTracker)
        self._present: dict[tuple[str, str], Aspects] = {}

    def apply(self, partition: int, offset: int, event: Event) -> None:
        facts = self._workers[partition]
        if isinstance(event, TopologyEvent):
            if not self._topology.apply(offset, event):
                self._compare(event.at, subject(event), _definition(event))
        elif isinstance(event, Round):
            facts.forget_removed(event.at)
        elif not facts.apply(offset, event) and isinstance(event, WorkerDeclared | WorkerStatus):
            worker, aspects = facts.workers[event.worker], None
            if worker.declared and worker.status != "REMOVED":
                aspects = _devices(worker.devices.items())
                aspects |= {name: amount(name, size) for name, size in worker.capacity.items()}
            self._compare(event.at, ("worker", event.worker), aspects)

    def _compare(self, at: int, key: tuple[str, str], new: Aspects | None) -> None:
        old = self._present.pop(key, None)
        if new is not None:
            self._present[key] = new
        if old != new and at in self._period:
            change = "added" if old is None else "removed" if new is None else "changed"
            detail = "; ".join(_differences(old or {}, new or {}))
            self.rows.append(ChangeRow(as_datetime(at), *key, change, detail))


def _definition(event: TopologyEvent) -> Aspects | None:
    if isinstance(event, PartitionDefined):
        return {"workers": frozenset(event.workers), "accounts": frozenset(event.accounts or _OPEN)}
    if isinstance(event, ReservationDefined):
        return {
            "workers": frozenset(event.workers),
            "accounts": frozenset(event.accounts),
            "start": rfc3339(event.start),
            "end": rfc3339(event.end),
            **({"devices": _OPEN} if event.devices is None else _devices(event.devices.items())),
        }
    return None


def _devices(devices: Iterable[tuple[str, tuple[str, ...]]]) -> Aspects:
    return {f"{resource} devices": frozenset(ids) for resource, ids in devices}


def _differences(old: Aspects, new: Aspects) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name), new.get(name)
        if before == after:
            continue
        if isinstance(before, str) or isinstance(after, str):
            yield (
                f"{name} {after}" if not old else f"{name} {before or 'none'} -> {after or 'none'}"
            )
            continue
        had, has = before or frozenset(), after or frozenset()
        moves = ("+", has - had), ("-", had - has)
        yield " ".join([name, *(sign + _listed(name, some) for sign, some in moves if some)])


def _listed(aspect: str, members: frozenset[str]) -> str:
    return hosts.collect(members) if aspect == "workers" else ",".join(sorted(members))
