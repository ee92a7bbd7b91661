"""Pods that come and go on a real control plane, through outages, with the answers known."""

import json
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from random import Random

from resledger.schemas.times import SECOND, micros, now, rfc3339

from control_plane import collection_of, container, named, node, pod, quota, until
from support import ask, run

MI = 2**20
NAMESPACES = "physics", "biology", "art"
HARD = {"requests.cpu": "10k", "requests.memory": "100Ti", "pods": "10k", "count/pods": "10k"}
GPU = {"example.com/gpu": "1"}
# Each with what it holds on its node, worked out by hand.
SHAPES = [
    ({}, [container(cpu="250m", memory="100Mi")], {"cpu": "0.25", "mem": 100 * MI}),
    (
        {},
        [container("a", cpu="100m", memory="1G"), container("b", GPU, cpu="1", memory="1Mi")],
        {"cpu": "1.1", "mem": 10**9 + MI, "example.com/gpu": 1},
    ),
    (
        {"initContainers": [container("first", cpu="2", memory="10Mi")]},
        [container(cpu="300m", memory="1.1Gi")],
        {"cpu": 2, "mem": 1181116007},
    ),
    (
        {"initContainers": [container("proxy", sidecar=True, cpu="50m", memory="7Mi")]},
        [container(cpu="700m", memory="64Mi")],
        {"cpu": "0.75", "mem": 71 * MI},
    ),
]
_LATENCY = 5 * SECOND  # The most by which a busy machine may delay the bridge.


@dataclass
class Life:
    thing: dict
    held: dict
    node: str = ""
    bound_at: int = 0  # Both are in whole seconds, as Kubernetes has them.
    ended_at: int = 0
    vanished: bool = False  # It was deleted while the bridge was down.


