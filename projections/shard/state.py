"""A shard's state as plain values, which is what a checkpoint holds. `snapshot` converts."""

from msgspec import Struct

from resledger.projections.drift.evidence import Gauge, Trail
from resledger.projections.fold.log_point import LogPoint, Loss
from resledger.schemas.events import Status
from resledger.schemas.rows import Episode, FindingRow, RoundRow

SavedHold = tuple[str, int, int]  # The resource, the reservation and the sample.
SavedJob = tuple[
    tuple[int, int],  # Its start and its last change.
    tuple[int, int],  # The offset and time at which it was placed.
    tuple[str | None, str | None, str | None],  # Its account, user and partition.
    dict[str, tuple[str, ...]] | None,
    list[SavedHold],
]


class SavedFacts(Struct, gc=False, array_like=True):
    """The fields of a `Worker`."""

    status: Status
    capacity: dict[str, int]
    devices: dict[str, tuple[str, ...]]
    jobs: dict[str, SavedJob]
    ends: dict[str, int]
    latest_at: int
    declared_at: int
    status_at: int
    resynced_at: int
    reported_at: dict[str, int]
    frozen_since: LogPoint | None
    declared: LogPoint | None
    lost: dict[str, Loss]
    adopted: dict[str, LogPoint]


class SavedWorker(Struct, gc=False, array_like=True):
    name: str
    facts: SavedFacts
    frozen_pool: dict[str, int]
    overloads: dict[str, LogPoint]
    trail: Trail
    gauges: list[Gauge]


class SavedShard(Struct):
    counts: dict[str, int]
    rounds: list[RoundRow]
    findings: list[FindingRow]
    episodes: list[Episode]
    unpublished: list[str]  # The workers whose rows are.
