"""A worker's facts as plain values. Apart from `serialize`, as mypyc cannot compile a Struct."""

from msgspec import Struct

from resledger.projections.fold.log_point import LogPoint, Loss
from resledger.schemas.events import Kind, Status

SavedHold = tuple[str, int, int]  # The resource, the reservation and the sample.
# Its QOS, alias and billed amounts, whether it is estimated and double booked, and when it was last
# suspended and resumed. Most jobs have none of these.
SavedExtras = tuple[str | None, str | None, dict[str, int] | None, bool, bool, int, int]
SavedJob = tuple[
    tuple[int, int, bool],  # Its start, its last change, and whether it is a rerun.
    tuple[int, int],  # The offset and time at which it was placed.
    tuple[str | None, str | None, str | None],  # Its account, user and partition.
    dict[str, tuple[str, ...]] | None,
    list[SavedHold],
    SavedExtras | None,
]


class SavedFacts(Struct, gc=False, array_like=True):
    """The fields of a `Worker`."""

    status: Status
    capacity: dict[str, int]
    devices: dict[str, tuple[str, ...]]
    jobs: dict[str, SavedJob]
    ends: dict[str, int]
    losses: dict[str, int]
    latest_at: int
    declared_at: int
    status_at: int
    resynced_at: int
    reported_at: dict[str, int]
    frozen_since: LogPoint | None
    declared: LogPoint | None
    lost: dict[str, Loss]
    adopted: dict[str, LogPoint]
    kind: Kind
    reason: str | None
    accounted_until: int
