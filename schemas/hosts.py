"""Slurm's host lists, such as `gpu[01-04,7],login`, by way of ClusterShell."""

import re
from collections.abc import Collection
from functools import lru_cache
from math import prod
from typing import Final

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from resledger.schemas.errors import BadInput

MAX_HOSTS: Final = 100_000  # In one pattern.

_PATTERN: Final = re.compile(r"(?:[^,[]|\[[^]]*\]?)+")
_RANGES: Final = re.compile(r"\d{1,18}(?:-\d{1,18})?(?:,\d{1,18}(?:-\d{1,18})?)*", re.A)
_BRACKETS: Final = re.compile(r"\[([^]]*)\]")
# ClusterShell would take these for set operators, or for a list's own punctuation.
_NOT_IN_A_NAME: Final = re.compile(r"[][,!&^\s]")


def expand(host_list: str) -> list[str]:
    """The names, each once: patterns in the order given, and each one's in numerical order."""
    patterns = _PATTERN.findall(host_list)
    return list(dict.fromkeys(name for pattern in patterns for name in _expand_one(pattern)))


def collect(names: Collection[str]) -> str:
    if any(map(_NOT_IN_A_NAME.search, names)):
        return ",".join(sorted(names))
    return str(NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP))


@lru_cache(maxsize=256)
def _expand_one(pattern: str) -> list[str]:
    lists = _BRACKETS.findall(pattern)
    try:
        if _NOT_IN_A_NAME.search(_BRACKETS.sub("", pattern)) or not all(
            map(_RANGES.fullmatch, lists)
        ):
            raise NodeSetException("write it like gpu[01-04,7]")
        if not lists:
            return [pattern]
        if prod(map(_count, lists)) > MAX_HOSTS:  # First, as ClusterShell would make them all.
            raise NodeSetException(f"it names over {MAX_HOSTS:,} hosts")
        spelt = _BRACKETS.sub(lambda found: f"[{_of_one_width(found[1])}]", pattern)
        names = NodeSet(spelt, resolver=RESOLVER_NOGROUP)
    except NodeSetException as error:
        raise BadInput(f"{pattern!r:.60} is not a usable host list ({error!s:.100})") from None
    return sorted(names, key=lambda name: [(len(n), n) for n in re.findall(r"[1-9]\d*", name)])


def _count(ranges: str) -> int:
    ends = (part.split("-") for part in ranges.split(","))
    return sum(abs(int(both[-1]) - int(both[0])) + 1 for both in ends)


def _of_one_width(ranges: str) -> str:
    """Slurm prints 01-100, which ClusterShell reads only as 01-99,100-100."""

    def split(found: re.Match[str]) -> str:
        first, last, nines = found[1], found[2], "9" * len(found[1])
        return f"{first}-{nines},{int(nines) + 1}-{last}" if int(last) > int(nines) else found[0]

    return re.sub(r"\b(0\d+)-(\d+)", split, ranges)
