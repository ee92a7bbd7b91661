"""The failures that a user can act on. Each message names its cause."""


class LedgerError(Exception):
    """Something outside the caller's input went wrong."""


class Unavailable(LedgerError):
    """There is no right answer yet. Asking again shortly may give one."""


class BadInput(LedgerError):
    """An address, option, query or file cannot be used as given."""


class InvalidEvent(BadInput):
    """An event breaks the contract. `reason` is a short name to count it under."""

    def __init__(self, message: str, reason: str = "invalid") -> None:
        super().__init__(message)
        self.reason = reason
