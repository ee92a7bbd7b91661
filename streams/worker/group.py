"""What a worker keeps up with the broker beside Faust: its lease, its checks and its progress."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final

from aiokafka import TopicPartition
from aiokafka.errors import InvalidSessionTimeoutError

from resledger.schemas.errors import BadInput, Unreachable
from resledger.schemas.position import TOPOLOGY
from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka import topics
from resledger.streams.log.kafka.admin import admin_client, members
from resledger.streams.log.kafka.client import open_consumer, plain_errors, with_deadline
from resledger.streams.log.kafka.errors import Denied, Refused
from resledger.streams.worker.owned_shards import OwnedShards

logger = logging.getLogger(__name__)

_ASK_SECONDS: Final = 10
_QUIET_SECONDS: Final = 10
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
    trouble: str | None = None
    confirmed_at = time.monotonic()

    def report(present: str | None) -> None:
        nonlocal trouble
        # A rebalance or an election takes a moment, and is no news.
        if present != trouble and not (
            present and time.monotonic() < confirmed_at + _QUIET_SECONDS
        ):
            if present:
                logger.warning("%s. Queries get 503 until that changes.", present)
            else:
                logger.info("Kafka confirms that this worker is in its group.")
            trouble = present

    while True:
        with _unless_denied(), suppress(TimeoutError), plain_errors(address):
            async with admin_client(address) as admin:
                while True:
                    asked_at = time.monotonic()
                    async with asyncio.timeout(min(seconds, _ASK_SECONDS)):
                        member = client_id in await members(admin, address.topic("workers"))
                    owned.lease(asked_at + seconds * member)
                    confirmed_at = asked_at if member else confirmed_at
                    report(None if member else "This worker is not in its consumer group")
                    await asyncio.sleep(min(1, seconds / 4) if member else 0.1)
        report("Kafka's group coordinator does not answer")
        await asyncio.sleep(0.5)


async def check_admission(owned: OwnedShards, address: Kafka, session_seconds: float) -> None:
    """Faust waits for ever when the broker refuses it, so a slow start asks the broker again."""
    await asyncio.sleep(_JOIN_SECONDS)
    if not owned.owns(TOPOLOGY):
        group, timeout = address.topic("admission"), round(session_seconds * 1000)
        try:
            async with open_consumer(
                address, address.topic("control"), group_id=group, session_timeout_ms=timeout
            ):
                pass
        except Unreachable:
            pass  # The lease reports an outage.
        except Refused as error:
            if isinstance(error, Denied):
                raise
            if isinstance(error.__context__, InvalidSessionTimeoutError):
                raise BadInput(
                    f"the broker refuses a --session-timeout of {session_seconds:g} s: it must be "
                    "from the broker's group.min.session.timeout.ms (6 s by default) to its maximum"
                ) from None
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
    async with open_consumer(address, group_id=address.topic("progress")) as consumer:
        consumer.assign(list(places.values()))
        consumer.pause(*places.values())
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            position = owned.position
            if offsets := {place: position[p] for p, place in places.items() if owned.owns(p)}:
                with _unless_denied():
                    async with with_deadline(address, "Read"):
                        await consumer.commit(offsets)


@contextmanager
def _unless_denied() -> Iterator[None]:
    """Pass over a failure of Kafka, unless it is one that only an operator can put right."""
    try:
        yield
    except Denied:
        raise
    except (Refused, Unreachable) as error:
        logger.debug("Passed over: %s.", error)
