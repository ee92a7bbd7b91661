"""The timeline of the cluster itself: each definition, drain and restart, and what it changed."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Final

from resledger.projections.fold.facts import Worker
from resledger.projections.fold.fixed_point import exact_all
from resledger.projections.fold.topology import Topology, describe_order, subject
from resledger.schemas import hosts
from resledger.schemas.amounts import amount, amounts
from resledger.schemas.batch import EventBatch
from resledger.schemas.events import (
    AccountDefined,
    PartitionDefined,
    ReservationDefined,
    SchedulerStarted,
    TopologyEvent,
    WorkerDeclared,
    WorkersOrdered,
    WorkerStatus,
    is_of_topology,
)
from resledger.schemas.times import duration, rfc3339

# Each aspect of a definition is one value, or a set whose members come and go.
Aspects = dict[str, str | frozenset[str]]

_OPEN: Final = frozenset({"(all)"})
_WORKING: Final = "OK", None
_STATUS_CHANGES: Final = {"OK": "resumed", "CLOSED": "drained", "UNAVAIL": "down"}


class _Changes:
    def __init__(self, of_workers: bool) -> None:
        self._of_workers = of_workers
        self.rows: list[tuple[Any, ...]] = []  # Of the `changes` table.
        self.number = 0  # Of the next one.
        self.characters = 0  # In those rows' details.

    def _add(self, at: int, key: tuple[str, str], change: str, detail: str) -> None:
        worker = key[1] if self._of_workers else None
        self.rows.append((self.number, at, *key, change, detail, worker))
        self.number += 1
        self.characters += len(detail)

    def _compare(
        self, at: int, key: tuple[str, str], old: Aspects | None, new: Aspects | None
    ) -> None:
        if old != new:
            change = "added" if old is None else "removed" if new is None else "changed"
            self._add(at, key, change, "; ".join(_differences(old or {}, new or {})))


class TopologyChanges(_Changes):
    """Whoever folds the topology folds all of it, so these rows are never written."""

    def __init__(self) -> None:
        super().__init__(of_workers=False)
        self._topology = Topology()

    def apply(self, batch: EventBatch) -> None:
        for offset, event in batch.events:
            if is_of_topology(event):
                before = self._topology.latest.get(subject(event))
                if not self._topology.apply(offset, event):
                    self._define(before, event)

    def _define(self, before: TopologyEvent | None, event: TopologyEvent) -> None:
        key = subject(event)
        if isinstance(event, SchedulerStarted):
            if before != event:
                self._add(event.at, key, "restarted" if before else "started", "")
        elif isinstance(event, WorkersOrdered):
            if isinstance(before, WorkersOrdered) and before.workers != event.workers:
                self._add(event.at, key, "changed", describe_order(before.workers, event.workers))
        else:
            self._compare(event.at, key, _definition(before), _definition(event))


class WorkerChanges(_Changes):
    """Of one partition of the log."""

    def __init__(self) -> None:
        super().__init__(of_workers=True)
        self.present: dict[str, Aspects] = {}
        self.statuses: dict[str, tuple[str, str | None]] = {}

    def apply(self, event: WorkerDeclared | WorkerStatus, worker: Worker) -> None:
        """Given the facts as the event left them."""
        key = "worker" if worker.is_machine else worker.kind, event.worker
        before = self.present.pop(event.worker, None)
        if worker.declared and worker.status != "REMOVED":
            is_same = isinstance(event, WorkerStatus)
            self.present[event.worker] = before if before and is_same else _hardware(worker)
        self._compare(event.at, key, before, self.present.get(event.worker))
        status, last = (worker.status, worker.reason), self.statuses.get(event.worker, _WORKING)
        if worker.status == "REMOVED":
            self.statuses.pop(event.worker, None)
        elif worker.status != "RECONCILING" and status != last:  # Every restart brings that one.
            self.statuses[event.worker] = status
            if (worker.status, last[0]) != ("OK", "OK"):
                self._add(event.at, key, _STATUS_CHANGES[worker.status], worker.reason or "")


def _hardware(worker: Worker) -> Aspects:
    return _shared_hardware(tuple(worker.capacity.items()), tuple(worker.devices.items()))


@lru_cache(maxsize=256)  # A cluster's workers come in few sizes.
def _shared_hardware(
    capacity: tuple[tuple[str, int], ...], devices: tuple[tuple[str, tuple[str, ...]], ...]
) -> Aspects:
    sizes = {name: amount(name, size) for name, size in exact_all(dict(capacity)).items()}
    return _devices(devices) | sizes


def _definition(event: TopologyEvent | None) -> Aspects | None:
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
