"""A namespace's topics: creating them safely, and refusing any that would lose events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Final

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    CoordinatorLoadInProgressError,
    CoordinatorNotAvailableError,
    NotCoordinatorError,
    TopicAlreadyExistsError,
    for_code,
)

from resledger.schemas.errors import BadInput, LedgerError
from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka.client import client_options

Topics = Mapping[str, list[dict[str, Any]]]  # Each one's partitions, by its short name.

DEFAULT_PARTITIONS: Final = 12
MAX_OUTPUT_BYTES: Final = 16 << 20  # A rejection holds the whole record, and more.

_NO_COORDINATOR: Final = (
    CoordinatorLoadInProgressError,
    CoordinatorNotAvailableError,
    NotCoordinatorError,
)
_KEEP_EVERYTHING: Final = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "message.timestamp.type": "LogAppendTime",
    "unclean.leader.election.enable": "false",
}
_KEEP_LATEST: Final = {"cleanup.policy": "compact"}

# What each topic must have. The first sets the partition count for all but the topology.
_REQUIRED: Final[Mapping[str, Mapping[str, str]]] = {
    "events": _KEEP_EVERYTHING,
    "topology": _KEEP_EVERYTHING,
    "control": {},
    "checkpoints": _KEEP_LATEST,
    "milestones": _KEEP_LATEST,
    "pools": _KEEP_LATEST,
    "drift": _KEEP_LATEST,
    "rejected": _KEEP_LATEST,
}
# A worker reads every checkpoint that compaction has not yet removed, so make that prompt.
_TUNING: Final = {
    "checkpoints": {
        "segment.bytes": str(32 << 20),
        "segment.ms": "600000",
        "min.cleanable.dirty.ratio": "0.1",
    },
    "milestones": {"segment.bytes": str(128 << 20)},
    "pools": {"segment.ms": "3600000", "max.message.bytes": str(MAX_OUTPUT_BYTES)},
    "rejected": {"max.message.bytes": str(MAX_OUTPUT_BYTES)},
}


@asynccontextmanager
async def admin_client(address: Kafka) -> AsyncIterator[Any]:
    admin = AIOKafkaAdminClient(**client_options(address))
    try:
        await admin.start()
        yield admin
    finally:
        await admin.close()


async def count_partitions(address: Kafka) -> int:
    """The partition count of a log that must already exist. Changes nothing."""
    async with admin_client(address) as admin:
        topics = await _describe(admin, address)
    if "events" not in topics or "topology" not in topics:
        raise BadInput(f"{address} has no log: check the namespace, or publish to it first")
    return _check_counts(address, topics)


async def prepare(address: Kafka, partitions: int | None) -> int:
    """Create whichever topics are missing, check them all, and return the partition count."""
    async with admin_client(address) as admin:
        topics = await _describe(admin, address)
        if "events" not in topics:
            counts = [len(layout) for name, layout in topics.items() if name != "topology"]
            first = counts[0] if counts else partitions or DEFAULT_PARTITIONS
            topics = await _create(admin, address, ["events"], first)
        count = len(topics["events"])
        if partitions not in (None, count):
            raise BadInput(f"{address} has {count} partitions, and a log's count cannot change")
        await _check_settings(admin, address, topics)
        if missing := [name for name in _REQUIRED if name not in topics]:
            topics = await _create(admin, address, missing, count)
    return _check_counts(address, topics)


async def check(address: Kafka, partitions: int) -> None:
    """Refuse topics that are no longer as `prepare` left them. Changes nothing."""
    async with admin_client(address) as admin:
        topics = await _describe(admin, address)
        if missing := [address.topic(name) for name in _REQUIRED if name not in topics]:
            raise LedgerError(f"{', '.join(missing)} was deleted while the worker ran")
        await _check_settings(admin, address, topics)
    _check_counts(address, topics, partitions)


async def members(admin: Any, address: Kafka) -> list[str]:
    """The client ids of the namespace's running workers."""
    while True:
        try:
            (response,) = await admin.describe_consumer_groups([address.topic("workers")])
            code, *_, found = response.groups[0][:6]
            if code:
                raise for_code(code)()
            return [member[1] for member in found]
        except _NO_COORDINATOR:  # A new or restarted broker takes a moment to elect one.
            await asyncio.sleep(0.1)


