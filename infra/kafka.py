"""A single-node Apache Kafka on loopback, from Apache's own jars. Needs Java 17 and Maven."""

import hashlib
import logging
import re
import shutil
import socket
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final, NamedTuple, Self

import platformdirs

logger = logging.getLogger(__name__)

_POM: Final = Path(__file__).with_name("pom.xml")
_START_SECONDS: Final = 120


class BrokerError(Exception):
    """The broker could not be started."""


class MissingTool(BrokerError):
    """This machine lacks something that the broker needs."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def fetch_jars(pom: Path) -> Path:
    """The cached folder of the jars that a Maven project names."""
    digest = hashlib.sha256(pom.read_bytes()).hexdigest()[:12]
    jars = platformdirs.user_cache_path("resledger", ensure_exists=True) / f"jars-{digest}"
    if not jars.exists():
        if not shutil.which("mvn"):
            raise MissingTool("a local Kafka needs Maven to fetch its jars: install `maven`")
        logger.info("Fetching Apache Kafka with Maven. This happens once.")
        with TemporaryDirectory(dir=jars.parent) as scratch:
            shutil.copy(pom, Path(scratch, "pom.xml"))
            fetch = ["mvn", "-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
            _run(fetch, scratch)
            with suppress(OSError):  # Another process got there first.
                Path(scratch, "jars").rename(jars)
    return jars


def find_kafka() -> Path:
    """The folder of the broker's jars, given a Java that can run them."""
    found = shutil.which("java") and re.search(r'version "(\d+)', _run(["java", "-version"]))
    if not found or int(found[1]) < 17:
        raise MissingTool("a local Kafka needs Java 17 or later: install a JRE")
    return fetch_jars(_POM)


def _run(command: list[str], folder: str | None = None) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BrokerError(f"{command[0]} failed: {(done.stdout + done.stderr)[-2000:]}")
    return done.stdout + done.stderr


class Node(NamedTuple):
    """A broker's place in a cluster whose every node is also a controller."""

    cluster_id: str
    number: int  # From 1.
    controller_ports: Sequence[int]


def new_cluster_id() -> str:
    return uuid.uuid4().hex[:21] + "A"


class LocalKafka:
    """A broker that keeps its data in `folder`, and finds it there when started again.

    `settings` go into server.properties. Any `listeners` among them are added to the plain one.
    """

    def __init__(
        self,
        folder: Path,
        port: int = 0,
        settings: Mapping[str, str] | None = None,
        format_options: Sequence[str] = (),
        java_options: Sequence[str] = (),
        node: Node | None = None,
    ) -> None:
        self.port = port or free_port()
        self.server = f"127.0.0.1:{self.port}"
        self._folder = folder.absolute()
        self._settings = settings or {}
        self._format_options = format_options
        self._java_options = java_options
        self._node = node
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        try:
            socket.create_server(("127.0.0.1", self.port)).close()
        except OSError:
            raise BrokerError(f"cannot listen on port {self.port}: choose another") from None
        java = ["java", "-Xmx1g", "-XX:+UseSerialGC", "-cp", f"{find_kafka()}/*"]
        java += self._java_options
        node = self._node or Node(new_cluster_id(), 1, [free_port()])
        self._folder.mkdir(parents=True, exist_ok=True)
        properties = self._folder / "server.properties"
        properties.write_text(self._properties(node), "ascii")
        if not (self._folder / "data" / "meta.properties").exists():
            storage = ["kafka.tools.StorageTool", "format", "-t", node.cluster_id]
            _run([*java, *storage, "-c", properties.name, *self._format_options], str(self._folder))
        with (self._folder / "broker.log").open("wb") as log:
            self._process = subprocess.Popen(
                [*java, "kafka.Kafka", properties.name],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # So that at Ctrl-C it outlasts its clients.
            )
        try:
            self._await_start(self._process)
        except BaseException:
            self.stop()
            raise

    def wait(self) -> None:
        """Block while the broker runs."""
        if self._process:
            self._process.wait()
        raise BrokerError(f"Kafka stopped: see {self._folder / 'broker.log'}")

    def send_signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def stop(self) -> None:
        if process := self._process:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()

    def _await_start(self, process: "subprocess.Popen[bytes]") -> None:
        log, deadline = self._folder / "broker.log", time.monotonic() + _START_SECONDS
        while b"Kafka Server started" not in log.read_bytes():
            if process.poll() is not None or time.monotonic() > deadline:
                tail = log.read_text(errors="replace")[-2000:]
                raise BrokerError(f"Kafka did not start. Its log ends:\n{tail}")
            time.sleep(0.1)

    def _properties(self, node: Node) -> str:
        controllers = [f"127.0.0.1:{port}" for port in node.controller_ports]
        controller = controllers[node.number - 1]
        listeners = f"PLAINTEXT://{self.server}", self._settings.get("listeners")
        settings = {
            "process.roles": "broker,controller",
            "node.id": str(node.number),
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(
                f"{n}@{at}" for n, at in enumerate(controllers, 1)
            ),
            "log.dirs": "data",
            "offsets.topic.replication.factor": "1",
            "offsets.topic.num.partitions": "1",
            "transaction.state.log.replication.factor": "1",
            "transaction.state.log.min.isr": "1",
            "transaction.state.log.num.partitions": "1",
            "group.initial.rebalance.delay.ms": "0",
            **self._settings,
            "listeners": ",".join([*filter(None, listeners), f"CONTROLLER://{controller}"]),
        }
        return "".join(f"{name}={value}\n" for name, value in settings.items())
