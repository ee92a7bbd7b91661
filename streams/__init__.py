"""What moves events: logs, the producer, stream workers, checkpoints and replay."""

from resledger.schemas.position import Position
from resledger.streams.producer import Producer

__all__ = ["Position", "Producer"]
