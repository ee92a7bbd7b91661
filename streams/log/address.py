"""The places that `--from` and `--to` can name."""

import os
import re
from pathlib import Path
from typing import Final, NamedTuple

from resledger.schemas.errors import BadInput

_HOST_AND_PORT: Final = r"(?:[\w.-]+|\[[0-9a-f:]+\]):[0-9]{1,5}"
_KAFKA: Final = re.compile(
    rf"kafka://({_HOST_AND_PORT}(?:,{_HOST_AND_PORT})*)/([\w-][\w.-]{{0,199}})/?", re.A | re.I
)


class Kafka(NamedTuple):
    servers: tuple[str, ...]
    namespace: str

    def topic(self, name: str) -> str:
        return f"{self.namespace}.{name}"

    def __str__(self) -> str:
        return f"kafka://{','.join(self.servers)}/{self.namespace}"


class Embedded(NamedTuple):
    path: Path

    def __str__(self) -> str:
        return str(self.path)


class EventsFile(NamedTuple):
    path: Path | None  # None is standard input or output.

    @property
    def is_avro(self) -> bool:
        return self.path is not None and self.path.suffix.lower() == ".avro"

    def __str__(self) -> str:
        return str(self.path or "-")


class Service(NamedTuple):
    url: str

    def __str__(self) -> str:
        return self.url


LogAddress = Kafka | Embedded
SourceAddress = LogAddress | EventsFile
Address = SourceAddress | Service


def parse_address(place: str | os.PathLike[str]) -> Address:
    text = os.fspath(place)
    if text == "-":
        return EventsFile(None)
    if "://" in text and "@" in text:
        raise BadInput("an address cannot hold a user name or password")
    if text.lower().startswith(("http://", "https://")):
        return Service(text.rstrip("/"))
    if "://" in text:
        if match := _KAFKA.fullmatch(text):
            servers = tuple(match[1].split(","))
            if all(0 < int(server.rpartition(":")[2]) < 1 << 16 for server in servers):
                return Kafka(servers, match[2])
        raise BadInput(
            f"{text} is not kafka://HOST:PORT/NAMESPACE, such as kafka://127.0.0.1:9092/prod"
        )
    path = Path(text)
    if path.suffix.lower() == ".db":
        return Embedded(path)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".avro"):
        return EventsFile(path)
    raise BadInput(
        f"cannot tell what {text!r} is: name a .jsonl or .avro file, - for JSON lines in a pipe, "
        "an embedded log (.db) or kafka://HOST:PORT/NAMESPACE"
    )


def parse_source(place: str | os.PathLike[str]) -> SourceAddress:
    address = parse_address(place)
    if isinstance(address, Service):
        raise BadInput(f"{address} is a service, which has tables and no events: name its log")
    return address


def parse_log(place: str | os.PathLike[str]) -> LogAddress:
    address = parse_source(place)
    if isinstance(address, EventsFile):
        raise BadInput(
            f"{address} is a file, not a log: name a .db or kafka:// log. "
            "`resledger publish` copies a file into one"
        )
    return address
