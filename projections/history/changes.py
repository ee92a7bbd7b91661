"""The timeline of the cluster itself: each definition, drain and restart, and what it changed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final

from resledger.projections.fold.facts import Worker
from resledger.projections.fold.fixed_point import exact_all
from resledger.projections.fold.topology import Topology, describe_order, subject
from resledger.projections.fold.tracker import FactTracker
from resledger.schemas import hosts
from resledger.schemas.amounts import amount, amounts
from resledger.schemas.events import (
    AccountDefined,
    Event,
    PartitionDefined,
    ReservationDefined,
    Round,
    SchedulerStarted,
    TopologyEvent,
    WorkerDeclared,
    WorkersOrdered,
    WorkerStatus,
)
from resledger.schemas.rows import ChangeRow
from resledger.schemas.times import as_datetime, duration, rfc3339

# Each aspect of a definition is one value, or a set whose members come and go.
Aspects = dict[str, str | frozenset[str]]

_OPEN: Final = frozenset({"(all)"})
_WORKING: Final = "OK", None
_STATUS_CHANGES: Final = {"OK": "resumed", "CLOSED": "drained", "UNAVAIL": "down"}


class ChangeLog:
    def __init__(self, since: int, until: int) -> None:
        self.rows: list[ChangeRow] = []
        self._period = range(since, until)
        self._topology = Topology()
        self._workers: dict[int, FactTracker] = defaultdict(FactTracker)
        self._present: dict[tuple[str, str], Aspects] = {}
        self._statuses: dict[str, tuple[str, str | None]] = {}

    def apply(self, partition: int, offset: int, event: Event) -> None:
        facts = self._workers[partition]
        if isinstance(event, TopologyEvent):
            before = self._topology.latest.get(subject(event))
            if not self._topology.apply(offset, event):
                self._define(before, event)
        elif isinstance(event, Round):
            facts.forget_removed(event.at)
        elif not facts.apply(offset, event) and isinstance(event, WorkerDeclared | WorkerStatus):
            self._update(event, facts.workers[event.worker])

    def _define(self, before: TopologyEvent | None, event: TopologyEvent) -> None:
        key = subject(event)
        if isinstance(event, SchedulerStarted):
            if before != event:
                self._add(event.at, key, "restarted" if before else "started", "")
        elif isinstance(event, WorkersOrdered):
            if isinstance(before, WorkersOrdered) and before.workers != event.workers:
                self._add(event.at, key, "changed", describe_order(before.workers, event.workers))
        else:
            self._compare(event.at, key, _definition(event))

    def _update(self, event: WorkerDeclared | WorkerStatus, worker: Worker) -> None:
        key, aspects = ("worker", event.worker), None
        if worker.declared and worker.status != "REMOVED":
            aspects = _devices(worker.devices.items())
            aspects |= {
                name: amount(name, size) for name, size in exact_all(worker.capacity).items()
            }
        self._compare(event.at, key, aspects)
        status, last = (worker.status, worker.reason), self._statuses.get(event.worker, _WORKING)
        if worker.status == "REMOVED":
            self._statuses.pop(event.worker, None)
        elif worker.status != "RECONCILING" and status != last:  # Every restart brings that one.
            self._statuses[event.worker] = status
            if (worker.status, last[0]) != ("OK", "OK"):
                self._add(event.at, key, _STATUS_CHANGES[worker.status], worker.reason or "")

    def _add(self, at: int, key: tuple[str, str], change: str, detail: str) -> None:
        if at in self._period:
            self.rows.append(ChangeRow(as_datetime(at), *key, change, detail))

    def _compare(self, at: int, key: tuple[str, str], new: Aspects | None) -> None:
        old = self._present.pop(key, None)
        if new is not None:
            self._present[key] = new
        if old != new:
            change = "added" if old is None else "removed" if new is None else "changed"
            self._add(at, key, change, "; ".join(_differences(old or {}, new or {})))


def _definition(event: TopologyEvent) -> Aspects | None:
    if isinstance(event, AccountDefined):
        return {"parent": event.parent} if event.parent else {}
    if not isinstance(event, PartitionDefined | ReservationDefined):
        return None
    aspects: Aspects = {"workers": frozenset(event.workers)}
    if event.denied_accounts:
        aspects["denied accounts"] = frozenset(event.denied_accounts)
    if isinstance(event, PartitionDefined):
        limits = {"default time": event.default_seconds, "max time": event.max_seconds}
        aspects |= {name: duration(n) for name, n in limits.items() if n}
        aspects |= {"state": event.state} if event.state else {}
        return aspects | {"accounts": frozenset(event.accounts or _OPEN)}
    aspects |= {"start": rfc3339(event.start), "end": rfc3339(event.end)}
    # Not a part's devices, which Slurm forgets for a while at each restart.
    aspects |= {f"on {part.worker}": amounts(part.amounts) for part in event.parts or ()}
    if event.devices is not None or not event.parts:
        aspects |= {"devices": _OPEN} if event.devices is None else _devices(event.devices.items())
    return aspects | {"accounts": frozenset(event.accounts)}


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
