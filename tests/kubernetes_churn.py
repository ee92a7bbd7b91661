"""Pods that come and go on a real control plane, through outages, with the answers known."""

import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from random import Random

from resledger.schemas.times import micros, rfc3339

from control_plane import collection_of, container, named, node, pod, quota, until
from support import ask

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
_LATENCY = 1  # The most by which the bridge may see the average pod late, in seconds.


@dataclass
class Life:
    thing: dict
    held: dict
    asked: float
    node: str = ""
    bound: float = 0  # It was by then.
    ending: float = 0  # It had not ended before then.
    ended: float = 0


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
            lives.append(Life(thing, held, time.time()))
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
        nodes = {one["metadata"]["name"]: one["spec"].get("nodeName") for one in pods}
        for life in self.running:
            if not life.node:
                life.node, life.bound = nodes[life.thing["metadata"]["name"]], time.time()
        return all(life.node for life in self.running)

    def end_some(self, since=None):
        """`since` is when the bridge stopped, if it has."""
        for number in range(self.batch):
            life = self.running.pop(self.random.randrange(len(self.running)))
            life.ending = since or time.time()
            if number % 3:
                self.plane.patch(life.thing, "status", status={"phase": "Succeeded"})
            life.ended = time.time()
            if number % 3 < 2:
                self.plane.delete(life.thing)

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
            bridge.kill()
        self.end_some(since=time.time() - 1)
        self.start_some()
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
                "CPU-seconds (least, billed, most)": self._check_usage(),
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

    def _check_usage(self):
        now, bounds = time.time() - 2, {}
        rows = ask("usage", self.log, "--by", "account", "--until", rfc3339(micros(now)))
        assert sorted(row["account"] for row in rows) == sorted(NAMESPACES)
        for row in rows:
            assert row["reserved_seconds"].keys() == {"cpu", "mem", "pods", *GPU}  # No quota's.
            least = most = 0
            for life in self.lives:
                if life.thing["metadata"]["namespace"] == row["account"]:
                    cpus = float(life.held["cpu"])
                    least += cpus * (min(life.ending or now, now) - life.bound - _LATENCY)
                    most += cpus * (min(life.ended or now, now) - life.asked + _LATENCY)
            billed = float(row["reserved_seconds"]["cpu"])
            assert least <= billed <= most
            bounds[row["account"]] = round(least), round(billed), round(most)
        return bounds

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
