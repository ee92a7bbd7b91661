"""What a ResourceQuota should charge for a pod, as Kubernetes' evaluator has it."""

import re
from itertools import islice
from typing import Final

from resledger.schemas.events import MAX_RESOURCES
from resledger.streams.bridges.kubernetes.objects import QuotaSpec, Scope
from resledger.streams.bridges.kubernetes.pods import Pod
from resledger.streams.bridges.kubernetes.quantities import ONE, Millis, millis, shared

_OBJECTS: Final = "count/pods"
# The keys that pods alone decide. The others count storage, claims or other objects.
_POD_KEY: Final = re.compile(
    r"pods|count/pods"
    r"|(requests\.|limits\.)?(cpu|memory|ephemeral-storage)"
    r"|(requests\.)?hugepages-[^/]+"
    r"|requests\.(?!.*kubernetes\.io/|.*\.(storageclass\.storage|deviceclass\.resource)\.k8s\.io/)"
    r".+/.+"
)


class Evaluator:
    def __init__(self, spec: QuotaSpec) -> None:
        self.spec = spec
        hard = ((key, limit) for key, limit in spec.hard.items() if _POD_KEY.fullmatch(key))
        self.hard = millis(dict(islice(hard, MAX_RESOURCES)))
        self._scopes = (*map(Scope, spec.scopes), *spec.scope_selector.match_expressions)

    def charge(self, pod: Pod, at: int) -> Millis:
        """A pod that has ended, or is long overdue to, still counts as an object."""
        charge = self.whole_charge(pod)
        if pod.is_terminal or pod.is_overdue(at):
            return shared({_OBJECTS: ONE} if _OBJECTS in charge else {})
        return charge

    def whole_charge(self, pod: Pod) -> Millis:
        if not all(_matches(scope, pod) for scope in self._scopes):
            return {}
        return shared({key: amount for key in self.hard if (amount := _amount(key, pod))})


def _amount(key: str, pod: Pod) -> int:
    if key in ("pods", _OBJECTS):
        return ONE
    if key.startswith("limits."):
        return pod.limits.get(key.removeprefix("limits."), 0)
    return pod.requests.get(key.removeprefix("requests."), 0)


def _matches(scope: Scope, pod: Pod) -> bool:
    match scope.scope_name, scope.operator:
        case "Terminating", _:
            return pod.has_deadline
        case "NotTerminating", _:
            return not pod.has_deadline
        case "BestEffort", _:
            return pod.qos == "BestEffort"
        case "NotBestEffort", _:
            return pod.qos != "BestEffort"
        case "CrossNamespacePodAffinity", _:
            return pod.crosses_namespaces
        case "PriorityClass", "Exists" | "DoesNotExist":
            return bool(pod.priority_class) == (scope.operator == "Exists")
        case "PriorityClass", "In" | "NotIn":
            listed = bool(pod.priority_class) and pod.priority_class in scope.values
            return listed == (scope.operator == "In")
    return False
