"""What every Kafka client that we open has in common: credentials, patience and plain errors."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from typing import Any, Final

from aiokafka.errors import KafkaConnectionError, KafkaError, KafkaTimeoutError

from resledger.schemas.errors import BadInput, LedgerError, Unreachable
from resledger.streams.log.address import Kafka
from resledger.streams.util.secrets import read_secret

DEADLINE_SECONDS: Final = 60  # aiokafka retries for ever, and someone should hear of that.

_MECHANISMS: Final = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


def client_options(address: Kafka) -> dict[str, Any]:
    return {"bootstrap_servers": list(address.servers), "client_id": "resledger", **security()}


def security() -> dict[str, Any]:
    """aiokafka's options for TLS and SASL, from the RESLEDGER_KAFKA_* variables."""

    def setting(name: str) -> str | None:
        return os.environ.get(f"RESLEDGER_KAFKA_{name}") or None

    username, password = setting("USERNAME"), read_secret("RESLEDGER_KAFKA_PASSWORD")
    mechanism = (setting("MECHANISM") or "SCRAM-SHA-512").upper()
    files = setting("CA_FILE"), setting("CERT_FILE"), setting("KEY_FILE")
    # On with any other setting, so that a password is never sent in the clear by oversight.
    tls = (setting("TLS") or ("on" if username or any(files) else "off")).lower()
    if tls not in ("on", "off"):
        raise BadInput("RESLEDGER_KAFKA_TLS must be on or off")
    if mechanism not in _MECHANISMS:
        raise BadInput(f"RESLEDGER_KAFKA_MECHANISM must be one of {', '.join(_MECHANISMS)}")
    if bool(username) != bool(password) or (setting("MECHANISM") and not username):
        raise BadInput("SASL needs both RESLEDGER_KAFKA_USERNAME and RESLEDGER_KAFKA_PASSWORD")
    options: dict[str, Any] = {
        "security_protocol": "SASL_" * bool(username) + ("SSL" if tls == "on" else "PLAINTEXT"),
        "ssl_context": _tls_context(*files) if tls == "on" else None,
    }
    if username:
        options.update(
            sasl_mechanism=mechanism, sasl_plain_username=username, sasl_plain_password=password
        )
    return options


@cache
def _tls_context(authority: str | None, certificate: str | None, key: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        named = ", ".join(filter(None, (authority, certificate, key)))
        raise BadInput(f"cannot load Kafka's TLS files ({named}): {error.strerror}") from None
    return context


async def stop_client(client: Any) -> None:
    """Without waiting long for a broker that is gone."""
    with suppress(TimeoutError, KafkaError):
        await asyncio.wait_for(client.stop(), 2)


@contextmanager
def plain_errors(address: Kafka) -> Iterator[None]:
    try:
        yield
    except KafkaConnectionError:
        secured = security()["security_protocol"] != "PLAINTEXT"
        raise Unreachable(
            f"cannot reach Kafka at {','.join(address.servers)}: check the address, that it "
            + (
                "is running, its certificate, and the RESLEDGER_KAFKA_* credentials"
                if secured
                else "is running (`resledger kafka` starts one), and whether it needs TLS or SASL"
            )
        ) from None
    except KafkaError as error:
        passing = error.retriable or isinstance(error, KafkaTimeoutError)
        raise (Unreachable if passing else LedgerError)(f"{address}: {error}") from None


@asynccontextmanager
async def with_deadline(address: Kafka, warning: str = "Check the broker") -> AsyncIterator[None]:
    try:
        with plain_errors(address):
            async with asyncio.timeout(DEADLINE_SECONDS):
                yield
    except TimeoutError:
        raise Unreachable(f"{address} gave no answer in {DEADLINE_SECONDS} s. {warning}") from None
