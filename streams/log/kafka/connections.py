"""aiokafka's connections to a cluster, made to outlast a broker that is silent or out of date.

aiokafka tries one broker at a time, under one lock, and gives each its whole request timeout. It
also believes the first that answers, though a broker that wakes from a pause still claims the
partitions that it has lost. A shorter timeout would cut off a slow fetch or a rebalance, so this
overrides private methods of aiokafka, whose minor version is pinned.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Final, TypeVar

from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.conn import CloseReason, create_conn
from aiokafka.errors import (
    KafkaConnectionError,
    KafkaError,
    SaslAuthenticationFailed,
    StaleMetadata,
    UnsupportedSaslMechanismError,
)
from aiokafka.protocol.metadata import MetadataRequest

from resledger.streams.log.kafka.security import security

T = TypeVar("T")

_BOOTSTRAP_SECONDS: Final = 15
_CONNECT_SECONDS: Final = 5  # A broker that takes longer to greet a connection is silent.
_SLOW_SECONDS: Final = 2  # Longer than a fetch waits for records.
_STAGGER_SECONDS: Final = 0.25
_RETRY_SECONDS: Final = 0.1
_TRIES_TO_AGREE: Final = 30
_METADATA: Final = len(ConnectionGroup)  # Connections of its own, so as not to wait for a fetch.
_FAILURES: Final = (OSError, KafkaError)  # TimeoutError is an OSError.


class NoServer(KafkaConnectionError):  # type: ignore[misc]
    """None of an address's servers answered."""