async def recreate(address: Kafka, names: Sequence[str]) -> None:
    """Delete these topics and create them empty, unless the namespace has a running worker."""
    async with admin_client(address) as admin:
        if running := await members(admin, address):
            raise LedgerError(f"{address} has running workers ({len(running)}): stop them first")
        deleted = await admin.delete_topics([address.topic(name) for name in names])
        for topic, code in deleted.topic_error_codes:
            if code:
                raise LedgerError(f"cannot delete {topic}: {for_code(code).__name__}")
        await _await_topics(admin, address, lambda topics: not topics.keys() & names)
    await prepare(address, None)


async def _describe(admin: Any, address: Kafka) -> Topics:
    # Asking for a topic by name would make a broker create it, with settings that lose events.
    found = {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}
    return {name: found[address.topic(name)] for name in _REQUIRED if address.topic(name) in found}


async def _create(admin: Any, address: Kafka, names: list[str], partitions: int) -> Topics:
    replicas = min(3, len((await admin.describe_cluster())["brokers"]))
    in_sync = {"min.insync.replicas": str(max(1, replicas - 1))}
    response = await admin.create_topics(
        [
            NewTopic(
                address.topic(name),
                1 if name == "topology" else partitions,
                replicas,
                topic_configs={**_REQUIRED[name], **_TUNING.get(name, {}), **in_sync},
            )
            for name in names
        ]
    )
    for topic, code, message in response.topic_errors:
        if code not in (0, TopicAlreadyExistsError.errno):
            raise LedgerError(f"cannot create {topic}: {message or for_code(code).__name__}")
    return await _await_topics(admin, address, lambda topics: topics.keys() >= set(names))


async def _await_topics(admin: Any, address: Kafka, ready: Callable[[Topics], bool]) -> Topics:
    for _ in range(300):
        if ready(topics := await _describe(admin, address)):
            return topics
        await asyncio.sleep(0.1)
    raise LedgerError(
        f"the broker accepted a change to the topics of {address} but does not show it"
    )


async def _check_settings(admin: Any, address: Kafka, topics: Topics) -> None:
    names = {address.topic(name): name for name in topics}
    wanted = [ConfigResource(ConfigResourceType.TOPIC, topic) for topic in names]
    faults = []
    for response in await admin.describe_configs(wanted):
        for code, message, _, topic, entries in response.resources:
            if code:
                raise LedgerError(f"cannot read the settings of {topic}: {message}")
            settings = {entry[0]: entry[1] for entry in entries}
            required = dict(_REQUIRED[names[topic]])
            replicas = len(topics[names[topic]][0]["replicas"])
            if "retention.ms" in required and replicas > 2 > int(settings["min.insync.replicas"]):
                required["min.insync.replicas"] = "2"
            faults += [
                f"{topic} has {name}={settings[name]} and needs {name}={value}"
                for name, value in required.items()
                if settings[name] != value
            ]
    if faults:
        raise LedgerError(
            f"refusing topics that could lose data: {'; '.join(faults)}. "
            "Change them with kafka-configs.sh, or use another namespace"
        )


def _check_counts(address: Kafka, topics: Topics, count: int | None = None) -> int:
    # Nobody has a reason to add partitions to the control topic, so it remembers the count.
    count = count or len(topics.get("control") or topics["events"])
    for name, layout in topics.items():
        expected = 1 if name == "topology" else count
        if len(layout) != expected:
            raise LedgerError(
                f"the partition count has changed: {address.topic(name)} has {len(layout)} and not "
                f"{expected}, so a worker's events may no longer be in one order. "
                "Publish to a new namespace"
            )
    return count
