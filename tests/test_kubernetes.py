"""The Kubernetes bridge against a real API server, scheduler and quota controller."""

import json
import os
import re
import sys
import time
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import yaml

from resledger.streams.bridges.kubernetes.api import Access, Broken, connect
from resledger.streams.bridges.kubernetes.objects import PodObject

from control_plane import (
    MANIFESTS,
    ControlPlane,
    collection_of,
    container,
    missing_programs,
    named,
    node,
    pod,
    quota,
    until,
)
from kubernetes_churn import Churn
from support import ask, run

GPU, PAGES = "example.com/gpu", "hugepages-2Mi"


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    if missing := missing_programs():
        assert os.environ.get("RESLEDGER_REQUIRE_KUBERNETES") != "1", f"not on the PATH: {missing}"
        pytest.skip(f"not on the PATH: {', '.join(missing)}")
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane


@pytest.fixture
def plane(control_plane):
    yield control_plane
    control_plane.clear()


def bridge_once(kubeconfig, log, status=0):
    options = "--kubeconfig", kubeconfig, "--to", log, "--polls", 1
    return run("bridge", "kubernetes", *options, status=status)


def test_the_server_takes_the_deployment_and_its_pod_is_restricted(plane):
    deployment = yaml.safe_load((MANIFESTS / "deployment.yaml").read_text())
    strict = {"dryRun": "All", "fieldValidation": "Strict"}
    spec = deployment["spec"]["template"]["spec"]
    for thing in deployment, named("Pod", "bridge", "resledger", spec=spec):
        response = plane.send("POST", collection_of(thing), thing, **strict)
        assert response.ok, response.text
        assert "Warning" not in response.headers
    assert "Usage:" in run(*spec["containers"][0]["args"], "--help").stdout


def test_the_manifest_grants_only_reading(plane):
    token = json.loads(plane.reader.read_text())["users"][0]["user"]["token"]
    review = named("SelfSubjectRulesReview", "", api="authorization.k8s.io/v1")
    answer = plane.session.post(
        plane.url + collection_of(review),
        json=review | {"spec": {"namespace": "resledger"}},
        headers={"Authorization": f"Bearer {token}"},
    )
    rules = answer.json()["status"]["resourceRules"]
    rights = {(verb, one) for rule in rules for verb in rule["verbs"] for one in rule["resources"]}
    assert {one for one in rights if not one[1].startswith("selfsubject")} == {
        ("list", "deviceclasses"),
        *((verb, one) for verb in ("list", "watch") for one in ("nodes", "pods", "resourcequotas")),
    }


def test_a_refusal_is_an_error_that_names_its_cause(plane, embedded_log):
    plane.create(account := named("ServiceAccount", "nobody", "resledger"))
    nobody = plane.kubeconfig("nobody", token=plane.token_of(account))
    assert "cannot list resource" in bridge_once(nobody, embedded_log, 1).stderr
    stranger = plane.kubeconfig("stranger", token="wrong")
    assert "Unauthorized" in bridge_once(stranger, embedded_log, 1).stderr


def test_a_plugin_whose_token_is_refused_is_asked_again(plane, embedded_log, tmp_path):
    token = json.loads(plane.reader.read_text())["users"][0]["user"]["token"]
    api = "client.authentication.k8s.io/v1"
    (plugin := tmp_path / "plugin.py").write_text(f"""
import json, pathlib
calls = pathlib.Path(__file__).with_suffix(".calls")
calls.write_text(calls.read_text() + "." if calls.exists() else ".")
status = {{"token": "expired" if len(calls.read_text()) < 3 else {token!r}}}
print(json.dumps({{"apiVersion": {api!r}, "kind": "ExecCredential", "status": status}}))
""")
    command = {"apiVersion": api, "command": sys.executable, "args": [str(plugin)]}
    assert "Listed" in bridge_once(plane.kubeconfig("plugin", exec=command), embedded_log).stderr
    assert plugin.with_suffix(".calls").read_text() == "..."


def resize(plane, thing, spec, allocated, actual, reason=None):
    """As a user and then a kubelet would."""

    def size(cpu):
        return {"requests": {"cpu": cpu}, "limits": {"cpu": f"{cpu}0"}}

    status = {"name": "main", "resources": size(actual), "allocatedResources": {"cpu": allocated}}
    plane.patch(thing, "status", status={"phase": "Running", "containerStatuses": [status]})
    plane.patch(thing, "resize", spec={"containers": [{"name": "main", "resources": size(spec)}]})
    if reason:
        pending = {"type": "PodResizePending", "status": "True", "reason": reason}
        plane.patch(thing, "status", status={"conditions": [pending]})


