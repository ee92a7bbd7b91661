"""What a worker keeps up with the broker beside Faust: its lease, its checks and its progress."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Final

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import GroupAuthorizationFailedError, InvalidSessionTimeoutError, KafkaError

from resledger.schemas.errors import BadInput, LedgerError, Unreachable
from resledger.schemas.position import TOPOLOGY
from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka import topics
from resledger.streams.log.kafka.client import client_options, stop_client, with_deadline
from resledger.streams.worker.owned_shards import OwnedShards

logger = logging.getLogger(__name__)

_CHECK_SECONDS: Final = 10
_JOIN_SECONDS: Final = 5
_PROGRESS_SECONDS: Final = 2


async def keep_lease(
    owned: OwnedShards, address: Kafka, client_id: str, session_seconds: float
) -> None:
    """Own partitions only while the broker has lately confirmed that we are in the group.

    A worker that was paused or cut off has been replaced, and learns that from Faust too late.
    """
    seconds = session_seconds / 2
    answering: bool | None = None  # A new broker takes a moment to elect a coordinator.
    while True:
        with suppress(KafkaError, OSError, TimeoutError):
            async with topics.admin_client(address) as admin:
                while True:
                    asked_at = time.monotonic()
                    members = await asyncio.wait_for(topics.members(admin, address), seconds)
                    member = client_id in members
                    owned.lease(asked_at + seconds * member)
                    if answering is False:
                        logger.info("Kafka answers again.")
                    answering = True
                    await asyncio.sleep(min(1, seconds / 4) if member else 0.1)
        if answering:
            logger.warning("Kafka does not answer. Queries get 503 until it does.")
            answering = False
        await asyncio.sleep(0.5)


async def check_admission(owned: OwnedShards, address: Kafka, session_seconds: float) -> None:
    """Faust waits for ever when the broker refuses it, so a slow start asks the broker again."""
    await asyncio.sleep(_JOIN_SECONDS)
    if not owned.owns(TOPOLOGY):
        consumer = AIOKafkaConsumer(
            address.topic("control"),
            **client_options(address),
            group_id=address.topic("admission"),
            session_timeout_ms=round(session_seconds * 1000),
            enable_auto_commit=False,
        )
        try:
            await consumer.start()
        except InvalidSessionTimeoutError:
            raise BadInput(
                f"the broker refuses a --session-timeout of {session_seconds:g} s: it must be from "
                "the broker's group.min.session.timeout.ms (6 s by default) to its maximum"
            ) from None
        except GroupAuthorizationFailedError:
            raise LedgerError(f"Kafka's ACLs must allow the groups {address.topic('*')}") from None
        except KafkaError:
            pass  # The lease reports an outage.
        finally:
            await stop_client(consumer)
    await asyncio.Event().wait()


async def keep_checking(owned: OwnedShards, address: Kafka) -> None:
    """Stop if the topics are changed under a running worker."""
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        with suppress(Unreachable):
            async with with_deadline(address):
                await topics.check(address, owned.log.partitions)
            await owned.check_log()


async def show_progress(owned: OwnedShards, address: Kafka) -> None:
    """Commit offsets for Kafka's lag tools to show. Nothing reads them back."""
    places = {
        partition: TopicPartition(address.topic("events"), partition) for partition in owned.held
    }
    consumer = AIOKafkaConsumer(
        **client_options(address), group_id=address.topic("progress"), enable_auto_commit=False
    )
    try:
        async with with_deadline(address):
            await consumer.start()
        consumer.assign(list(places.values()))
        consumer.pause(*places.values())
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            position = owned.position
            if offsets := {place: position[p] for p, place in places.items() if owned.owns(p)}:
                async with with_deadline(address):
                    await consumer.commit(offsets)
    finally:
        await stop_client(consumer)