class Churn:
    def __init__(self, plane, log, batch):
        self.plane, self.log, self.batch = plane, log, batch
        self.random, self.lives, self.running = Random(17), [], []
        nodes = [node(f"n{n}", **{"example.com/gpu": "110"}) for n in range(max(3, batch // 5))]
        plane.create(*nodes)
        for name in NAMESPACES:
            plane.create(named("Namespace", name), quota("all", name, HARD))
            plane.create(quota("batch", name, {"pods": "10k"}, scopes=["Terminating"]))
        until(lambda: all(one["status"].get("used") for one in plane.items("resourcequotas")))

    def start_some(self):
        lives = []
        for number in range(len(self.lives), len(self.lives) + self.batch):
            spec, containers, held = self.random.choice(SHAPES)
            spec = spec | ({"activeDeadlineSeconds": 9999} if number % 2 else {})
            thing = pod(f"p{number}", self.random.choice(NAMESPACES), *containers, **spec)
            held = {name: Decimal(amount) for name, amount in held.items()} | {"pods": 1}
            lives.append(Life(thing, held))
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(self._create, lives))
        self.lives += lives
        self.running += lives
        until(self._all_bound)

    def _create(self, life):
        # Creates that race for one quota can be refused, and clients try again.
        until(lambda: self.plane.send("POST", collection_of(life.thing), life.thing).ok)

    def _all_bound(self):
        pods = self.plane.items("pods", fieldSelector="status.phase=Pending")
        bound = {one["metadata"]["name"]: one for one in pods if one["spec"].get("nodeName")}
        for life in self.running:
            if one := bound.get(life.thing["metadata"]["name"]):
                [binding] = one["status"]["conditions"]
                life.node = one["spec"]["nodeName"]
                life.bound_at = micros(binding["lastTransitionTime"])
        return all(life.node for life in self.running)

    def end_some(self, watched=True):
        for number in range(self.batch):
            life = self.running.pop(self.random.randrange(len(self.running)))
            life.ended_at = now() // SECOND * SECOND
            if number % 3:
                state = {"terminated": {"exitCode": 0, "finishedAt": rfc3339(life.ended_at)}}
                containers = life.thing["spec"]["containers"]
                statuses = [{"name": one["name"], "state": state} for one in containers]
                status = {"phase": "Succeeded", "containerStatuses": statuses}
                self.plane.patch(life.thing, "status", status=status)
            if number % 3 < 2:
                self.plane.delete(life.thing)
                life.vanished = not watched

    def turn(self, times):
        for _ in range(times):
            self.start_some()
            self.end_some()

    def run(self, pods):
        """Churn that many pods, check the ledger, and return the figures."""
        plane, turns = self.plane, (pods // self.batch - 3) // 3
        with plane.bridge(self.log, "--poll-every", 1) as bridge:
            self.start_some()
            self.start_some()
            self.turn(turns)
            until(lambda: self.in_ledger() == self.on_nodes())
            bridge.kill()
        killed_at = now()
        self.start_some()
        self.end_some(watched=False)
        with plane.bridge(self.log, "--poll-every", 1):
            controller = plane.processes["kube-controller-manager"]
            controller.send_signal(signal.SIGSTOP)  # A controller that lags, within reason.
            self.turn(1)
            time.sleep(7)
            controller.send_signal(signal.SIGCONT)
            self.turn(turns - 1)
            plane.kill("kube-apiserver")
            until(lambda: all(row["frozen"] for row in ask("pools", self.log)))
            plane.start("kube-apiserver")
            until(lambda: not any(row["frozen"] for row in ask("pools", self.log)))
            self.turn(pods // self.batch - 3 - 2 * turns)
            until(lambda: self.in_ledger() == self.on_nodes())
            self._settle()
            audit = ask("audit", self.log)
            assert audit["episodes"] == []
            assert ask("findings", self.log) == []
            return {
                "pods": len(self.lives),
                "reports compared": audit["reports_compared"],
                "CPU-seconds (billed, by the pods' own times)": self._check_usage(killed_at),
                "seconds to find the leak": self._find_leak(),
            }

    def on_nodes(self):
        pools = {}
        for life in self.running:
            pools.setdefault(life.node, Counter()).update(life.held)
        return pools

    def in_ledger(self):
        return {
            row["worker"]: {name: Decimal(str(amount)) for name, amount in row["in_use"].items()}
            for row in ask("pools", self.log)
            if row["kind"] == "machine" and row["jobs"]
        }

    def _settle(self):
        """A pod that goes makes the controller count its namespace afresh."""
        for name in NAMESPACES:
            self.plane.create(last := pod("last", name, *SHAPES[0][1], nodeName="nowhere"))
            self.plane.delete(last)
        since = time.time()

        def all_agree():
            rows = [
                row for row in ask("reports", self.log) if micros(row["at"]) > micros(since + 1)
            ]
            agreeing = sum(row["reported"] == row["ledger"] for row in rows)
            return agreeing == len(NAMESPACES) * (len(HARD) + 1)

        until(all_agree)
        time.sleep(6)  # After a moment's agreement, the pods that have gone excuse nothing.

    def _check_usage(self, killed_at):
        """Each pod has one run, at its own times, and usage is exactly the sum of those."""
        end = now() - 2 * SECOND
        rows = ask("runs", self.log)
        runs = {row["alias"]: row for row in rows}
        assert len(runs) == len(rows)
        billed, own = defaultdict(Counter), Counter()
        for life in self.lives:
            account = life.thing["metadata"]["namespace"]
            ended_at = killed_at if life.vanished else life.ended_at or end
            row = runs.pop(f"{account}/{life.thing['metadata']['name']}", None)
            if row is None:  # It came unseen, and left no trace of having run.
                assert life.bound_at > killed_at - _LATENCY, life
                assert ended_at <= max(killed_at, life.bound_at), life
                continue
            began, ended = micros(row["started_at"]), micros(row["ended_at"] or rfc3339(end))
            assert 0 <= began - life.bound_at < _LATENCY, (life, row)
            off = ended_at - ended if life.vanished else ended - ended_at
            assert 0 <= off < _LATENCY, (life, row)
            billed[account].update({name: n * (ended - began) for name, n in life.held.items()})
            own[account] += life.held["cpu"] * (ended_at - life.bound_at)
        assert not runs
        asked = "usage", "--from", self.log, "--until", rfc3339(end), "--format", "json"
        assert billed == {
            row["account"]: {name: n * SECOND for name, n in row["reserved_seconds"].items()}
            for row in json.loads(run(*asked).stdout, parse_float=Decimal)
        }
        return {
            name: (round(billed[name]["cpu"] / SECOND), round(own[name] / SECOND)) for name in own
        }

    def _find_leak(self):
        """Admission charges a create that storage then refuses, and nothing gives that back."""
        name = self.running[0].thing["metadata"]
        twin = pod(name["name"], name["namespace"], container(cpu="3", memory="5Mi"))
        assert self.plane.send("POST", collection_of(twin), twin).status_code == 409
        began = time.time()
        time.sleep(7)  # No sooner is it found, and each look at the log starts a process.
        until(lambda: ask("drift", self.log))
        took, episodes = time.time() - began, ask("audit", self.log, status=3)["episodes"]
        assert {one["worker"] for one in episodes} == {f"quota/{name['namespace']}/all"}
        assert {one["resource"]: one["peak"] for one in episodes} == dict(
            zip(HARD, (3, 5 * MI, 1, 1))
        )
        assert [one["job"] for one in episodes] == [None] * len(HARD)
        return round(took)