class Connections(AIOKafkaClient):  # type: ignore[misc]
    @classmethod
    def take_over(cls, client: Any) -> None:
        """Convert a client before it starts. aiokafka's classes accept none from outside."""
        client.__class__ = cls
        cls._set_up(client)

    def _set_up(self) -> None:
        self._security = security()
        self._connecting: dict[tuple[int, int], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._answered: list[int] = []  # The brokers that gave the latest metadata.
        self._watching: asyncio.Task[None] | None = None
        self._closed = False

    async def bootstrap(self) -> None:
        async def ask(host: str, port: int) -> Any:
            connection = await self._connect(host, port, _BOOTSTRAP_SECONDS)
            try:
                async with asyncio.timeout(_BOOTSTRAP_SECONDS):
                    return await connection.send(MetadataRequest([]))
            finally:
                connection.close()

        failure: Exception = NoServer()
        attempts = [partial(ask, host, port) for host, port, _ in self.hosts]
        async with aclosing(_outcomes(attempts, at_once=1)) as outcomes:
            async for outcome in outcomes:
                if isinstance(outcome, SaslAuthenticationFailed | UnsupportedSaslMechanismError):
                    failure = outcome
                elif not isinstance(outcome, Exception) and outcome.brokers:
                    self.cluster.update_metadata(outcome)
                    self._sync_task = asyncio.create_task(self._md_synchronizer())
                    self._watching = asyncio.create_task(self._drop_silent_brokers())
                    return
        raise failure

    async def close(self) -> None:
        self._closed = True
        tasks = [task for task in (self._sync_task, self._watching) if task]
        for task in tasks:
            task.cancel()
        for connection in self._conns.values():
            connection.close(reason=CloseReason.SHUTDOWN)
        if self._md_update_fut and not self._md_update_fut.done():
            self._md_update_fut.set_result(False)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def describe(self, topics: Collection[str]) -> Any:
        """Metadata on which two brokers agree, unless only one answers. It creates no topic."""
        request = MetadataRequest(list(topics), allow_auto_topic_creation=False)

        async def ask(node: int) -> tuple[int, Any]:
            return node, await self.send(node, request, group=_METADATA)

        for _ in range(_TRIES_TO_AGREE):
            nodes = [broker.nodeId for broker in self.cluster.brokers()]
            nodes.sort(key=lambda node: (node not in self._answered, random.random()))
            replies: dict[int, Any] = {}
            async with aclosing(_outcomes([partial(ask, n) for n in nodes], at_once=2)) as outcomes:
                async for outcome in outcomes:
                    if isinstance(outcome, Exception) or not outcome[1].brokers:
                        continue
                    node, reply = outcome
                    for other, earlier in replies.items():
                        if _leaders(earlier) == _leaders(reply):
                            self._answered = [other, node]
                            return reply
                    replies[node] = reply
            if not replies:
                raise KafkaConnectionError("no broker answers")
            if len(replies) == 1:
                self._answered = list(replies)
                return replies.popitem()[1]
            await asyncio.sleep(_RETRY_SECONDS)
        raise StaleMetadata("the brokers disagree on which of them lead")

    def get_random_node(self) -> Any:
        listed = [node for node in self._answered if self.cluster.broker_metadata(node)]
        return random.choice(listed) if listed else super().get_random_node()

    def force_metadata_update(self) -> Any:
        if self._closed:  # Nothing is left to do it, and a caller would wait for ever.
            return asyncio.ensure_future(asyncio.sleep(0, False))
        return super().force_metadata_update()

    async def _metadata_update(self, cluster: Any, topics: Collection[str] | None) -> bool:
        if topics is None:  # Every topic, which a busy cluster's brokers may never agree on.
            return bool(await super()._metadata_update(cluster, topics))
        try:
            reply = await self.describe(topics)
        except KafkaError:
            await asyncio.sleep(_RETRY_SECONDS)
            return False
        cluster.update_metadata(reply)
        if any(not leaders or -1 in leaders.values() for leaders in _leaders(reply).values()):
            await asyncio.sleep(_RETRY_SECONDS)  # A producer asks again at once.
        return True

    async def _get_conn(self, node: int, *, group: int = ConnectionGroup.DEFAULT) -> Any:
        async with self._connecting[node, group]:
            connection = self._conns.get((node, group))
            if not self._closed and not (connection and connection.connected()):
                connection = await self._reach(node)
                if connection:
                    self._conns[node, group] = connection
                elif group != _METADATA:
                    self.force_metadata_update()
        if self._closed:
            if connection:
                connection.close()
            raise KafkaError("the client is closed")  # Which ends aiokafka's loops of retries.
        return connection

    async def _reach(self, node: int) -> Any:
        if broker := self.cluster.broker_metadata(node):
            with suppress(*_FAILURES):
                return await self._connect(broker.host, broker.port, _CONNECT_SECONDS)
        return None

    async def _connect(self, host: str, port: int, seconds: float) -> Any:
        async with asyncio.timeout(seconds):
            return await create_conn(
                host,
                port,
                client_id=self._client_id,
                request_timeout_ms=self._request_timeout_ms,
                max_idle_ms=self._connections_max_idle_ms,
                on_close=self._on_connection_closed,
                **self._security,
            )

    async def _drop_silent_brokers(self) -> None:
        """A slow request may go on for as long as its broker greets a new connection."""
        while True:
            before = self._oldest_requests()
            await asyncio.sleep(_SLOW_SECONDS)
            for node in {node for node, _ in before & self._oldest_requests()}:
                if probe := await self._reach(node):
                    probe.close()
                    continue
                for (other, _), connection in self._conns.items():
                    if other == node:
                        connection.close(reason=CloseReason.CONNECTION_TIMEOUT)

    def _oldest_requests(self) -> set[tuple[int, Any]]:
        return {
            (node, connection._requests[0][-1])
            for (node, _), connection in self._conns.items()
            if connection._requests
        }


def _leaders(metadata: Any) -> dict[str, dict[int, int]]:
    return {
        topic: {partition: leader for _, partition, leader, *_ in partitions}
        for _, topic, *_, partitions in metadata.topics
    }


async def _outcomes(
    attempts: Sequence[Callable[[], Awaitable[T]]], at_once: int
) -> AsyncGenerator[T | Exception, None]:
    """Each result or failure as it comes. Attempts after the first few start one by one."""

    async def outcome(turn: int) -> T | Exception:
        await asyncio.sleep(max(0, turn + 1 - at_once) * _STAGGER_SECONDS)
        try:
            return await attempts[turn]()
        except _FAILURES as error:
            return error

    tasks = {asyncio.create_task(outcome(turn)) for turn in range(len(attempts))}
    try:
        while tasks:
            done, tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                yield task.result()
    finally:
        for task in tasks:
            task.cancel()
