"""Giving Faust's own Kafka clients the credentials and the connections that ours have."""

import asyncio
import logging
from typing import Any, Final

import faust
from aiokafka.errors import TopicAuthorizationFailedError
from faust.auth import OAuthCredentials
from faust.transport.drivers import aiokafka as driver

from resledger.streams.log.kafka.client import connections
from resledger.streams.log.kafka.connections import Connections
from resledger.streams.log.kafka.security import security

_ANSWER_SECONDS: Final = 30
_logger: Final = logging.getLogger("faust.clients")  # Or Faust would log its routine as ours.


def credentials() -> Any:
    options = security()
    tls = options["ssl_context"]
    if provider := options.get("sasl_oauth_token_provider"):
        return OAuthCredentials(oauth_cb=provider, ssl_context=tls)
    if "sasl_mechanism" in options:
        return faust.SASLCredentials(
            username=options["sasl_plain_username"],
            password=options["sasl_plain_password"],
            mechanism=options["sasl_mechanism"],
            ssl_context=tls,
        )
    return faust.SSLCredentials(tls) if tls else None


def install(app: Any) -> None:
    app.transport.Consumer = _Consumer
    app.transport.Producer = _Producer
    for logger in _logger, logging.getLogger("faust.transport.consumer"):
        logger.addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """Faust stops at a missing ACL, which we then name, so its tracebacks add nothing."""
    return not (record.exc_info and isinstance(record.exc_info[1], TopicAuthorizationFailedError))


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    logger = _logger

    def _create_worker_consumer(self, transport: Any) -> Any:
        consumer = super()._create_worker_consumer(transport)
        Connections.take_over(client := connections(consumer))
        # Each request still has a limit, which allows for a join that waits out a rebalance.
        conf = self.app.conf
        seconds = max(conf.broker_session_timeout, conf.broker_rebalance_timeout) + _ANSWER_SECONDS
        client._request_timeout_ms = round(1000 * seconds)
        return consumer


class _Consumer(driver.Consumer):
    logger = _logger

    def _new_consumer_thread(self) -> Any:
        # A thread that crashes closes a loop of its own making, and stopping it then fails.
        kept = asyncio.new_event_loop()
        return _ConsumerThread(self, loop=self.loop, thread_loop=kept, beacon=self.beacon)


class _Producer(driver.Producer):
    logger = _logger

    def _new_producer(self, transactional_id: str | None = None) -> Any:
        producer = super()._new_producer(transactional_id)
        Connections.take_over(connections(producer))
        return producer
