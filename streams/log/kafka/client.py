"""What every Kafka client that we open has in common: its options, patience and plain errors."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any, Final, TypeVar

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import (
    ClusterAuthorizationFailedError,
    GroupAuthorizationFailedError,
    KafkaError,
    KafkaTimeoutError,
    SaslAuthenticationFailed,
    TopicAuthorizationFailedError,
    TransactionalIdAuthorizationFailed,
    UnsupportedSaslMechanismError,
)

from resledger.schemas.errors import LedgerError, Unreachable
from resledger.streams.log.address import Kafka
from resledger.streams.log.kafka.connections import Connections, NoServer
from resledger.streams.log.kafka.errors import Denied, Refused
from resledger.streams.log.kafka.security import security

T = TypeVar("T")

DEADLINE_SECONDS: Final = 60  # aiokafka retries for ever, and someone should hear of that.
# A leader that is cut off from its cluster, and not from us, never says that it was replaced.
METADATA_AGE_MS: Final = 15_000

_STOP_SECONDS: Final = 2
_RETRY_SECONDS: Final = 0.2
_ours: Final = ContextVar("ours", default=False)  # A client's own tasks inherit it.


def _is_wanted(_: logging.LogRecord) -> bool:
    """aiokafka logs each retry as an error. Ours are shown only if its logger is given a level."""
    return not _ours.get() or logging.getLogger("aiokafka").level != logging.NOTSET


for _name in list(logging.root.manager.loggerDict):
    if _name.partition(".")[0] == "aiokafka":
        logging.getLogger(_name).addFilter(_is_wanted)


def new_client(kind: Callable[..., Any], address: Kafka, **options: Any) -> Any:
    """A producer, consumer or admin client. Call this and start it under `plain_errors`."""
    client = kind(
        bootstrap_servers=list(address.servers),
        client_id="resledger",
        metadata_max_age_ms=METADATA_AGE_MS,
        **security(),
        **options,
    )
    Connections.take_over(connections(client))
    return client


def connections(client: Any) -> Any:
    return getattr(client, "client", None) or client._client


@asynccontextmanager
async def open_consumer(address: Kafka, *topics: str, **options: Any) -> AsyncIterator[Any]:
    consumer = new_client(AIOKafkaConsumer, address, enable_auto_commit=False, **options)
    try:
        async with with_deadline(address):
            if topics:
                consumer.subscribe(topics)
            await consumer.start()
        yield consumer
    finally:
        # In a task, because aiokafka's `stop` can both swallow a cancellation and raise its own.
        stopping = asyncio.ensure_future(consumer.stop())
        stopping.add_done_callback(ignore_failure)
        try:
            await asyncio.wait([stopping], timeout=_STOP_SECONDS)
        finally:
            await connections(consumer).close()


def ignore_failure(future: asyncio.Future[Any]) -> None:
    if not future.cancelled():
        future.exception()


def is_passing(error: BaseException | None) -> bool:
    """Whether trying again may help. aiokafka wraps some such errors in one that says not."""
    return isinstance(error, KafkaError) and bool(
        error.retriable or isinstance(error, KafkaTimeoutError) or is_passing(error.__cause__)
    )


def explain(address: Kafka, error: Any, operation: str = "Describe") -> LedgerError:
    """aiokafka's error in plain words. `operation` is what was being done to a topic."""
    servers = ",".join(address.servers)
    match error:
        case NoServer() if security()["security_protocol"] == "PLAINTEXT":
            return Unreachable(
                f"cannot reach Kafka at {servers}: check the address, that it is running "
                "(`resledger kafka` starts one), and whether it needs TLS or SASL"
            )
        case NoServer():
            return Unreachable(
                f"cannot reach Kafka at {servers}: check the address, that it is running, "
                "its certificate, and the RESLEDGER_KAFKA_* credentials"
            )
        case SaslAuthenticationFailed():
            return Unreachable(f"Kafka at {servers} refuses the RESLEDGER_KAFKA_* credentials")
        case UnsupportedSaslMechanismError():
            return Unreachable(
                f"Kafka at {servers} does not offer the SASL mechanism "
                f"{security()['sasl_mechanism']}: set RESLEDGER_KAFKA_MECHANISM"
            )
        case TopicAuthorizationFailedError():
            named = error.args[0] if error.args else address.topic("*")
            topics = named if isinstance(named, str) else ", ".join(sorted(named))
            return Denied(operation, f"the topic {topics}")
        case GroupAuthorizationFailedError():
            return Denied("Read", f"the groups {address.topic('*')}")
        case TransactionalIdAuthorizationFailed():
            return Denied("Write", f"the transactional ids {address.topic('*')}")
        case ClusterAuthorizationFailedError():
            return Denied("Write", f"the topics {address.topic('*')}")
    if is_passing(error):
        return Unreachable(f"{address} has lost a broker or a leader ({type(error).__name__})")
    if type(error) is KafkaError and isinstance(error.__cause__, KafkaError):
        return explain(address, error.__cause__, operation)
    return Refused(f"{address}: {error}")


@contextmanager
def plain_errors(address: Kafka, operation: str = "Describe") -> Iterator[None]:
    token = _ours.set(True)
    try:
        yield
    except KafkaError as error:
        raise explain(address, error, operation) from None
    finally:
        _ours.reset(token)


@asynccontextmanager
async def with_deadline(
    address: Kafka, operation: str = "Describe", warning: str = "Check its brokers"
) -> AsyncIterator[None]:
    try:
        with plain_errors(address, operation):
            async with asyncio.timeout(DEADLINE_SECONDS):
                yield
    except TimeoutError:
        raise Unreachable(f"{address} gave no answer in {DEADLINE_SECONDS} s. {warning}") from None


async def retrying(attempt: Callable[[], Awaitable[T]]) -> T:
    """Wait out a broker's death or an election. The caller sets the deadline."""
    while True:
        try:
            return await attempt()
        except TimeoutError:  # aiokafka's own. A deadline arrives as a cancellation.
            pass
        except KafkaError as error:
            if not is_passing(error):
                raise
        await asyncio.sleep(_RETRY_SECONDS)
