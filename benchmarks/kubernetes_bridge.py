"""Measures the Kubernetes bridge. A file named kubernetes.py would hide the client library."""

import asyncio
import json
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import click
import psutil

from resledger.streams.log.address import parse_log
from resledger.streams.log.open import open_log

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from control_plane import ControlPlane, container, node, pod, quota, until
from kubernetes_churn import Churn
from rig import RESLEDGER, await_line, mebibytes, running
from support import ask

SIZES = 200  # Of pods.


@click.group()
def main():
    pass


@main.command()
@click.option("--pods", default=2000)
def churn(pods):
    """Pods come and go on a real control plane, which must be on the PATH, through outages."""
    with tempfile.TemporaryDirectory() as scratch, ControlPlane(Path(scratch)) as plane:
        began = time.monotonic()
        for name, figure in Churn(plane, f"{scratch}/ledger.db", batch=100).run(pods).items():
            print(f"{name}: {figure}")
        print(f"No false episode, and the pools equal the pods. {time.monotonic() - began:.0f} s.")


def pod_template():
    """With the bulk of a real one, most of which is fields that the bridge skips."""
    asked = {"cpu": "<size>m", "memory": "<size>Mi"}
    settings = [{"name": f"SETTING_{n}", "value": "x" * 30} for n in range(20)]
    containers = [container(name, asked, **asked) | {"env": settings} for name in ("app", "proxy")]
    thing = pod("service-7d4b9c6f58-<n>", "team-<team>", *containers, nodeName="node-<node>")
    born = "2026-01-01T00:00:00Z"
    thing["metadata"] |= {
        "uid": "6f1c2a9e-4b7d-4e21-9c3a-<n>",
        "resourceVersion": "1",
        "creationTimestamp": born,
        "managedFields": [{"fieldsV1": {f"f:field{n}": {".": {}} for n in range(130)}}],
    }
    kinds = "Initialized", "Ready", "ContainersReady", "PodScheduled"
    thing["status"] = {
        "phase": "<phase>",
        "qosClass": "Guaranteed",
        "conditions": [{"type": k, "status": "True", "lastTransitionTime": born} for k in kinds],
        "containerStatuses": [
            {"name": one["name"], "resources": one["resources"], "allocatedResources": asked}
            for one in containers
        ],
    }
    return json.dumps(thing, separators=",:")


class Generated:
    """The objects of a cluster that does not exist. Each namespace has a quota that is right."""

    def __init__(self, nodes, pods, namespaces):
        self.nodes, self.pods, self.namespaces = nodes, pods, namespaces
        self.template, self.changes = pod_template(), []
        self.has_changes = threading.Event()

    def pod(self, number, phase="Running"):
        text = self.template.replace("<n>", f"{number:012}").replace("<phase>", phase)
        text = text.replace("<team>", str(number % self.namespaces))
        text = text.replace("<node>", str(number % self.nodes))
        return text.replace("<size>", str(1 + number % SIZES))

    def quota(self, team):
        sizes = [1 + number % SIZES for number in range(team, self.pods, self.namespaces)]
        used = {
            "cpu": f"{2 * sum(sizes)}m",
            "memory": f"{2 * sum(sizes)}Mi",
            "pods": f"{len(sizes)}",
        }
        thing = quota("compute", f"team-{team}", dict.fromkeys(used, "100T"))
        return json.dumps(thing | {"status": {"used": used}})

    def page(self, plural, first):
        count, make = {
            "pods": (self.pods, self.pod),
            "nodes": (self.nodes, lambda number: json.dumps(node(f"node-{number}"))),
            "resourcequotas": (self.namespaces, self.quota),
        }.get(plural, (0, None))
        last = min(count, first + 500)
        metadata = {"resourceVersion": "1", "continue": str(last) if last < count else ""}
        items = ",".join(make(number) for number in range(first, last))
        return f'{{"metadata":{json.dumps(metadata)},"items":[{items}]}}'

    def replace_pods(self, count):
        """Each goes, and a new one like it starts, so that the quotas stay right."""
        for number in range(count):
            yield "MODIFIED", self.pod(number, "Succeeded")
            yield "DELETED", self.pod(number, "Succeeded")
            yield "ADDED", self.pod(number + self.pods, "Pending")
            yield "MODIFIED", self.pod(number + self.pods)


def serve(cluster):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            plural, query = url.path.rpartition("/")[2], parse_qs(url.query)
            self.send_response(200)
            self.end_headers()
            if plural == "version":
                self.wfile.write(b'{"gitVersion": "v1.34.3"}')
            elif "watch" not in query:
                self.wfile.write(cluster.page(plural, int(query.get("continue", [0])[0])).encode())
            elif plural != "pods":
                time.sleep(60)
            elif cluster.has_changes.wait(60):
                cluster.has_changes.clear()
                for kind, text in cluster.changes:
                    self.wfile.write(f'{{"type":"{kind}","object":{text}}}\n'.encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    cluster_at = {"server": f"http://127.0.0.1:{server.server_port}"}
    return {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": cluster_at}],
    }


def cpu_seconds(process):
    return sum(process.cpu_times()[:4])


async def records_in(log):
    async with open_log(parse_log(str(log))) as opened:
        return sum((await opened.ends()).values())


def measure(label, process, log, records, began, used_before=0):
    """Print what the bridge and its children have taken, once the log has that many records."""
    until(lambda: asyncio.run(records_in(log)) >= records, 900)
    wall, cpu = time.monotonic() - began, cpu_seconds(process) - used_before
    print(
        f"{label}: {wall:.0f} s, {cpu:.1f} s of CPU, at most {mebibytes(process):.0f} MiB. "
        f"The log has {log.stat().st_size / 2**20:.0f} MiB."
    )


@main.command()
@click.option("--nodes", default=5000)
@click.option("--pods", default=150_000)
@click.option("--namespaces", default=500)
@click.option("--replaced", default=5000, help="Pods that are replaced through the watch.")
def scale(nodes, pods, namespaces, replaced):
    """The command's time and memory, on generated objects that are served over loopback."""
    workers = nodes + namespaces
    with tempfile.TemporaryDirectory() as scratch:
        log, kubeconfig = Path(scratch, "ledger.db"), Path(scratch, "kubeconfig")
        command = [*RESLEDGER, "bridge", "kubernetes", "--kubeconfig", kubeconfig, "--to", log]
        for label, written in ("First start", 2 * workers + 2 * pods), ("Restart", workers):
            cluster = Generated(nodes, pods, namespaces)
            kubeconfig.write_text(json.dumps(serve(cluster)))
            held, began = asyncio.run(records_in(log)) if log.exists() else 0, time.monotonic()
            with running(command) as bridge:
                process = psutil.Process(bridge.pid)
                await_line(bridge, "Listed")
                measure(label, process, log, held + written + namespaces, began)
                if label == "Restart":
                    used = cpu_seconds(process)
                    time.sleep(10)
                    print(f"At rest: {(cpu_seconds(process) - used) / 10:.1%} of a core.")
                    wanted = asyncio.run(records_in(log)) + 4 * replaced
                    cluster.changes, used = cluster.replace_pods(replaced), cpu_seconds(process)
                    cluster.has_changes.set()
                    label = f"{4 * replaced:,} changes of {len(cluster.pod(0)):,} bytes"
                    measure(label, process, log, wanted, time.monotonic(), used)
                    time.sleep(3)  # Reports count as records, so a few changes may be left.
        pools = ask("pools", log)
        assert len(pools) == nodes + namespaces
        assert sum(row["jobs"] for row in pools) == 2 * pods


if __name__ == "__main__":
    main()
