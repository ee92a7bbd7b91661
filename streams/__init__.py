"""What moves events: logs, the producer, stream workers, checkpoints and replay."""

from resledger.schemas.position import Position
from resledger.streams.blocking_producer import BlockingProducer
from resledger.streams.producer import Producer

__all__ = ["BlockingProducer", "Position", "Producer"]
