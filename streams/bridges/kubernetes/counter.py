"""One ResourceQuota as a counter: the pods that it should count, and when to report its figure.

A figure that agrees is always reported. One that differs is reported only if timing cannot explain
it (`lag`) and a direct read of the quota and its pods shows the same difference, which rules out
a watch that has fallen behind. Otherwise the log is told that the report was withheld.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Final

from resledger.projections.fold.facts import NEVER
from resledger.schemas.events import Amounts, Event, ListedJob, PoolReported, ReportWithheld
from resledger.schemas.times import SECOND, Micros
from resledger.streams.bridges.kubernetes.lag import Lag
from resledger.streams.bridges.kubernetes.objects import Quota
from resledger.streams.bridges.kubernetes.pods import Pod
from resledger.streams.bridges.kubernetes.quantities import MOST, Millis, exactly, millis, total
from resledger.streams.bridges.kubernetes.quotas import Evaluator
from resledger.streams.bridges.told import ToldWorker

_LAGGING: Final = "the quota controller may not have caught up"
_UNCONFIRMED: Final = "a direct read has not confirmed the difference"


@dataclass
class Policy:
    """What all of a cluster's counters go by."""

    report_every: float
    lag: float
    # Extended resources that a DeviceClass provides. Quotas charge ResourceClaims for them too.
    claimed: Collection[str] = field(default_factory=set)


def counter_name(quota: Quota) -> str:
    return f"quota/{quota.metadata.namespace}/{quota.metadata.name}"


def job_of(pod: Pod, worker: ToldWorker, amounts: Amounts, start: Micros) -> ListedJob:
    """`start` is for a pod that the worker does not hold yet."""
    held = worker.jobs.get(pod.uid)
    started_at = held.started_at if held else start
    return ListedJob(
        pod.uid, amounts, started_at, pod.namespace, qos=pod.qos or None, alias=pod.alias
    )


class Counter:
    def __init__(self, quota: Quota, told: ToldWorker, policy: Policy) -> None:
        self.quota = quota
        self.evaluator = Evaluator(quota.spec)
        self._told, self._policy = told, policy
        self._every = round(policy.report_every * SECOND)
        self._lag = Lag(policy.lag)
        self._charges: dict[str, Millis] = {}
        self._sum: Millis = {}
        self._needs_read = False
        self._confirmed: Millis = {}
        self._reported: Millis = {}
        self._reported_at = self._withheld_at = self._read_at = NEVER

    def begin(self, at: Micros, pods: Iterable[Pod]) -> list[Event]:
        """Bring the log to these, which are all the pods of the namespace."""
        events = self._told.declare(at, exactly(self.evaluator.hard), kind="quota")
        events += self._told.set_status(at, "OK")
        for pod in pods:
            events += self.set_pod(at, pod)
        for uid in self._told.jobs.keys() - self._charges.keys():
            events += self._told.finish(at, uid)
        self._lag.note_gap(at, self.evaluator.hard)
        self._withheld_at = at
        return events

    def set_pod(self, at: Micros, pod: Pod) -> list[Event]:
        if pod.is_overdue(at):
            self._lag.overdue[pod.uid] = self.evaluator.whole_charge(pod)
        charge = self.evaluator.charge(pod, at)
        if not self._recharge(at, pod.uid, charge):
            return []
        if not charge:
            return self._told.finish(at, pod.uid)
        return self._told.hold(at, job_of(pod, self._told, exactly(charge), at))

    def remove_pod(self, at: Micros, uid: str) -> list[Event]:
        self._lag.note(at, self._lag.overdue.pop(uid, {}), {})
        self._recharge(at, uid, {})
        return self._told.finish(at, uid)

    def _recharge(self, at: Micros, uid: str, charge: Millis) -> bool:
        before = self._charges.pop(uid, {})
        if charge:
            self._charges[uid] = charge
        if charge != before:
            self._sum = total(self._sum, charge, {key: -amount for key, amount in before.items()})
            self._lag.note(at, before, charge)
        return charge != before

    def look(self, at: Micros) -> list[Event]:
        """A report, if one is due."""
        self._needs_read = False
        if not (used := self._comparable(self.quota)):
            return self._withhold(at, "status.used has no figure that pods alone decide")
        difference = _difference(used, self._sum)
        stands = self._lag.stands(at, difference)
        if not any(difference.values()):
            self._confirmed = {}
        elif difference != self._confirmed:  # Once confirmed, newer pods do not excuse it.
            self._needs_read = stands
            return self._withhold(at, _UNCONFIRMED if stands else _LAGGING)
        if used == self._reported and at - self._reported_at < self._every:
            return []
        self._reported, self._reported_at = used, at
        return [PoolReported(at, self._told.name, exactly(used), "reserved")]

    def wants_read(self, at: Micros) -> bool:
        return self._needs_read and at - self._read_at >= self._every

    def confirm(self, at: Micros, quota: Quota | None, pods: Iterable[Pod]) -> list[Event]:
        """Take what a direct read gave."""
        self._read_at = at
        if quota is not None and self._needs_read:
            charges = total(*(self.evaluator.charge(pod, at) for pod in pods))
            read = _difference(self._comparable(quota), charges)
            if read == _difference(self._comparable(self.quota), self._sum):
                self._confirmed = read if self._lag.stands(at, read) else {}
        return self.look(at)

    def _comparable(self, quota: Quota) -> Millis:
        return {
            key: amount
            for key, amount in millis(quota.status.used).items()
            if key in self.evaluator.hard
            and 0 <= amount < MOST
            and key.removeprefix("requests.") not in self._policy.claimed
        }

    def _withhold(self, at: Micros, reason: str) -> list[Event]:
        if at - max(self._reported_at, self._withheld_at) < self._every:
            return []
        self._withheld_at = at
        return [ReportWithheld(at, self._told.name, reason)]


def _difference(used: Millis, charged: Millis) -> Millis:
    return {key: amount - charged.get(key, 0) for key, amount in used.items()}
