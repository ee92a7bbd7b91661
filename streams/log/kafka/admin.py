"""Asking a cluster about topics, offsets and groups. Callers set the deadline."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any, Final, Literal, NamedTuple

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    for_code,
)
from aiokafka.protocol.admin import DeleteRecordsRequest
from aiokafka.protocol.offset import OffsetRequest

from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka.client import connections, new_client, plain_errors, retrying
from resledger.streams.log.kafka.errors import Denied, NoTopic

Bound = Literal["first", "committed", "stored"]

_DELETE_MS: Final = 15_000  # For the followers to delete them too.
# Kafka's timestamp and isolation level for each.
_BOUNDS: Final[Mapping[Bound, tuple[int, int]]] = {
    "first": (-2, 0),
    "committed": (-1, 1),
    "stored": (-1, 0),
}


class Layout(NamedTuple):
    replicas: dict[str, list[list[int]]]  # Of each partition of each topic that exists.
    hidden: set[str]  # The topics that this user may not describe.
    brokers: list[int]  # Those that are running.


@asynccontextmanager
async def admin_client(address: Kafka) -> AsyncIterator[Any]:
    admin = new_client(AIOKafkaAdminClient, address)
    try:
        with plain_errors(address):
            await admin.start()
        yield admin
    finally:
        await admin.close()


async def layout(admin: Any, topics: Collection[str]) -> Layout:
    reply = await _describe(admin, topics)
    found = Layout({}, set(), [node for node, *_ in reply.brokers])
    for code, topic, *_, partitions in reply.topics:
        if code == TopicAuthorizationFailedError.errno:
            found.hidden.add(topic)
        elif partitions:
            found.replicas[topic] = [partition[3] for partition in partitions]
        elif code and not for_code(code).retriable:
            raise for_code(code)(topic)
    return found


async def offsets(admin: Any, places: Mapping[int, Any], bound: Bound | int) -> dict[int, int]:
    """From each partition's leader, on the word of two brokers that it still leads.

    A number is a time in milliseconds, and gives the first offset since, or else -1.
    """
    timestamp, isolation = (bound, 0) if isinstance(bound, int) else _BOUNDS[bound]

    async def ask(leader: int, some: list[Any]) -> dict[tuple[str, int], int]:
        wanted = defaultdict(list)
        for topic, partition in some:
            wanted[topic].append((partition, timestamp))
        request = OffsetRequest(-1, isolation, list(wanted.items()))
        found = {}
        for topic, partitions in (await connections(admin).send(leader, request)).topics:
            for partition, code, *_, offset in partitions:
                if code:
                    raise for_code(code)(topic)
                found[topic, partition] = offset
        return found

    async def attempt() -> dict[int, int]:
        reply = await _describe(admin, {place.topic for place in places.values()})
        for code, topic, *_ in reply.topics:
            if code == TopicAuthorizationFailedError.errno:
                raise Denied("Read", f"the topic {topic}")
            if code == UnknownTopicOrPartitionError.errno:
                raise NoTopic(f"{topic} does not exist")
        by_leader = defaultdict(list)
        for place in places.values():
            by_leader[connections(admin).cluster.leader_for_partition(place)].append(place)
        parts = await asyncio.gather(*(ask(*one) for one in by_leader.items()))
        found = {place: offset for part in parts for place, offset in part.items()}
        return {partition: found[place] for partition, place in places.items()}

    return await retrying(attempt)


async def topic_settings(admin: Any, topics: Collection[str]) -> dict[str, dict[str, str] | None]:
    """None for a topic whose settings this user may not see."""

    async def attempt() -> dict[str, dict[str, str] | None]:
        wanted = [ConfigResource(ConfigResourceType.TOPIC, topic) for topic in topics]
        found: dict[str, dict[str, str] | None] = {}
        for response in await admin.describe_configs(wanted):
            for code, message, _, topic, entries in response.resources:
                if code not in (0, TopicAuthorizationFailedError.errno):
                    raise for_code(code)(f"cannot read the settings of {topic}: {message}")
                found[topic] = None if code else {name: value for name, value, *_ in entries}
        return found

    return await retrying(attempt)


async def broker_setting(admin: Any, name: str) -> str | None:
    """None if the broker does not show it to this user."""

    async def attempt() -> Any:
        node = str(connections(admin).get_random_node())
        wanted = ConfigResource(ConfigResourceType.BROKER, node, {name: None})
        return await admin.describe_configs([wanted])

    (response,) = await retrying(attempt)
    return next((entry[1] for entry in response.resources[0][4] if entry[0] == name), None)


async def create_topics(
    admin: Any, topics: list[Any], **options: Any
) -> list[tuple[str, int, str]]:
    """Each topic's name, error code and message."""

    async def attempt() -> list[tuple[str, int, str]]:
        await _aim_at_a_live_controller(admin)
        errors = (await admin.create_topics(topics, **options)).topic_errors
        for topic, code, _ in errors:
            if for_code(code).retriable:
                raise for_code(code)(topic)
        return [(topic, code, text or for_code(code).__name__) for topic, code, text in errors]

    return await retrying(attempt)


async def delete_topics(admin: Any, topics: list[str]) -> None:
    async def attempt() -> None:
        await _aim_at_a_live_controller(admin)
        for topic, code in (await admin.delete_topics(topics)).topic_error_codes:
            if code == TopicAuthorizationFailedError.errno:
                raise Denied("Delete", f"the topic {topic}")
            if code not in (0, UnknownTopicOrPartitionError.errno):
                raise for_code(code)(f"cannot delete {topic}")

    await retrying(attempt)


async def delete_records(admin: Any, place: Any, before: int) -> None:
    async def attempt() -> None:
        await _describe(admin, [place.topic])
        leader = connections(admin).cluster.leader_for_partition(place)
        request = DeleteRecordsRequest([(place.topic, [(place.partition, before)])], _DELETE_MS)
        for topic, partitions, *_ in (await connections(admin).send(leader, request)).topics:
            if code := partitions[0][2]:
                raise for_code(code)(topic)

    await retrying(attempt)


async def members(admin: Any, group: str) -> list[str]:
    """The client ids in a consumer group."""

    async def attempt() -> list[str]:
        (response,) = await admin.describe_consumer_groups([group])
        code, *_, found = response.groups[0][:6]
        if code:
            raise for_code(code)(group)
        return [member[1] for member in found]

    return await retrying(attempt)


async def _describe(admin: Any, topics: Collection[str]) -> Any:
    reply = await retrying(lambda: connections(admin).describe(topics))
    connections(admin).cluster.update_metadata(reply)
    return reply


async def _aim_at_a_live_controller(admin: Any) -> None:
    # Metadata names any broker, even one that has just died, and aiokafka would wait for that one.
    cluster = connections(admin).cluster
    while True:
        await _describe(admin, [])
        if cluster.controller and await connections(admin).ready(cluster.controller.nodeId):
            return
        await asyncio.sleep(0.1)
