"""The failures that a user can act on. Each message names its cause."""

from typing import Literal

Reason = Literal[
    "undecodable",
    "unknown-schema",
    "invalid",
    "future",
    "too-large",
    "wrong-key",
    "wrong-partition",
    "wrong-topic",
]


class LedgerError(Exception):
    """Something outside the caller's input went wrong."""


class Unavailable(LedgerError):
    """There is no right answer yet. Asking again shortly may give one."""


class Unreachable(LedgerError):
    """Kafka did not answer. A running worker waits and tries again."""


class BufferFull(LedgerError):
    """A producer has more waiting than it may keep, so it did not take these events."""


class BadInput(LedgerError):
    """An address, option, query or file cannot be used as given."""


class InvalidEvent(BadInput):
    """An event breaks the contract. `reason` is a short name to count it under."""

    def __init__(self, message: str, reason: Reason = "invalid") -> None:
        super().__init__(message)
        self.reason = reason
