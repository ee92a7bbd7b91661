"""How many replicas a log must have: as many as its cluster allows, up to three."""

from typing import Any

from aiokafka.admin import NewTopic
from aiokafka.errors import PolicyViolationError

from resledger.schemas.errors import BadInput
from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka.admin import Layout, broker_setting, create_topics
from resledger.streams.log.kafka.security import setting
from resledger.streams.log.kafka.settings import REPLICAS


def chosen() -> int | None:
    """The count that the user has set instead."""
    text = setting("REPLICAS")
    if text and not (text.isdecimal() and len(text) < 3 and int(text)):
        raise BadInput("RESLEDGER_KAFKA_REPLICAS must be a number from 1 to 99")
    return int(text) if text else None


async def needed(admin: Any, address: Kafka, found: Layout) -> int:
    """Metadata leaves out a broker that is down, so look for other signs of it."""
    if count := chosen():
        return count
    holders = {node for topic in found.replicas.values() for nodes in topic for node in nodes}
    count = len(holders.union(found.brokers))
    if count < REPLICAS:  # This also tells of a broker that has yet to start for the first time.
        count = max(
            count, int(await broker_setting(admin, "offsets.topic.replication.factor") or 1)
        )
    while count < REPLICAS and await _has_room(admin, address, count + 1):
        count += 1
    return min(count, REPLICAS)


async def _has_room(admin: Any, address: Kafka, replicas: int) -> bool:
    """The controller places replicas on brokers that are down, and then consults its policy."""
    trial = NewTopic(address.topic("trial"), 1, replicas)
    ((_, code, _),) = await create_topics(admin, [trial], validate_only=True)
    return code in (0, PolicyViolationError.errno)
