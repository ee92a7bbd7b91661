"""The ledger's and the scheduler's figures over time, for the `history` table and the chart.

Every series has some, so they are packed into bytes, which take a fifth of what objects would.
"""

from struct import Struct
from typing import Final

from resledger.projections.drift.state import Series
from resledger.projections.fold.fixed_point import exact, scale
from resledger.schemas.amounts import Amount
from resledger.schemas.events import MAX_LONG

Point = tuple[int, Amount, Amount | None, bool]  # The time, both figures, and if it was frozen.

_POINT: Final = Struct("<qqq??B")  # A multiple of 3 bytes, so its base64 compresses well.
# A figure that is too large for fixed point, past 4 * 10^12, is kept in whole units and flagged.
_LARGEST: Final = 2**62 - 1
_WHOLE_LEDGER: Final = 1
_WHOLE_REPORTED: Final = 2
_pack: Final = _POINT.pack
_RECENT_BYTES: Final = 24 * _POINT.size
_INCIDENT_BYTES: Final = 96 * _POINT.size


def plot(series: Series, at: int, ledger: int, reported: int | None, frozen: bool) -> None:
    told, flags = reported or 0, 0
    if ledger > _LARGEST:
        ledger, flags = min(ledger // scale(series.resource), MAX_LONG), _WHOLE_LEDGER
    if abs(told) > _LARGEST:
        told, flags = told // scale(series.resource), flags | _WHOLE_REPORTED
    point = _pack(at, ledger, told, reported is not None, frozen, flags)
    recent, run = series.recent + point, series.run
    if run and run.is_episode:
        incident = series.incident
        if not incident or _POINT.unpack(incident[-_POINT.size :])[0] < run.first_seen:
            series.incident = recent
        elif len(incident) < _INCIDENT_BYTES:
            series.incident += point
    series.recent, series.frozen = recent[-_RECENT_BYTES:], frozen


def points(series: Series) -> list[Point]:
    """In order of time, with the last one plotted at each."""
    resource, packed = series.resource, series.incident + series.recent
    by_time: dict[int, Point] = {}
    for at, ledger, reported, was_reported, frozen, flags in _POINT.iter_unpack(packed):
        ours = ledger if flags & _WHOLE_LEDGER else exact(resource, ledger)
        theirs = reported if flags & _WHOLE_REPORTED else exact(resource, reported)
        by_time[at] = at, ours, theirs if was_reported else None, frozen
    return [by_time[at] for at in sorted(by_time)]
