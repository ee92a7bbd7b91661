"""The ledger's and the scheduler's figures over time, for the `history` table and the chart.

Every series has some, so they are packed into bytes, which take a fifth of what objects would.
"""

from struct import Struct
from typing import Final

from resledger.projections.drift.state import Series
from resledger.schemas.events import MAX_LONG

Point = tuple[int, int, int | None, bool]  # The time, both figures, and whether it was frozen.

_POINT: Final = Struct("<qqq??x")  # Padded to a multiple of 3, so its base64 compresses well.
_pack: Final = _POINT.pack
_RECENT_BYTES: Final = 24 * _POINT.size
_INCIDENT_BYTES: Final = 96 * _POINT.size


def plot(series: Series, at: int, ledger: int, reported: int | None, frozen: bool) -> None:
    point = _pack(at, min(ledger, MAX_LONG), reported or 0, reported is not None, frozen)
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
    by_time = {
        at: (at, ledger, reported if was_reported else None, frozen)
        for at, ledger, reported, was_reported, frozen in _POINT.iter_unpack(
            series.incident + series.recent
        )
    }
    return [by_time[at] for at in sorted(by_time)]
