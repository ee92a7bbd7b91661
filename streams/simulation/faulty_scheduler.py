"""A scheduler that counts by deltas, as real ones do, with faults that can be switched on.

It shares no code with the ledger's fold, so its reports are independent evidence.
It expects the simulator's events: in order, and each once.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple, cast

from resledger.schemas.amount_fields import saturate
from resledger.schemas.amounts import Amount
from resledger.schemas.events import (
    MAX_AMOUNT,
    Event,
    JobFinished,
    JobResized,
    JobStarted,
    PoolReported,
    Resync,
    Round,
    Rusage,
    WorkerEvent,
    WorkerStatus,
    is_of_worker,
)
from resledger.schemas.rows import Cause
from resledger.schemas.times import Micros

# Asked at each chance to commit a fault on a worker. A missing guard is asked once per freeze.
Misbehave = Callable[[Cause, str], bool]

FAULTS = (
    *("tick-while-frozen", "charge-while-frozen", "reset-while-frozen", "sentinel-charged"),
    *("usage-reset-by-resync", "missed-charge", "double-charge", "missed-release"),
    *("double-release", "awaiting-rebuild"),
)
_GUARDS: tuple[Cause, ...] = ("tick-while-frozen", "charge-while-frozen", "reset-while-frozen")


class InjectedFault(NamedTuple):
    cause: Cause
    worker: str
    job: str | None
    event: Event


@dataclass
class _JobEntry:
    reserved: dict[str, int]
    usage: dict[str, int] = field(default_factory=dict)

    def charge_for(self, resource: str) -> int:
        return max(self.reserved.get(resource, 0), self.usage.get(resource, 0))

    def charge(self) -> dict[str, int]:
        return {one: n for one in self.reserved | self.usage if (n := self.charge_for(one))}

    def is_over(self) -> bool:
        return any(used > self.reserved.get(one, 0) for one, used in self.usage.items())


@dataclass
class _Counters:
    name: str
    accounts: dict[str, _JobEntry] = field(default_factory=dict)
    res_in_use: Counter[str] = field(default_factory=lambda: Counter(cpu=0, mem=0))
    frozen: bool = False
    unguarded: set[Cause] = field(default_factory=set)
    earlier: list[dict[str, int]] = field(default_factory=list)  # Figures since the last report.


class DeltaScheduler:
    """With `lag`, a report shows some figure since the last report instead of the present one."""

    def __init__(self, misbehave: Misbehave | None = None, lag: Random | None = None) -> None:
        self.injected: list[InjectedFault] = []
        self._misbehave = misbehave or (lambda cause, worker: False)
        self._lag = lag
        self._workers: dict[str, _Counters] = {}

    def report_on(self, events: Iterable[Event], every: int) -> Iterator[Event]:
        """Pass the events through, with a report on every worker each `every` microseconds."""
        due = latest = None
        for event in events:
            due = event.at + every if due is None else due
            if latest is not None and event.at >= due:
                yield from self.reports(Micros(latest + 1))
                due += (event.at - due) // every * every + every
            self.observe(event)
            latest = event.at
            yield event
        if latest is not None:
            yield from self.reports(Micros(latest + 1))

    def reports(self, at: Micros) -> Iterator[PoolReported]:
        for worker in self._workers.values():
            figures = dict(worker.res_in_use)
            if self._lag and worker.earlier:
                figures = self._lag.choice(worker.earlier)
            worker.earlier.clear()
            yield PoolReported(at, worker.name, {k: saturate(v) for k, v in figures.items()})

    def observe(self, event: Event) -> None:
        if type(event) is Round:
            for worker in self._workers.values():
                self._round(worker, event)
        elif is_of_worker(event):
            if event.worker not in self._workers:
                self._workers[event.worker] = _Counters(event.worker)
            worker = self._workers[event.worker]
            if self._lag:
                worker.earlier.append(dict(worker.res_in_use))
            self._handle(worker, event)

    def _handle(self, worker: _Counters, event: WorkerEvent) -> None:
        match event:
            case WorkerStatus():
                self._status(worker, event)
            case JobStarted():
                account = worker.accounts[event.job] = _JobEntry(_whole(event.reserved))
                self._book(worker, event, account, 1, "missed-charge", "double-charge")
            case JobFinished() if event.job in worker.accounts:
                account = worker.accounts.pop(event.job)
                self._book(worker, event, account, -1, "missed-release", "double-release")
            case JobResized() if event.job in worker.accounts:
                before = _sum(worker)
                worker.accounts[event.job].reserved = _whole(event.reserved)
                _move_unless_frozen(worker, before)
            case Rusage():
                self._tick(worker, event)
            case Resync():
                self._resync(worker, event)

    def _status(self, worker: _Counters, event: WorkerStatus) -> None:
        was_frozen, worker.frozen = worker.frozen, event.status in ("RECONCILING", "UNAVAIL")
        if worker.frozen and not was_frozen:
            worker.unguarded = {guard for guard in _GUARDS if self._misbehave(guard, worker.name)}
        elif was_frozen and not worker.frozen:
            worker.unguarded = set()
            if worker.res_in_use == _sum(worker) or not self._errs(
                "awaiting-rebuild", worker, event
            ):
                _set(worker, _sum(worker))

    def _round(self, worker: _Counters, event: Round) -> None:
        if not worker.frozen:
            _set(worker, _sum(worker))
        elif "reset-while-frozen" in worker.unguarded and any(worker.res_in_use.values()):
            self.injected.append(InjectedFault("reset-while-frozen", worker.name, None, event))
            _set(worker, Counter())

    def _book(
        self,
        worker: _Counters,
        event: JobStarted | JobFinished,
        account: _JobEntry,
        sign: int,
        missed: Cause,
        doubled: Cause,
    ) -> None:
        if worker.frozen:
            if "charge-while-frozen" not in worker.unguarded:
                return
            self.injected.append(
                InjectedFault("charge-while-frozen", worker.name, event.job, event)
            )
        elif self._errs(missed, worker, event, event.job):
            return
        elif self._errs(doubled, worker, event, event.job):
            sign *= 2
        worker.res_in_use.update({name: sign * amount for name, amount in account.charge().items()})

    def _tick(self, worker: _Counters, event: Rusage) -> None:
        if worker.frozen and "tick-while-frozen" not in worker.unguarded:
            return
        for resource, samples in event.usage.items():
            for job, sample in _whole(samples).items():
                if (account := worker.accounts.get(job)) is None:
                    continue
                if not 0 <= sample <= MAX_AMOUNT:
                    if not worker.frozen and self._errs("sentinel-charged", worker, event, job):
                        worker.res_in_use[resource] += sample
                    continue
                before = account.charge_for(resource)
                account.usage[resource] = sample
                growth = account.charge_for(resource) - before
                worker.res_in_use[resource] += growth
                if growth and worker.frozen:
                    self.injected.append(
                        InjectedFault("tick-while-frozen", worker.name, job, event)
                    )

    def _resync(self, worker: _Counters, event: Resync) -> None:
        before, old = _sum(worker), worker.accounts
        over = [job for job, one in old.items() if one.is_over()]
        over = [listed.job for listed in event.jobs if listed.job in over]
        # The founding incident: a push replaces each account with a fresh one.
        forget = "tick-while-frozen" in worker.unguarded
        if over and (forget or not worker.frozen):
            forget = forget or self._misbehave("usage-reset-by-resync", worker.name)
            if forget:
                only = None if over[1:] else over[0]
                self.injected.append(
                    InjectedFault("usage-reset-by-resync", worker.name, only, event)
                )
        worker.accounts = {} if event.complete else dict(old)
        for listed in event.jobs:
            usage = {} if forget or listed.job not in old else old[listed.job].usage
            worker.accounts[listed.job] = _JobEntry(_whole(listed.reserved), usage)
        _move_unless_frozen(worker, before)

    def _errs(self, cause: Cause, worker: _Counters, event: Event, job: str | None = None) -> bool:
        if erring := self._misbehave(cause, worker.name):
            self.injected.append(InjectedFault(cause, worker.name, job, event))
        return erring


def _whole(amounts: Mapping[str, Amount]) -> dict[str, int]:
    """The simulated cluster has no fractions."""
    return cast("dict[str, int]", amounts)


def _sum(worker: _Counters) -> Counter[str]:
    charges: dict[str, int] = {}
    for account in worker.accounts.values():
        for resource, amount in account.charge().items():
            charges[resource] = charges.get(resource, 0) + amount
    return Counter(charges)


def _set(worker: _Counters, figures: Counter[str]) -> None:
    worker.res_in_use = Counter({**dict.fromkeys(worker.res_in_use, 0), **figures})


def _move_unless_frozen(worker: _Counters, charges_before: Counter[str]) -> None:
    if not worker.frozen:
        worker.res_in_use.update(_sum(worker))
        worker.res_in_use.subtract(charges_before)
