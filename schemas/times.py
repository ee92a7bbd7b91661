"""Event time: whole microseconds since the epoch, so that no float takes part in ordering."""

import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Final, NewType

import msgspec

from resledger.schemas.errors import BadInput

Micros = NewType("Micros", int)

SECOND: Final = 1_000_000
HOUR: Final = 3600 * SECOND
END_OF_TIME: Final = 253_402_300_800 * SECOND - 1  # The last moment of the year 9999.

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND: Final = timedelta(microseconds=1)


def now() -> Micros:
    return Micros(time.time_ns() // 1000)


def micros(moment: object) -> Micros:
    """Convert an RFC 3339 string, seconds since the epoch, or a datetime with a zone."""
    try:
        if isinstance(moment, str) and ":" in moment:
            moment = msgspec.convert(moment.strip(), datetime)
        if not isinstance(moment, datetime):
            seconds: Decimal = msgspec.convert(moment, Decimal)
            # Clamped first, because rounding 1e999999 would take minutes.
            count = round(max(Decimal(-1), min(seconds, Decimal(END_OF_TIME))) * SECOND)
        elif moment.tzinfo is None:
            raise BadInput(f"the time {moment} has no zone: add Z or an offset such as +02:00")
        else:
            count = (moment - _EPOCH) // _MICROSECOND
    except (ValueError, ArithmeticError):
        raise BadInput(
            f"{moment!r:.60} is not a time: write it like 2026-09-15T09:00:00Z, "
            "or as seconds since the epoch"
        ) from None
    if not 0 <= count <= END_OF_TIME:
        raise BadInput(
            f"the time {moment!s:.60} is not between 1970 and 9999 (a number counts seconds)"
        )
    return Micros(count)


def as_datetime(at: int) -> datetime:
    return _EPOCH + timedelta(microseconds=at)


def rfc3339(at: int) -> str:
    text: str = msgspec.to_builtins(as_datetime(at))
    return text


def spelling(moments: Iterable[datetime]) -> Callable[[datetime], str]:
    """A short form, with as many decimals as it takes to tell these moments apart."""
    distinct = set(moments)

    def spell(moment: datetime, unit: str) -> str:
        return moment.isoformat(timespec=unit).replace("+00:00", "Z")

    for unit in "seconds", "milliseconds", "microseconds":
        if len({spell(one, unit) for one in distinct}) == len(distinct):
            break
    return partial(spell, unit=unit)


def duration(seconds: int) -> str:
    """As Slurm spells one, such as 2-12:00:00."""
    days, rest = divmod(seconds, 86400)
    return f"{days}-" * bool(days) + f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
