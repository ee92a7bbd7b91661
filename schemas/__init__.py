"""Typed events and table rows, with their Avro and JSON forms."""

from resledger.schemas.avro import decode, encode
from resledger.schemas.errors import BadInput, BufferFull, InvalidEvent, LedgerError, Unavailable
from resledger.schemas.events import (
    Event,
    JobFinished,
    JobResized,
    JobStarted,
    ListedJob,
    PartitionDefined,
    PartitionRemoved,
    PoolReported,
    ReservationDefined,
    ReservationRemoved,
    Resync,
    Round,
    Rusage,
    WorkerDeclared,
    WorkerStatus,
)
from resledger.schemas.json_form import from_json, to_json
from resledger.schemas.times import Micros, micros, now

__all__ = [
    "BadInput",
    "BufferFull",
    "Event",
    "InvalidEvent",
    "JobFinished",
    "JobResized",
    "JobStarted",
    "LedgerError",
    "ListedJob",
    "Micros",
    "PartitionDefined",
    "PartitionRemoved",
    "PoolReported",
    "ReservationDefined",
    "ReservationRemoved",
    "Resync",
    "Round",
    "Rusage",
    "Unavailable",
    "WorkerDeclared",
    "WorkerStatus",
    "decode",
    "encode",
    "from_json",
    "micros",
    "now",
    "to_json",
]
