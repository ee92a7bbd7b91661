"""Times and durations as people type them, and as Slurm and spreadsheets print them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta, tzinfo
from typing import Final
from warnings import catch_warnings

from resledger.schemas.errors import BadInput
from resledger.schemas.times import Micros, micros

UNLIMITED_SECONDS: Final = 365 * 86400  # How long Slurm expects a job with no time limit to run.

_UNITS: Final = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_LENGTH: Final = r"(\d{1,9}(?:\.\d{1,9})?) *([a-z]*)"
_RELATIVE: Final = re.compile(rf"(?:now *)?([-+]) *{_LENGTH}|{_LENGTH}(?: +ago)?")
_CLOCK: Final = re.compile(r"(?:(\d{1,6})-)?(\d{1,9})(?::(\d\d?))?(?::(\d\d?))?")
_DAYS_AHEAD: Final = {"yesterday": -1, "today": 0, "midnight": 0, "tomorrow": 1}


def parse_time(text: str, zone: tzinfo | None = None) -> Micros:
    """A time with no zone is in `zone`, or else in this machine's."""
    words, now = text.strip().lower(), datetime.now(UTC)
    today = now.astimezone(zone).date()
    if words == "now":
        return micros(now)
    if words in _DAYS_AHEAD:
        return in_zone(datetime.combine(today + timedelta(_DAYS_AHEAD[words]), time()), zone)
    if re.fullmatch(r"\d\d?:\d\d(:\d\d)?", words):
        return in_zone(read_date(f"{today} {words}"), zone)
    if re.fullmatch(r"20\d\d(0[1-9]|1[0-2])[0-3]\d", words):  # As seconds, it would be in 1970.
        return in_zone(read_date(words), zone)
    if re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", words) and words.count(".") < 2:
        return micros(words)
    if found := _RELATIVE.fullmatch(words):
        ago = _seconds(found[2] or found[4], found[3] or found[5] or "s")
        return micros(now.timestamp() + (ago if found[1] == "+" else -ago))
    return in_zone(read_date(text.strip()), zone)


def in_zone(moment: datetime, zone: tzinfo | None, fold: int = 0) -> Micros:
    try:
        return micros(
            moment if moment.tzinfo else moment.replace(tzinfo=zone, fold=fold).astimezone()
        )
    except (ValueError, OverflowError):
        raise BadInput(f"the time {moment} is not between 1970 and 9999") from None


def read_date(text: str) -> datetime:
    """A date, perhaps with a time and a zone, if it can be read in only one way."""
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper())
    from dateutil.parser import UnknownTimezoneWarning, parse

    year_first = text[:4].isdecimal()
    # Whatever the text leaves out of the date, or leaves open, comes out differently in the two.
    guesses = (datetime(2000, 1, 1), False), (datetime(2004, 3, 3), not year_first)  # noqa: DTZ001
    with (
        suppress(ValueError, OverflowError, UnknownTimezoneWarning),
        catch_warnings(action="error"),
    ):
        one, other = (parse(text[:60], default=rest, dayfirst=first) for rest, first in guesses)
        if one == other:
            return one
    raise BadInput(
        f"{text!r:.40} is not a time that can be read in only one way: write it like "
        "2026-09-15T09:00:00"
    )


def parse_duration(text: str) -> int:
    """In seconds. It takes Slurm's M, M:S, H:M:S, D-H, D-H:M and D-H:M:S, and `90s` or `2h`."""
    words = text.strip().lower()
    if found := _CLOCK.fullmatch(words):
        parts = [int(part) for part in found.groups()[1:] if part]
        units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
        return int(found[1] or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units))
    if found := re.fullmatch(_LENGTH, words):
        return round(_seconds(found[1], found[2] or "m"))
    raise BadInput(f"{text!r:.40} is not a duration such as 30, 2h, 12:00:00 or 1-12")


def _seconds(number: str, unit: str) -> float:
    short = {"hr": "h", "hrs": "h", "mins": "m", "secs": "s"}.get(unit, unit)
    for name, size in _UNITS.items():
        if name.startswith(short):
            return float(number) * size
    raise BadInput(f"{unit!r:.20} is not one of {', '.join(_UNITS)}")
