"""What a pod asks for, by Kubernetes' own arithmetic.

Init containers run one at a time, before the others. A sidecar is an init container that then
keeps running. So a pod needs the most that is ever running at once, and its overhead on top:

    init a 3, sidecar s 1, init b 2.5, containers c 1 and d 0.5, overhead 0.25
    a alone is 3;  s + b is 3.5;  s + c + d is 2.5;  so the pod needs 3.5 + 0.25

A figure for the whole pod, in `spec.resources`, replaces its containers'. During a resize in place
there are three sizes: what the spec wants, what the kubelet has allocated, and what the container
has. The greatest counts, leaving out the spec if the kubelet finds it infeasible. Up to 1.36 that
is chosen for each container, and from 1.37 for their sum.
"""

from collections.abc import Callable
from datetime import datetime
from sys import intern
from typing import Final, Literal

from msgspec import Struct

from resledger.schemas.events import Amounts
from resledger.schemas.times import SECOND
from resledger.streams.bridges.kubernetes.objects import (
    Affinity,
    Container,
    ContainerStatus,
    PodObject,
    PodSpec,
    Quantities,
    condition,
)
from resledger.streams.bridges.kubernetes.quantities import (
    ONE,
    Millis,
    greatest,
    millis,
    on_node,
    shared,
    total,
)

Side = Literal["requests", "limits"]
Version = tuple[int, int]

_COMPARES_SUMS: Final = (1, 37)
_NO_STATUS: Final = ContainerStatus("")


class Pod(Struct, frozen=True, gc=False):
    """All that the bridge keeps of one."""

    uid: str
    namespace: str
    alias: str
    node: str
    is_terminal: bool
    reserved: Amounts  # On its node.
    requests: Millis
    limits: Millis
    qos: str
    priority_class: str
    has_deadline: bool
    crosses_namespaces: bool
    bound_at: int
    finished_at: int | None  # When its last container did.
    overdue_at: int | None  # Once it is being deleted: when quotas stop counting it.

    def is_overdue(self, at: int) -> bool:
        return self.overdue_at is not None and at > self.overdue_at


def read_pod(pod: PodObject, version: Version) -> Pod:
    metadata, spec, status = pod.metadata, pod.spec, pod.status
    requests, limits = (_of_containers(pod, side, version) for side in ("requests", "limits"))
    overhead = millis(spec.overhead)
    whole = scheduled = millis(spec.resources.requests)
    if whole and status.resources:  # The scheduler follows a resize of the whole. Quotas do not.
        sizes = {} if _is_infeasible(pod) else whole, millis(status.resources.requests)
        scheduled = greatest(*sizes, millis(status.allocated_resources))
    limits = {**limits, **millis(spec.resources.limits)}
    binding = condition(status.conditions, "PodScheduled")
    bound_at = binding.last_transition_time if binding.status == "True" else None
    ends = [
        _micros(one.state.terminated.finished_at)
        for one in status.container_statuses + status.init_container_statuses
    ]
    grace = metadata.deletion_grace_period_seconds
    return Pod(
        uid=metadata.uid,
        namespace=intern(metadata.namespace),
        alias=f"{metadata.namespace}/{metadata.name}",
        node=intern(spec.node_name),
        is_terminal=status.phase in ("Succeeded", "Failed"),
        reserved=on_node(total({**requests, **scheduled}, overhead, {"pods": ONE})),
        requests=shared(total({**requests, **whole}, overhead)),
        limits=shared(total(limits, {k: n for k, n in overhead.items() if limits.get(k)})),
        qos=intern(status.qos_class),
        priority_class=intern(spec.priority_class_name),
        has_deadline=spec.active_deadline_seconds is not None,
        crosses_namespaces=_crosses_namespaces(spec.affinity),
        bound_at=_micros(bound_at or metadata.creation_timestamp),
        finished_at=max(ends, default=0) or None,
        # The timestamp already includes the grace period, and Kubernetes adds it again.
        overdue_at=None if grace is None else _micros(metadata.deletion_timestamp) + grace * SECOND,
    )


def _micros(moment: datetime | None) -> int:
    return int(moment.timestamp()) * SECOND if moment else 0


def _is_infeasible(pod: PodObject) -> bool:
    return condition(pod.status.conditions, "PodResizePending").reason == "Infeasible"


def _of_containers(pod: PodObject, side: Side, version: Version) -> Millis:
    known = {
        one.name: one for one in pod.status.container_statuses + pod.status.init_container_statuses
    }
    infeasible = _is_infeasible(pod)

    def stated(container: Container) -> Quantities:
        quantities: Quantities = getattr(container.resources, side)
        return quantities

    def wanted(container: Container) -> Quantities:
        return {} if infeasible else stated(container)

    def allocated(container: Container) -> Quantities:
        status = known.get(container.name, _NO_STATUS)
        return status.allocated_resources if side == "requests" else {}

    def actual(container: Container) -> Quantities:
        return getattr(known.get(container.name, _NO_STATUS).resources, side, {})

    def largest(container: Container) -> Millis:
        runs_on = container.restart_policy == "Always" or container in pod.spec.containers
        if not runs_on or known.get(container.name, _NO_STATUS).resources is None:
            return millis(stated(container))
        return greatest(*(millis(size(container)) for size in (wanted, allocated, actual)))

    if version < _COMPARES_SUMS:
        return _peak(pod.spec, largest)
    return greatest(
        _peak(pod.spec, lambda one: millis(wanted(one))),
        _peak(pod.spec, lambda one: millis(allocated(one) or wanted(one))),
        _peak(pod.spec, lambda one: millis(actual(one) or allocated(one) or wanted(one))),
    )


def _peak(spec: PodSpec, size: Callable[[Container], Millis]) -> Millis:
    sidecars: Millis = {}
    moments = []
    for container in spec.init_containers:
        moments.append(total(sidecars, size(container)))
        if container.restart_policy == "Always":
            sidecars = moments[-1]
    return greatest(*moments, total(sidecars, *map(size, spec.containers)))


def _crosses_namespaces(affinity: Affinity) -> bool:
    return any(
        term.namespaces or term.namespace_selector is not None
        for rules in (affinity.pod_affinity, affinity.pod_anti_affinity)
        for term in (
            *rules.required_during_scheduling_ignored_during_execution,
            *(
                one.pod_affinity_term
                for one in rules.preferred_during_scheduling_ignored_during_execution
            ),
        )
    )
