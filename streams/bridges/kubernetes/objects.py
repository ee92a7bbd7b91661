"""The fields that the bridge reads of Kubernetes' objects. Decoding skips all the others."""

from datetime import datetime
from typing import Any, Generic, TypeVar

from msgspec import Struct

T = TypeVar("T")
Quantities = dict[str, str]


class _Object(Struct, frozen=True, gc=False, rename="camel"):
    pass


class Metadata(_Object, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None


class Condition(_Object, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    last_transition_time: datetime | None = None


class Resources(_Object, frozen=True):
    requests: Quantities = {}
    limits: Quantities = {}


class Container(_Object, frozen=True):
    name: str
    resources: Resources = Resources()
    restart_policy: str = ""


class AffinityTerm(_Object, frozen=True):
    namespaces: tuple[str, ...] = ()
    namespace_selector: dict[str, Any] | None = None


class WeightedTerm(_Object, frozen=True):
    pod_affinity_term: AffinityTerm


class PodAffinity(_Object, frozen=True):
    required_during_scheduling_ignored_during_execution: tuple[AffinityTerm, ...] = ()
    preferred_during_scheduling_ignored_during_execution: tuple[WeightedTerm, ...] = ()


class Affinity(_Object, frozen=True):
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class PodSpec(_Object, frozen=True):
    containers: tuple[Container, ...]
    init_containers: tuple[Container, ...] = ()
    resources: Resources = Resources()
    overhead: Quantities = {}
    node_name: str = ""
    priority_class_name: str = ""
    active_deadline_seconds: int | None = None
    affinity: Affinity = Affinity()


class Termination(_Object, frozen=True):
    finished_at: datetime | None = None


class ContainerState(_Object, frozen=True):
    terminated: Termination = Termination()


class ContainerStatus(_Object, frozen=True):
    name: str
    resources: Resources | None = None
    allocated_resources: Quantities = {}
    state: ContainerState = ContainerState()


class PodStatus(_Object, frozen=True):
    phase: str = ""
    qos_class: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resources: Resources | None = None
    allocated_resources: Quantities = {}


class PodObject(_Object, frozen=True):
    metadata: Metadata
    spec: PodSpec
    status: PodStatus = PodStatus()


class NodeSpec(_Object, frozen=True):
    unschedulable: bool = False


class NodeStatus(_Object, frozen=True):
    allocatable: Quantities = {}
    conditions: tuple[Condition, ...] = ()


class Node(_Object, frozen=True):
    metadata: Metadata
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()


class Scope(_Object, frozen=True):
    scope_name: str
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class ScopeSelector(_Object, frozen=True):
    match_expressions: tuple[Scope, ...] = ()


class QuotaSpec(_Object, frozen=True):
    hard: Quantities = {}
    scopes: tuple[str, ...] = ()
    scope_selector: ScopeSelector = ScopeSelector()


class QuotaStatus(_Object, frozen=True):
    used: Quantities = {}


class Quota(_Object, frozen=True):
    metadata: Metadata
    spec: QuotaSpec = QuotaSpec()
    status: QuotaStatus = QuotaStatus()


class DeviceClassSpec(_Object, frozen=True):
    extended_resource_name: str = ""


class DeviceClass(_Object, frozen=True):
    spec: DeviceClassSpec = DeviceClassSpec()


class ListMetadata(_Object, frozen=True, rename={"rest": "continue", "version": "resourceVersion"}):
    version: str = ""
    rest: str = ""


class Page(_Object, Generic[T], frozen=True):
    metadata: ListMetadata
    items: tuple[T, ...]


def condition(conditions: tuple[Condition, ...], kind: str) -> Condition:
    """An empty one if there is none."""
    return next((one for one in conditions if one.type == kind), Condition())