def make_odd_pods(plane):
    """Returns the CPUs that each should hold on the node."""
    plane.create(
        named("PriorityClass", "high", api="scheduling.k8s.io/v1", value=9),
        named("PriorityClass", "low", api="scheduling.k8s.io/v1", value=1),
        named("RuntimeClass", "vm", api="node.k8s.io/v1", handler="vm")
        | {"overhead": {"podFixed": {"cpu": "250m", "memory": "120Mi"}}},
    )
    init = [
        container("a", cpu="3"),
        container("s", {"memory": "1Gi"}, sidecar=True, cpu="1"),
        container("b", cpu="2.5"),
    ]
    term = {"topologyKey": "zone", "namespaceSelector": {}}
    prefers = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": term}]
    }
    devices = {GPU: "2", PAGES: "8Mi", "example.com/claimed": "1", "ephemeral-storage": "3G"}
    whole = {"requests": {"cpu": "4"}, "limits": {"cpu": "6", "memory": "3Gi"}}
    wanted = {
        "phases": ("3.75", container(cpu="1"), {"initContainers": init, "runtimeClassName": "vm"}),
        "devices": ("0.001", container(limits=devices, cpu="0.1m"), {"priorityClassName": "high"}),
        "part-bytes": (0, container(memory="1.1Gi"), {"activeDeadlineSeconds": 999}),
        "milli-bytes": (0, container(memory="100m"), {"priorityClassName": "low"}),
        "whole": (4, container(cpu="1", memory="1Gi"), {"resources": whole}),
        "best-effort": (0, container(), {"affinity": {"podAntiAffinity": prefers}}),
        "growing": (5, container(limits={"cpu": "20"}, cpu="2"), {}),
        "shrinking": (2, container(limits={"cpu": "20"}, cpu="2"), {}),
        "infeasible": (2, container(limits={"cpu": "20"}, cpu="2"), {}),
        "failed": (None, container(cpu="7"), {}),
        "leaving": (11, container(cpu="11"), {}),
        "overdue": (13, container(cpu="13"), {}),
        "unschedulable": (None, container(cpu="1000"), {}),
    }
    pods = {name: pod(name, "odd", main, **spec) for name, (_, main, spec) in wanted.items()}
    plane.create(*pods.values())
    until(lambda: len(plane.items("pods", fieldSelector="spec.nodeName=n1")) == len(pods) - 1)
    resize(plane, pods["growing"], "5", "2", "2", "Deferred")
    resize(plane, pods["shrinking"], "1", "1", "2")
    resize(plane, pods["infeasible"], "99", "2", "2", "Infeasible")
    plane.patch(pods["failed"], "status", status={"phase": "Failed"})
    plane.delete(pods["leaving"], grace=600)
    plane.delete(pods["overdue"], grace=1)
    return {f"odd/{name}": Decimal(cpus) for name, (cpus, *_) in wanted.items() if cpus is not None}


def make_odd_quotas(plane):
    """Returns the keys of each that pods alone decide."""
    compute = [
        f"{side}{name}" for side in ("", "requests.", "limits.") for name in ("cpu", "memory")
    ]
    storage = [f"{side}ephemeral-storage" for side in ("", "requests.", "limits.")]
    keys = {"all": [*compute, *storage, "pods", "count/pods", PAGES]}
    keys["all"] += f"requests.{PAGES}", f"requests.{GPU}"
    others = [
        *("services", "count/secrets", "requests.storage", "requests.example.com/claimed"),
        *("gold.storageclass.storage.k8s.io/requests.storage", f"limits.{GPU}"),
    ]
    plane.create(quota("all", "odd", dict.fromkeys(keys["all"] + others, "100T")))
    plane.create(quota("no-pods", "odd", {"services": "3"}))
    scoped = {
        scope.lower(): {"scopes": [scope]}
        for scope in ("Terminating", "NotTerminating", "BestEffort", "NotBestEffort")
    }
    scoped["crossing"] = {"scopes": ["CrossNamespacePodAffinity"]}
    for operator in "In", "NotIn", "Exists", "DoesNotExist":
        scope = {"scopeName": "PriorityClass", "operator": operator}
        scope["values"] = ["high"] if operator.endswith("In") else []
        scoped[operator.lower()] = {"scopeSelector": {"matchExpressions": [scope]}}
    scoped["both"] = scoped["notin"] | scoped["notbesteffort"]
    for name, spec in scoped.items():
        keys[name] = ["pods", "count/pods"] + compute * (name != "besteffort")
        plane.create(quota(name, "odd", dict.fromkeys(keys[name], "100T"), **spec))
    return {(f"quota/odd/{name}", key) for name, some in keys.items() for key in some}


