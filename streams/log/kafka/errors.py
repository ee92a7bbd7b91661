"""The failures on Kafka that a caller treats apart. Importing them loads no Kafka client."""

from resledger.schemas.errors import LedgerError


class NoTopic(LedgerError):
    pass


class Refused(LedgerError):
    """Kafka answered, and would not do it."""


class Denied(Refused):
    """An ACL is missing."""

    def __init__(self, operation: str, resource: str) -> None:
        super().__init__(operation, resource)  # As given, so that it can be pickled.

    def __str__(self) -> str:
        return "a Kafka ACL is missing: this user needs {} on {}".format(*self.args)


class TooLarge(Refused):
    """A batch of records is over its topic's limit."""
