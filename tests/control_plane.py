"""A real Kubernetes control plane on loopback. It has no kubelet, so tests write pods' statuses."""

import json
import secrets
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import requests
import trustme
import yaml

from support import RESLEDGER, ROOT

PROGRAMS = "etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager"
MANIFESTS = ROOT / "infra" / "deploy" / "kubernetes"


def missing_programs():
    return [name for name in PROGRAMS if not shutil.which(name)]


def until(check, seconds=120):
    """The first true result."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} s"
        time.sleep(0.3)
    return result


def free_ports(count):
    with ExitStack() as held:
        listeners = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [one.getsockname()[1] for one in listeners]


def named(kind, name, namespace=None, api="v1", **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **fields}


def node(name, ready="True", **allocatable):
    allocatable = {"cpu": "64", "memory": "256Gi", "pods": "110"} | allocatable
    conditions = [{"type": "Ready", "status": ready}]
    status = {"capacity": allocatable, "allocatable": allocatable, "conditions": conditions}
    return named("Node", name, status=status)


def container(name="main", limits=None, sidecar=False, **requests):
    resources = {"requests": requests, "limits": limits or {}}
    policy = {"restartPolicy": "Always"} if sidecar else {}
    return {"name": name, "image": "none", "resources": resources, **policy}


def pod(name, namespace, *containers, **spec):
    return named("Pod", name, namespace, spec={"containers": containers or [container()], **spec})


def quota(name, namespace, hard, **spec):
    return named("ResourceQuota", name, namespace, spec={"hard": hard, **spec})


class ControlPlane:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        etcd, peer, port = free_ports(3)
        self.url, token = f"https://127.0.0.1:{port}", secrets.token_hex(16)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
        certificate.private_key_pem.write_to_path(folder / "key.pem")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.session = requests.Session()
        self.session.verify, self.session.trust_env = str(folder / "ca.pem"), False
        self.session.headers["Authorization"] = f"Bearer {token}"
        client, peers = f"http://127.0.0.1:{etcd}", f"http://127.0.0.1:{peer}"
        admin = self.kubeconfig("admin", token=token)
        controller = f"--kubeconfig={admin} --secure-port=0 --leader-elect=false"
        self._flags = {
            "etcd": f"""--data-dir=etcd --unsafe-no-fsync --initial-cluster=default={peers}
                --listen-client-urls={client} --advertise-client-urls={client}
                --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}""",
            "kube-apiserver": f"""--etcd-servers={client} --secure-port={port}
                --bind-address=127.0.0.1 --advertise-address=127.0.0.1
                --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
                --tls-cert-file=cert.pem --tls-private-key-file=key.pem
                --token-auth-file=tokens.csv --authorization-mode=RBAC
                --service-account-key-file=key.pem --service-account-signing-key-file=key.pem
                --service-account-issuer={self.url} --feature-gates=DRAExtendedResource=true
                --disable-admission-plugins=ServiceAccount,TaintNodesByCondition""",
            "kube-scheduler": controller,
            "kube-controller-manager": f"{controller} --controllers=resourcequota",
        }

    def __enter__(self):
        try:
            for name in PROGRAMS:
                self.start(name)
            for manifest in yaml.safe_load_all((MANIFESTS / "rbac.yaml").read_text()):
                self.create(manifest)
            account = named("ServiceAccount", "resledger-bridge", "resledger")
            self.reader = self.kubeconfig("reader", token=self.token_of(account))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)
        self.session.close()

    def start(self, name):
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [name, *self._flags[name].split()], cwd=self.folder, stdout=log, stderr=log
            )
        if name == "kube-apiserver":
            until(self._is_ready)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def _is_ready(self):
        for name, process in self.processes.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()[-2000:]
        try:
            return self.session.get(f"{self.url}/readyz", timeout=10).ok
        except requests.RequestException:
            return False

    def kubeconfig(self, name, **user):
        cluster = {"server": self.url, "certificate-authority": str(self.folder / "ca.pem")}
        settings = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(settings))
        return path

    def token_of(self, account):
        return self.call("POST", f"{path_of(account)}/token", {"spec": {}})["status"]["token"]

    def send(self, method, path, body=None, **query):
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        return self.session.request(
            method, self.url + path, json=body, params=query, headers=headers, timeout=60
        )

    def call(self, method, path, body=None, **query):
        response = self.send(method, path, body, **query)
        assert response.ok, response.text
        return response.json()

    def create(self, *things):
        for thing in things:
            self.call("POST", collection_of(thing), thing, fieldValidation="Strict")

    def patch(self, thing, part="", **changes):
        self.call("PATCH", f"{path_of(thing)}/{part}".rstrip("/"), changes)

    def delete(self, thing, grace=0):
        self.call("DELETE", path_of(thing), gracePeriodSeconds=grace)

    def items(self, plural, **query):
        return self.call("GET", f"/api/v1/{plural}", **query)["items"]

    def clear(self):
        for plural, kind in ("resourcequotas", "ResourceQuota"), ("pods", "Pod"), ("nodes", "Node"):
            for thing in self.items(plural):
                self.delete(thing | {"apiVersion": "v1", "kind": kind})

    def dump_cache(self):
        """The path of the scheduler's log, once that has one more dump."""
        log = self.folder / "kube-scheduler.log"
        before = log.read_text().count("Dump of scheduling queue")
        self.processes["kube-scheduler"].send_signal(signal.SIGUSR2)
        until(lambda: log.read_text().count("Dump of scheduling queue") > before)
        return log

    @contextmanager
    def bridge(self, log, *options):
        """It has only the rights that the manifest gives, and has listed the cluster."""
        command = "bridge", "kubernetes", "--kubeconfig", self.reader, "--to", log, *options
        output = self.folder / "bridge.log"
        with output.open("w") as errors:
            process = subprocess.Popen([*RESLEDGER, *map(str, command)], stderr=errors)
        try:
            until(lambda: "Listed" in output.read_text() or process.poll() is not None)
            assert process.poll() is None, output.read_text()
            yield process
        finally:
            process.terminate()
            process.wait()
        assert process.returncode in (0, -signal.SIGKILL), output.read_text()
        assert "Traceback" not in output.read_text()


def collection_of(thing):
    group = "/api/v1" if thing["apiVersion"] == "v1" else f"/apis/{thing['apiVersion']}"
    namespace, kind = thing["metadata"].get("namespace"), thing["kind"].lower()
    plural = kind + ("es" if kind.endswith("s") else "s")
    return f"{group}/namespaces/{namespace}/{plural}" if namespace else f"{group}/{plural}"


def path_of(thing):
    return f"{collection_of(thing)}/{thing['metadata']['name']}"
