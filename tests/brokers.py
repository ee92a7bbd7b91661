"""A real cluster of three brokers on loopback, and what can befall one of them."""

import asyncio
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from random import SystemRandom

from resledger.infra.kafka import LocalKafka, Node, new_cluster_id
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.admin import admin_client
from resledger.streams.log.kafka.client import retrying

from support import eventually

SMALL_JAVA = ["-Xmx400m", "-XX:TieredStopAtLevel=1"]
SMALL_BROKER = {"log.cleaner.dedupe.buffer.size": "8000000"}
REPLICATED = {
    "offsets.topic.replication.factor": "3",
    "offsets.topic.num.partitions": "3",
    "transaction.state.log.replication.factor": "3",
    "transaction.state.log.min.isr": "2",
    "transaction.state.log.num.partitions": "3",
    "leader.imbalance.check.interval.seconds": "30",
}
_given = set()


def lasting_port():
    """Below those that outgoing connections take, so that it stays free while nothing listens."""
    while True:
        port = SystemRandom().randrange(20_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _given:
                _given.add(port)
                return port


class Brokers:
    """They are numbered from 1, and each is also a controller."""

    def __init__(self, folder, settings=None):
        cluster, controllers = new_cluster_id(), [lasting_port() for _ in range(3)]
        self._folders = {number: folder / f"broker-{number}" for number in (1, 2, 3)}
        self._nodes = {
            number: LocalKafka(
                home,
                lasting_port(),
                {**SMALL_BROKER, **REPLICATED, **(settings or {})},
                java_options=SMALL_JAVA,
                node=Node(cluster, number, controllers),
            )
            for number, home in self._folders.items()
        }
        self.servers = [node.server for node in self._nodes.values()]

    def __enter__(self):
        try:
            with ThreadPoolExecutor() as threads:
                list(threads.map(self.start, self._nodes))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for number in self._nodes:
            self.kill(number)

    def log(self, namespace):
        return f"kafka://{','.join(self.servers)}/{namespace}"

    def start(self, number):
        self._nodes[number].start()

    def stop(self, number):
        self._nodes[number].stop()

    def kill(self, number):
        self._nodes[number].send_signal(signal.SIGKILL)
        self.stop(number)

    def lose_disk(self, number):
        self.kill(number)
        shutil.rmtree(self._folders[number] / "data")

    @contextmanager
    def paused(self, number):
        self._nodes[number].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._nodes[number].send_signal(signal.SIGCONT)

    async def ask(self, question):
        async with asyncio.timeout(90), admin_client(parse_log(self.log("any"))) as admin:
            return await retrying(lambda: question(admin))

    async def partitions(self, topic=None):
        topics = await self.ask(lambda admin: admin.describe_topics())
        return [p for one in topics if topic in (None, one["topic"]) for p in one["partitions"]]

    async def leader(self, topic, partition):
        return next(
            p["leader"] for p in await self.partitions(topic) if p["partition"] == partition
        )

    async def coordinator(self, name, of_transactions=False):
        return await self.ask(lambda admin: admin.find_coordinator(name, int(of_transactions)))

    async def in_sync(self):
        """Wait until every replica has caught up. One broker's word may be out of date."""

        async def whole():
            await asyncio.sleep(0.3)
            views = await asyncio.gather(*(self.partitions() for _ in range(4)))
            return all(len(p["isr"]) == len(p["replicas"]) for view in views for p in view)

        await eventually(whole, 180)
