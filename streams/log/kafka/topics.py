"""A namespace's topics: creating them safely, and refusing any that would lose events."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, Final

from aiokafka.admin import NewTopic
from aiokafka.errors import (
    InvalidConfigurationError,
    InvalidReplicationFactorError,
    InvalidRequestError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
)

from resledger.schemas.errors import BadInput, LedgerError
from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka import replicas, settings
from resledger.streams.log.kafka.admin import (
    Layout,
    admin_client,
    create_topics,
    delete_topics,
    layout,
    members,
    topic_settings,
)
from resledger.streams.log.kafka.errors import Denied
from resledger.streams.log.kafka.settings import LOG, REQUIRED

logger = logging.getLogger(__name__)

DEFAULT_PARTITIONS: Final = 12

_REFUSED_SETTINGS: Final = [
    error.errno for error in (InvalidConfigurationError, InvalidRequestError, PolicyViolationError)
]


async def count_partitions(address: Kafka) -> int:
    """The partition count of a log that must already exist. Changes nothing."""
    async with admin_client(address) as admin:
        found = await _describe(admin, address)
    _check_visible(address, found, LOG, "Read")
    if not found.replicas.keys() >= set(LOG):
        raise BadInput(f"{address} has no log: check the namespace, or publish to it first")
    return _check_counts(address, found)


async def prepare(address: Kafka, partitions: int | None, *, derived: bool = False) -> int:
    """Create whichever topics are missing, check them all, and return the partition count.

    Unless the `derived` topics are needed too, it does without what a writer's ACLs deny it.
    """
    needed = list(REQUIRED if derived else LOG)
    async with admin_client(address) as admin:
        found = await _describe(admin, address)
        _check_visible(address, found, needed, "Describe" if derived else "Write")
        copies = await replicas.needed(admin, address, found)
        must_see = set(needed if derived else ())  # The topics whose settings have to be checked.

        async def create(names: list[str], count: int) -> Layout:
            made, left_out = await _create(admin, address, names, count, copies, needed)
            must_see.update(left_out.intersection(LOG))
            return await _await_topics(admin, address, made.issubset)

        if "events" not in found.replicas:
            counts = [len(some) for name, some in found.replicas.items() if name != "topology"]
            count = counts[0] if counts else partitions or DEFAULT_PARTITIONS
            found = await create(["events"], count)
        count = len(found.replicas["events"])
        if partitions not in (None, count):
            raise BadInput(f"{address} has {count} partitions, and a log's count cannot change")
        _check_replicas(address, found, copies)
        await _check_settings(admin, address, found, must_see)
        if missing := [one for one in REQUIRED if one not in {*found.replicas, *found.hidden}]:
            found = await create(missing, count)
            await _check_settings(admin, address, found, must_see)
    return _check_counts(address, found)


async def check(address: Kafka, partitions: int) -> None:
    """Refuse topics that are no longer as `prepare` left them. Changes nothing."""
    async with admin_client(address) as admin:
        found = await _describe(admin, address)
        _check_visible(address, found, REQUIRED, "Describe")
        if missing := [address.topic(name) for name in REQUIRED if name not in found.replicas]:
            raise LedgerError(f"{', '.join(missing)} was deleted while the worker ran")
        await _check_settings(admin, address, found, REQUIRED)
    _check_counts(address, found, partitions)


async def recreate(address: Kafka, names: Sequence[str]) -> None:
    """Delete these topics and create them empty, unless the namespace has a running worker."""
    async with admin_client(address) as admin:
        if running := await members(admin, address.topic("workers")):
            raise LedgerError(f"{address} has running workers ({len(running)}): stop them first")
        await delete_topics(admin, [address.topic(name) for name in names])
        await _await_topics(admin, address, lambda present: present.isdisjoint(names))
    await prepare(address, None, derived=True)


async def _describe(admin: Any, address: Kafka) -> Layout:
    """With the topics under their short names."""
    names = {address.topic(name): name for name in REQUIRED}
    found = await layout(admin, names)
    return found._replace(
        replicas={names[topic]: some for topic, some in found.replicas.items()},
        hidden={names[topic] for topic in found.hidden},
    )


async def _create(
    admin: Any, address: Kafka, names: list[str], partitions: int, copies: int, needed: list[str]
) -> tuple[set[str], set[str]]:
    """Returns those that now exist, and those that had to do without some setting."""
    asked = {name: settings.wanted(name, copies) for name in names}
    made: set[str] = set()
    left_out: dict[str, list[str]] = {}
    while asked:
        short = {address.topic(name): name for name in asked}
        new = [
            NewTopic(topic, 1 if name == "topology" else partitions, copies, None, asked[name])
            for topic, name in short.items()
        ]
        for topic, code, message in await create_topics(admin, new):
            name = short[topic]
            config = asked.pop(name)
            if code in (0, TopicAlreadyExistsError.errno):
                made.add(name)
            elif code == TopicAuthorizationFailedError.errno:
                if name in needed:
                    raise Denied("Create", f"the topic {topic}, which does not exist")
            elif code in _REFUSED_SETTINGS and (
                some := settings.dispensable(name, config, message)
            ):
                asked[name] = {key: value for key, value in config.items() if key not in some}
                left_out.setdefault(name, []).extend(some)
            elif code == InvalidReplicationFactorError.errno:
                raise LedgerError(
                    f"cannot create {topic} with {copies} replicas: {message.rstrip('.')}. "
                    "Start every broker, or accept fewer with RESLEDGER_KAFKA_REPLICAS"
                )
            else:
                raise LedgerError(f"cannot create {topic}: {message}")
    if left_out:
        listed = (f"{', '.join(some)} of {address.topic(one)}" for one, some in left_out.items())
        logger.info("Kafka refused these settings, and chose its own: %s.", "; ".join(listed))
    return made, set(left_out)


async def _await_topics(admin: Any, address: Kafka, ready: Callable[[set[str]], bool]) -> Layout:
    for _ in range(300):
        found = await _describe(admin, address)
        if ready(set(found.replicas)):
            return found
        await asyncio.sleep(0.1)
    raise LedgerError(
        f"the broker accepted a change to the topics of {address} but does not show it"
    )


def _check_visible(address: Kafka, found: Layout, names: Collection[str], operation: str) -> None:
    if hidden := [address.topic(name) for name in names if name in found.hidden]:
        raise Denied(operation, f"the topic{'s' * (len(hidden) > 1)} {', '.join(hidden)}")


def _check_replicas(address: Kafka, found: Layout, copies: int) -> None:
    for name in LOG:
        if (fewest := min(map(len, found.replicas.get(name, [])), default=copies)) < copies:
            raise LedgerError(
                f"refusing topics that could lose data: {address.topic(name)} has a replication "
                f"factor of {fewest} and needs {copies}. Add replicas with kafka-reassign-"
                f"partitions.sh, or accept that with RESLEDGER_KAFKA_REPLICAS={fewest}"
            )


async def _check_settings(
    admin: Any, address: Kafka, found: Layout, must_see: Collection[str]
) -> None:
    names = {address.topic(name): name for name in found.replicas}
    faults = []
    for topic, shown in (await topic_settings(admin, names)).items():
        name = names[topic]
        if shown is not None:
            copies = min(len(found.replicas[name][0]), replicas.chosen() or settings.REPLICAS)
            faults += [f"{topic} {fault}" for fault in settings.faults(name, shown, copies)]
        elif name in must_see:
            raise Denied("DescribeConfigs", f"the topic {topic}")
    if faults:
        raise LedgerError(
            f"refusing topics that could lose data: {'; '.join(faults)}. "
            "Change them with kafka-configs.sh, or use another namespace"
        )


def _check_counts(address: Kafka, found: Layout, count: int | None = None) -> int:
    # Nobody has a reason to add partitions to the control topic, so it remembers the count.
    count = count or len(found.replicas.get("control") or found.replicas["events"])
    for name, partitions in found.replicas.items():
        expected = 1 if name == "topology" else count
        if len(partitions) != expected:
            raise LedgerError(
                f"the partition count has changed: {address.topic(name)} has {len(partitions)} and "
                f"not {expected}, so a worker's events may no longer be in one order. "
                "Publish to a new namespace"
            )
    return count
