"""From Kubernetes' objects to events. It does no I/O and reads no clock.

A node is a worker, and a ResourceQuota is a counter. A pod is a job on its node from its binding
until it ends or goes, and also a job on each quota that counts it, from its creation.

What a watch shows is dated as it arrives, so one clock orders the log. A list shows what happened
while nobody watched. On nodes, which are billed, that is dated by the pod's own times, within the
gap. A pod that left no trace ends when the gap began, so that no gap is billed on a guess.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Final

from resledger.schemas.events import MAX_NAME_LENGTH, Event, Status
from resledger.schemas.times import SECOND, Micros
from resledger.streams.bridges.kubernetes.contact import NO_CONTACT
from resledger.streams.bridges.kubernetes.counter import Counter, Policy, counter_name, job_of
from resledger.streams.bridges.kubernetes.objects import Node, Quota, condition
from resledger.streams.bridges.kubernetes.pods import Pod
from resledger.streams.bridges.kubernetes.quantities import millis, on_node
from resledger.streams.bridges.kubernetes.quotas import Evaluator
from resledger.streams.bridges.told import Told

_NEVER_WATCHED: Final = Micros(0)
# A pod bound this long before a gap may be unseen, since a dead watch takes a while to time out.
# An older one has been seen, and only its node's clock could say that it ended later than it did.
_UNSEEN: Final = 90 * SECOND


class Cluster:
    def __init__(self, told: Told, policy: Policy, watched_until: int = _NEVER_WATCHED) -> None:
        self.policy = policy
        self._told = told
        self._gap_since: Micros | None = Micros(watched_until)  # None while watching.
        self._nodes: set[str] = set()
        self._pods: dict[str, Pod] = {}
        self._counters: defaultdict[str, dict[str, Counter]] = defaultdict(dict)  # By namespace.
        self._nodeless: set[str] = set()  # Pods that are bound to a node which does not exist.
        self._leaving: set[str] = set()  # Pods that are being deleted, and are not yet overdue.

    def relist(
        self, at: Micros, nodes: Collection[Node], quotas: Iterable[Quota], pods: Collection[Pod]
    ) -> list[Event]:
        """These are all that exist."""
        since, self._gap_since = at if self._gap_since is None else self._gap_since, None
        known = list(self._told.workers)
        self._nodes = {node.metadata.name for node in nodes}
        self._pods = {pod.uid: pod for pod in pods}
        self._leaving = {pod.uid for pod in pods if pod.overdue_at is not None}
        self._nodeless.clear()
        self._counters.clear()
        counted = {counter_name(one): one for one in quotas if Evaluator(one.spec).hard}

        events = self._catch_up(since, at, counted)
        for node in nodes:
            events += self._describe(at, node)
        by_namespace = defaultdict(list)
        for pod in pods:
            by_namespace[pod.namespace].append(pod)
        for quota in counted.values():
            events += self._count(at, quota, by_namespace[quota.metadata.namespace])
        for name in known:
            if name in self._told.workers:
                events += self._told.workers[name].resync(at)
        return events

    def _catch_up(self, since: Micros, at: Micros, counters: Collection[str]) -> list[Event]:
        """What became of the nodes' jobs in a gap, in the order of time."""

        def in_gap(moment: int) -> Micros:
            return Micros(min(max(moment, since + 1), at))

        events: list[Event] = []
        for name, worker in list(self._told.workers.items()):
            if name in self._nodes:
                for uid in worker.jobs.keys() - self._pods.keys():
                    events += worker.finish(since, uid)
            elif name not in counters:
                events += self._told.remove(since, name)
        for pod in self._pods.values():
            if not pod.is_terminal:
                events += self._place(at, pod, in_gap(pod.bound_at))
            elif pod.node in self._nodes:
                worker = self._told.worker(pod.node)
                if (pod.finished_at or 0) > since and pod.bound_at > since - _UNSEEN:
                    events += self._place(at, pod, in_gap(pod.bound_at))
                events += worker.finish(in_gap(pod.finished_at or since), pod.uid)
        return sorted(events, key=lambda event: event.at)

    def lose_contact(self, at: Micros) -> list[Event]:
        if self._gap_since is None:
            self._gap_since = at
        self._counters.clear()
        return [
            event
            for worker in self._told.workers.values()
            for event in worker.set_status(self._gap_since, "RECONCILING", NO_CONTACT)
        ]

    def repeat(self, at: Micros) -> list[Event]:
        """Everything again, which bounds the harm of a lost event."""
        events: list[Event] = []
        for worker in self._told.workers.values() if self._gap_since is None else ():
            declared, status = worker.declared, worker.status
            worker.forget_level()
            if declared and status:
                events += worker.declare(at, *declared) + worker.set_status(at, *status)
            events += worker.resync(at)
        return events

    def set_node(self, at: Micros, node: Node) -> list[Event]:
        events = self._describe(at, node)
        if node.metadata.name not in self._nodes:
            self._nodes.add(node.metadata.name)
            for pod in [self._pods[uid] for uid in self._nodeless]:
                events += self._place(at, pod, at)
        return events

    def remove_node(self, at: Micros, node: Node) -> list[Event]:
        self._nodes.discard(node.metadata.name)
        self._nodeless.update(self._told.worker(node.metadata.name).jobs)
        return self._told.remove(at, node.metadata.name)

    def _describe(self, at: Micros, node: Node) -> list[Event]:
        worker = self._told.worker(node.metadata.name)
        declared = worker.declare(at, on_node(millis(node.status.allocatable)))
        return declared + worker.set_status(at, *_status(node))

    def set_pod(self, at: Micros, pod: Pod) -> list[Event]:
        if self._pods.get(pod.uid) == pod:
            return []
        self._pods[pod.uid] = pod
        if pod.overdue_at is not None:
            self._leaving.add(pod.uid)
        events = self._unplace(at, pod) if pod.is_terminal else self._place(at, pod, at)
        return events + self._charge(at, pod)

    def remove_pod(self, at: Micros, pod: Pod) -> list[Event]:
        self._pods.pop(pod.uid, None)
        self._leaving.discard(pod.uid)
        events = self._unplace(at, pod)
        for counter in self._counters_in(pod.namespace):
            events += counter.remove_pod(at, pod.uid)
        return events

    def _place(self, at: Micros, pod: Pod, start: Micros) -> list[Event]:
        if pod.node not in self._nodes:
            self._nodeless.update([pod.uid] if pod.node else [])
            return []
        self._nodeless.discard(pod.uid)
        worker = self._told.worker(pod.node)
        return worker.hold(at, job_of(pod, worker, pod.reserved, start))

    def _unplace(self, at: Micros, pod: Pod) -> list[Event]:
        self._nodeless.discard(pod.uid)
        return self._told.worker(pod.node).finish(at, pod.uid) if pod.node in self._nodes else []

    def _charge(self, at: Micros, pod: Pod) -> list[Event]:
        return [event for one in self._counters_in(pod.namespace) for event in one.set_pod(at, pod)]

    def _counters_in(self, namespace: str) -> Iterable[Counter]:
        return self._counters.get(namespace, {}).values()

    def set_quota(self, at: Micros, quota: Quota) -> list[Event]:
        namespace = quota.metadata.namespace
        counter = self._counters[namespace].get(quota.metadata.name)
        if counter is not None and counter.evaluator.spec == quota.spec:
            counter.quota = quota
            return []
        if not Evaluator(quota.spec).hard:
            return self.remove_quota(at, quota)
        return self._count(at, quota, (p for p in self._pods.values() if p.namespace == namespace))

    def remove_quota(self, at: Micros, quota: Quota) -> list[Event]:
        namespace = quota.metadata.namespace
        counter = self._counters[namespace].pop(quota.metadata.name, None)
        if not self._counters[namespace]:
            del self._counters[namespace]
        return self._told.remove(at, counter_name(quota)) if counter else []

    def _count(self, at: Micros, quota: Quota, pods: Iterable[Pod]) -> list[Event]:
        counter = Counter(quota, self._told.worker(counter_name(quota)), self.policy)
        self._counters[quota.metadata.namespace][quota.metadata.name] = counter
        return counter.begin(at, pods)

    def counters(self) -> list[Counter]:
        return [counter for some in self._counters.values() for counter in some.values()]

    def look(self, at: Micros) -> list[Event]:
        """What the passing of time brings, which is mostly reports. Call it about once a second."""
        events: list[Event] = []
        for pod in [self._pods[uid] for uid in self._leaving]:
            if pod.is_overdue(at):
                self._leaving.remove(pod.uid)
                events += self._charge(at, pod)
        return events + [event for counter in self.counters() for event in counter.look(at)]


def _status(node: Node) -> tuple[Status, str | None]:
    ready = condition(node.status.conditions, "Ready")
    if ready.status == "True":
        return ("CLOSED", "cordoned") if node.spec.unschedulable else ("OK", None)
    reason = ready.reason[:MAX_NAME_LENGTH] or "not Ready"
    return "UNAVAIL" if ready.status == "False" else "RECONCILING", reason
