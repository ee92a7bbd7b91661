"""What every Kafka client that we open has in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiokafka.errors import KafkaConnectionError, KafkaError

from resledger.schemas.errors import LedgerError
from resledger.streams.address import Kafka


def client_options(address: Kafka) -> dict[str, Any]:
    return {"bootstrap_servers": list(address.servers), "client_id": "resledger"}


@contextmanager
def plain_errors(address: Kafka) -> Iterator[None]:
    try:
        yield
    except KafkaConnectionError:
        raise LedgerError(
            f"cannot reach Kafka at {','.join(address.servers)}: check the address and that the "
            "broker is running (`resledger kafka` starts a local one)"
        ) from None
    except KafkaError as error:
        raise LedgerError(f"{address}: {error}") from None
