"""Dividing a period into the hours, days or months of a time zone."""

from datetime import datetime, timedelta, tzinfo
from typing import Final, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from resledger.projections.history.question import Bucket, Database, Extent
from resledger.schemas.errors import BadInput
from resledger.schemas.times import END_OF_TIME, HOUR, SECOND, as_datetime

MAX_BUCKETS: Final = 100_000


class Buckets(NamedTuple):
    """They are nearly even, so division finds those that a span may meet, for a join to test."""

    table: str
    origin: int
    width: int
    slack: int  # How far an edge may be from where even ones would be.

    def split(self, spans: str) -> str:
        """SQL for spans from `a` to `b`, cut at the edges, each with its `bucket`'s start."""
        places = f"generate_series({self._first}, {self._last})"
        return f"""(
            SELECT spans.* REPLACE (if(a < bucket, bucket, a) AS a,
                if(b > bucket_end, bucket_end, b) AS b), bucket
            FROM (SELECT *, unnest({places}) AS place FROM {spans}) spans
            JOIN {self.table} USING (place) WHERE a < bucket_end AND b > bucket
        )"""

    @property
    def may_split(self) -> str:
        """SQL that is false only for a span that lies in one bucket."""
        return f"{self._first} != {self._last}"

    @property
    def _first(self) -> str:
        return f"(a - {self.origin + self.slack}::BIGINT) // {self.width}"

    @property
    def _last(self) -> str:
        return f"(b - 1 - ({self.origin - self.slack})::BIGINT) // {self.width}"


def buckets_for(database: Database, extent: Extent, size: Bucket, zone: str) -> Buckets:
    edges = _edges(extent.first, extent.last, size, zone_named(zone))
    width = (edges[-1] - edges[0]) // (len(edges) - 1)
    slack = max(abs(edge - edges[0] - place * width) for place, edge in enumerate(edges))
    columns = {"place": list(range(len(edges) - 1)), "bucket": edges[:-1], "bucket_end": edges[1:]}
    return Buckets(database.given(columns), edges[0], width, slack)


def zone_named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise BadInput(f"{name!r:.60} is not a time zone such as UTC or Europe/Oslo") from None


def _edges(first: int, last: int, size: Bucket, zone: tzinfo) -> list[int]:
    if last - first > MAX_BUCKETS * HOUR * {"hour": 1, "day": 24, "month": 744}[size]:
        raise BadInput(f"the period has over {MAX_BUCKETS:,} {size}s: give --since and --until")
    try:
        # From an hour before, in case the clocks have just changed by a part of an hour.
        edges = list(_bounds(max(0, first - HOUR), size, zone))
        while edges[-1] < last:
            edges.append(_bounds(edges[-1], size, zone)[1])
    except (OverflowError, ValueError):
        raise BadInput(f"the last {size} would end after {as_datetime(END_OF_TIME):%Y}") from None
    return edges


def _bounds(at: int, size: Bucket, zone: tzinfo) -> tuple[int, int]:
    local = as_datetime(at).astimezone(zone)
    if size == "hour":
        start = at - (local.minute * 60 + local.second) * SECOND - local.microsecond
        return start, start + HOUR
    # A day is 23 or 25 hours long when the clocks change.
    day = local.replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    if size == "day":
        return _since_epoch(day), _since_epoch(day + timedelta(days=1))
    month = day.replace(day=1)
    return _since_epoch(month), _since_epoch((month + timedelta(days=31)).replace(day=1))


def _since_epoch(moment: datetime) -> int:
    return int(moment.timestamp()) * SECOND
