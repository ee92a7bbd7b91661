"""What Slurm held at one moment, whichever form it was read from, and the spellings they share."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from typing import Final

from resledger.schemas import hosts
from resledger.schemas.errors import BadInput
from resledger.schemas.events import Status
from resledger.schemas.times import micros

MIB: Final = 1 << 20
NOTHING: Final = frozenset({"", "(null)", "n/a", "none", "unknown", "none assigned"})

_UNAVAILABLE: Final = {
    *("DOWN", "FUTURE", "POWERING_DOWN", "POWERED_DOWN", "REBOOT_ISSUED", "INVALID_REG"),
}
_CLOSED: Final = {"DRAIN", "FAIL", "MAINTENANCE", "REBOOT_REQUESTED"}
_HEALTHY: Final = {
    *("IDLE", "MIXED", "ALLOCATED", "COMPLETING", "PLANNED", "RESERVED", "POWER_DOWN", "CLOUD"),
    *("DYNAMIC", "DYNAMIC_NORM", "DYNAMIC_FUTURE", "BLOCKED", "POWER_DRAIN", "POWER_UP"),
}
_HOLDING: Final = {"RUNNING", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED", "SUSPENDED"}


@dataclass(frozen=True)
class SlurmNode:
    name: str
    status: Status
    capacity: dict[str, int]
    cpu_ids: int  # How many there are, counting those kept for the system.
    cores: int  # On each socket.
    threads: int
    allocated: dict[str, int]  # Slurm's own figures.


@dataclass(frozen=True)
class Share:
    """A job's allocation on one node."""

    reserved: dict[str, int]
    devices: dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class SlurmJob:
    id: str
    state: str
    holding: bool
    start: int | None
    end: int | None
    account: str | None
    user: str | None
    partition: str | None
    reservation: str | None
    shares: dict[str, Share]


@dataclass
class Snapshot:
    nodes: dict[str, SlurmNode]
    jobs: dict[str, SlurmJob]
    unreadable: set[str] = field(default_factory=set)  # Jobs of which nothing is known this time.
    unsettled: set[str] = field(default_factory=set)  # Nodes whose figures and jobs may not match.


def status_of(states: Collection[str], registered: bool) -> Status:
    words = {state.upper() for state in states}
    if words & _UNAVAILABLE:
        return "UNAVAIL"
    if not registered or not words or words - _HEALTHY - _CLOSED:
        return "RECONCILING"  # NOT_RESPONDING, UNKNOWN, POWERING_UP, or a word that is new to us.
    return "CLOSED" if words & _CLOSED else "OK"


def is_holding(states: Collection[str]) -> bool:
    return "COMPLETING" not in states and not _HOLDING.isdisjoint(states)


def share_of(
    states: Collection[str], priority: int, cpus: list[int], count: int, mib: int, gres: str
) -> Share:
    # Suspended by an admin, a job gives up its CPUs. Suspended by preemption, it keeps them.
    if "SUSPENDED" in states and priority == 0:
        cpus, count = [], 0
    gpus, gpu_ids = gpus_in(gres)
    reserved = {"cpu": count, "mem": mib * MIB, "gpu": len(gpu_ids) or gpus}
    devices = {"cpu": tuple(map(str, sorted(cpus))), "gpu": tuple(map(str, sorted(gpu_ids)))}
    return Share(
        {name: amount for name, amount in reserved.items() if amount},
        {name: ids for name, ids in devices.items() if ids},
    )


def figures(cpus: int, mib: int, gpus: int | None) -> dict[str, int]:
    return {"cpu": cpus, "mem": mib * MIB, **({} if gpus is None else {"gpu": gpus})}


def gpus_in(gres: str) -> tuple[int, list[int]]:
    """The count and indices in text such as `gpu:a100:2(IDX:0,3),gpu:v100:1(S:0),shard:4`."""
    count, ids = 0, []
    for item, notes in re.findall(r"([^,()]+)((?:\([^)]*\)[^,()]*)*)", gres):
        name, *rest = (item + re.sub(r"\([^)]*\)", "", notes)).split(":")
        if name == "gpu":
            count += int(rest[-1]) if rest and rest[-1].isdecimal() else 0
            ids += [n for listed in re.findall(r"IDX:([\d,-]+)", notes) for n in numbers(listed)]
    return count, ids


def numbers(ranges: str) -> list[int]:
    """`0-2,5` as 0, 1, 2 and 5."""
    return [int(number) for number in names(f"[{ranges}]")] if ranges else []


def names(host_list: str) -> list[str]:
    return hosts.expand(host_list) if optional(host_list) else []


def optional(text: str | None) -> str | None:
    return None if text is None or text.lower() in NOTHING else text


def moment(text: str, zone: tzinfo | None, fold: int = 0) -> int | None:
    """One of Slurm's times. With no zone given, it is this machine's."""
    if not optional(text):
        return None
    if text.isdecimal():
        return micros(int(text))
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        parsed = _respelt(text)
    return micros(parsed if parsed.tzinfo else parsed.replace(tzinfo=zone, fold=fold).astimezone())


def _respelt(text: str) -> datetime:
    """A time as a spreadsheet saves it, if it is whole and can be read in only one way."""
    from dateutil.parser import parse

    year_first = text[:4].isdecimal()
    # Whatever the text leaves out, or leaves open, comes out differently in the two.
    guesses = (datetime(2000, 1, 1), False), (datetime(2004, 3, 3, 1), not year_first)  # noqa: DTZ001
    with suppress(ValueError, OverflowError):
        one, other = (parse(text[:60], default=rest, dayfirst=first) for rest, first in guesses)
        if one == other:
            return one
    raise BadInput(
        f"{text!r:.40} is not a time that can be read in only one way: write it like "
        "2026-09-15T09:00:00, and unset SLURM_TIME_FORMAT"
    )
