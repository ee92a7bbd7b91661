"""Where in the log something happened, kept so that a finding can say where it began."""

from msgspec import Struct


class LogPoint(Struct, frozen=True, order=True, gc=False, array_like=True):
    offset: int
    at: int


class Loss(Struct, frozen=True, gc=False, array_like=True):
    place: LogPoint
    seen_at: int  # The job's last change.
