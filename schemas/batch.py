"""What reading a log gives, and what every projection folds."""

from typing import NamedTuple

from resledger.schemas.events import Event
from resledger.schemas.rows import Rejected


class EventBatch(NamedTuple):
    """A stretch of one partition: its events with their offsets, and what was not an event."""

    partition: int
    events: list[tuple[int, Event]]
    rejected: list[Rejected]
    end: int