def agreeing(log):
    rows = ask("reports", log)
    return {(row["worker"], row["resource"]) for row in rows if row["reported"] == row["ledger"]}


def import_dump(path, log, status=0):
    return run("import", "kubernetes", path, "--to", log, "--lag", 0, status=status)


def test_every_shape_of_pod_is_counted_as_the_scheduler_and_quotas_do(
    plane, embedded_log, tmp_path
):
    log, extra = embedded_log, {GPU: "8", PAGES: "1Gi", "example.com/claimed": "1"}
    plane.create(
        named("Namespace", "odd"),
        node("n1", **extra, **{"ephemeral-storage": "1T", "example.com/idle": "1"}),
        named("DeviceClass", "claimed", api="resource.k8s.io/v1")
        | {"spec": {"extendedResourceName": "example.com/claimed"}},
    )
    with plane.bridge(log, "--poll-every", 1):
        cpus = make_odd_pods(plane)
        time.sleep(2.5)  # Until one is overdue.
        keys = make_odd_quotas(plane)
        until(lambda: agreeing(log) == keys)
        jobs = ask("jobs", log, "--worker", "n1")
        assert {job["alias"]: Decimal(str(job["reserved"].get("cpu", 0))) for job in jobs} == cpus

        dump = plane.dump_cache()
        assert "Reports: 1 new" in import_dump(dump, log).stdout
        on_node = "cpu", "mem", "pods", "ephemeral-storage", "example.com/idle", *extra
        assert agreeing(log) - keys == {("n1", name) for name in on_node}
        assert "Reports: 0 new, 0 withheld" in import_dump(dump, log).stdout
        assert ask("audit", log)["episodes"] == []

        # A scheduler that missed a deletion would write the same entry again.
        text = dump.read_text()
        [ghost] = [job["job"] for job in jobs if job["alias"] == "odd/growing"]
        plane.delete(pod("growing", "odd"))
        until(lambda: len(ask("jobs", log, "--worker", "n1")) < len(jobs))
        again = [re.sub(r"(?m)^I\d{4} \S+", f"{datetime.now(UTC):I%m%d %X.%f}", text) for _ in "12"]
        (stale := tmp_path / "stale.log").write_text("".join(again))
        import_dump(stale, log)
    episodes = ask("audit", log, status=3)["episodes"]
    assert [(one["worker"], one["resource"], one["peak"]) for one in episodes] == [
        ("n1", "cpu", 5),
        ("n1", "pods", 1),
    ]
    assert {(one["cause"], one["job"]) for one in episodes} == {("missed-release", ghost)}


def test_nodes_and_their_pods_are_followed_across_runs(plane, log):
    def pools():
        bridge_once(plane.reader, log)
        return {row["worker"]: (row["status"], row["jobs"]) for row in ask("pools", log)}

    cordoned = node("cordoned") | {"spec": {"unschedulable": True}}
    plane.create(node("up"), node("down", "False"), node("silent", "Unknown"), cordoned)
    plane.create(*(pod(name, "default", nodeName=name) for name in ("up", "down", "absent")))
    others = {"cordoned": ("CLOSED", 0), "silent": ("RECONCILING", 0)}
    assert pools() == {"up": ("OK", 1), "down": ("UNAVAIL", 1)} | others
    plane.delete(node("down"))
    plane.delete(pod("up", "default"))
    plane.create(node("absent"))
    assert pools() == {"up": ("OK", 0), "absent": ("OK", 1)} | others


def test_churn_through_outages_gives_no_false_episode_and_the_real_leak_is_found(
    plane, embedded_log
):
    assert Churn(plane, embedded_log, batch=15).run(135)["reports compared"] > 50


async def test_a_watch_from_a_version_that_is_gone_is_broken(plane):
    plane.kill("kube-apiserver")  # Its cache then starts at the present.
    plane.start("kube-apiserver")
    async with connect(Access(str(plane.reader))) as api:
        with pytest.raises(Broken, match="too old resource version"):
            await anext(api.watch(PodObject, "1"))
