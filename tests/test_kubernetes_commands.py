"""Reading kube-scheduler's dumps, and what the Kubernetes commands say with no cluster."""

import json
import subprocess
import sys
from decimal import Decimal

import pytest

from resledger.infra.kafka import free_port
from resledger.schemas import Round, WorkerStatus
from resledger.schemas.times import SECOND, as_datetime, now, rfc3339
from resledger.streams import BlockingProducer
from resledger.streams.bridges.kubernetes.contact import NO_CONTACT

from support import ask, event, run

AT = (now() // SECOND - 3600) * SECOND
FIGURES = {"cpu": Decimal("0.25"), "mem": 9, "ephemeral-storage": 0, "pods": 1, "a.io/gpu": 0}


def entry(name, uid="u1", phase="Running"):
    return f"""Node name: {name}
Deleted: false
Requested Resources: &{{MilliCPU:250 Memory:9 EphemeralStorage:0 AllowedPodNumber:0 \
ScalarResources:map[]}}
Allocatable Resources:&{{MilliCPU:4000 Memory:99 EphemeralStorage:0 AllowedPodNumber:110 \
ScalarResources:map[a.io/gpu:2]}}
Scheduled Pods(number: 1):
name: p, namespace: lab, uid: {uid}, phase: {phase}, nominated node: \n\
Nominated Pods(number: 1):
name: next, namespace: lab, uid: u9, phase: Pending, nominated node: {name}
"""


def as_text(nodes, at=AT):
    stamp, body = f"{as_datetime(at):I%m%d %X.%f}   1 dumper.go", nodes.replace("\n", "\n\t")
    return (
        f'{stamp}:53] "Dump of cached NodeInfo" nodes=<\n\t{body}\n >\n'
        f'{stamp}:63] "Dump of scheduling queue" pods=<\n'
        "\tname: waits, namespace: lab, uid: u8, phase: Pending, nominated node: \n >\n"
    )


FORMS = {
    "text": as_text,
    "json": lambda nodes: json.dumps(
        {"ts": AT / 1000, "msg": "Dump of cached NodeInfo", "nodes": nodes}, separators=",:"
    ),
    "json that a log shipper wrote again": lambda nodes: (
        f'{{"msg": "Dump of cached NodeInfo", "nodes": {json.dumps(nodes)}, "ts": {AT / 1000:.9e}}}'
    ),
    "stamped in another zone": lambda nodes: "".join(
        f"{rfc3339(AT)} stderr F {line}\r\n"
        for line in as_text(nodes, AT + 7200 * SECOND).split("\n")
    ),
}


@pytest.fixture
def imported(embedded_log, tmp_path):
    """Imports into a log whose nodes each started a pod, `busy` just before the dump."""

    def go(text, *more, status=0, watched=AT + 10 * SECOND):
        with BlockingProducer(embedded_log) as producer:
            for name, ago in ("n1", 100), ("n2", 100), ("busy", 80):
                start = {"job": "u1", "reserved": {"cpu": "250m", "mem": 9, "pods": 1}}
                producer.publish(event("job_started", AT // SECOND - ago, name, **start))
            producer.publish(*more, Round(watched, 1))
        (path := tmp_path / "scheduler.log").write_text(text)
        return run("import", "kubernetes", path, "--to", embedded_log, status=status)

    return go


@pytest.mark.parametrize("form", FORMS)
def test_only_nodes_that_can_be_compared_are_reported(imported, embedded_log, form):
    nodes = entry("n1"), entry("n2", "assumed", "Pending"), entry("busy"), entry("other")
    said = imported(FORMS[form]("\n\n".join(nodes))).stdout
    assert "Reports: 1 new, 2 withheld. Nodes that the log does not have: 1." in said
    rows = ask("reports", embedded_log)
    assert {(row["worker"], row["at"]) for row in rows} == {("n1", rfc3339(AT))}
    assert {row["resource"]: row["reported"] for row in rows} == FIGURES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("I0102 03:04:05.000006 Starting", "SIGUSR2"),
        (as_text(entry("n1")).partition("name: p,")[0], "'n1' is cut short"),
        (as_text(entry("n1"), AT + 7200 * SECOND), "--zone"),
        (as_text(entry("n1")).partition("]")[2], "has no time"),
        (as_text(entry("n1")).partition("\n")[0], "no node follows"),
    ],
    ids=["none", "cut", "future", "undated", "first line only"],
)
def test_a_file_that_cannot_be_used_is_refused(imported, text, cause):
    assert cause in imported(text, status=2).stderr


def test_a_dump_is_refused_if_the_bridge_had_stopped(imported):
    assert "does not know the pods" in imported(as_text(entry("n1")), status=2, watched=AT).stderr


def test_a_dump_is_refused_if_the_bridge_had_lost_contact(imported):
    frozen = WorkerStatus(AT - 95 * SECOND, "n1", "RECONCILING", NO_CONTACT)
    assert "does not know the pods" in imported(as_text(entry("n1")), frozen, status=2).stderr


def bridge(kubeconfig, log, status):
    options = "--kubeconfig", kubeconfig, "--to", log, "--polls", 1
    return run("bridge", "kubernetes", *options, status=status).stderr


@pytest.mark.parametrize("text", [None, "", "users: [{token: hunter2: ]", "[]"])
def test_a_bad_kubeconfig_is_named_and_not_quoted(tmp_path, embedded_log, text):
    if text is not None:
        (tmp_path / "config").write_text(text)
    said = bridge(tmp_path / "config", embedded_log, 2)
    assert "cannot use the kubeconfig" in said
    assert "hunter2" not in said


def test_a_server_that_does_not_answer_is_named(tmp_path, embedded_log):
    server = f"https://127.0.0.1:{free_port()}"
    settings = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
    }
    (tmp_path / "config").write_text(json.dumps(settings))
    assert f"resledger: cannot read {server}" in bridge(tmp_path / "config", embedded_log, 1)


def test_without_the_extra_there_is_one_message(tmp_path, embedded_log):
    hidden = (
        "import sys; sys.modules['kubernetes'] = None; from resledger.cli.main import main; main()"
    )
    options = "--kubeconfig", tmp_path / "config", "--to", embedded_log
    command = sys.executable, "-c", hidden, "bridge", "kubernetes", *options
    done = subprocess.run(command, capture_output=True, text=True)
    message = 'resledger: the Kubernetes bridge takes the extra: pip install ".[kubernetes]"\n'
    assert (done.returncode, done.stderr) == (1, message)
