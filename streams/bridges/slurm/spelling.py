"""How Slurm spells lists, times and resources, in all of its outputs."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import tzinfo
from decimal import Decimal
from functools import lru_cache
from typing import Final, NamedTuple

from resledger.schemas import hosts
from resledger.schemas.errors import BadInput
from resledger.schemas.times import Micros, micros
from resledger.schemas.typed_times import in_zone, read_date

MIB: Final = 1 << 20
_NOTHING: Final = frozenset({"", "(null)", "n/a", "none", "unknown", "none assigned"})
_remembered: Final = lru_cache(maxsize=1 << 16)  # Each poll spells nearly all as the last did.


class Gpus(NamedTuple):
    amounts: Mapping[str, int]  # All of them as `gpu`, and those of each type as `gpu:TYPE` too.
    ids: Sequence[int]


@_remembered
def gpus_in(gres: str) -> Gpus:
    """From text such as `gpu:a100:2(IDX:0,3),gpu:v100:1(S:0),shard:4`."""
    amounts, ids = Counter[str](), []
    for item, notes in re.findall(r"([^,()]+)((?:\([^)]*\))*)", gres.replace("(null)", "")):
        name, *rest = item.lower().split(":")
        if name == "gpu":
            mine = [n for listed in re.findall(r"IDX:([\d,-]+)", notes) for n in numbers(listed)]
            stated = re.findall(r"CNT:(\d+)", notes)
            if not stated and rest and rest[-1].isdecimal():
                stated = [rest.pop()]
            count = int(stated[0]) if stated else len(mine)
            amounts["gpu"] += count
            if rest and rest[0] not in ("", "no_consume"):
                amounts[f"gpu:{rest[0]}"] += count
            ids += mine
    return Gpus(dict(amounts), ids)


@_remembered
def tres_in(text: str) -> Mapping[str, int]:
    """From text such as `cpu=2,mem=1.50G,gres/gpu:a100=1`, under the ledger's names."""
    amounts = {}
    for part in text.lower().split(",") if optional(text) else ():
        name, _, count = part.strip().partition("=")
        if name == "mem":
            amounts[name] = size_in(count)
        elif resource := resource_of(name):
            if not count.isdecimal() or len(count) > 15:
                raise BadInput(f"{text!r:.80} is not an exact allocation")
            amounts[resource] = int(count)
    return _with_all_gpus(amounts)


def resource_of(tres: str) -> str | None:
    """The ledger's name for a TRES that it carries."""
    if tres in ("cpu", "mem", "billing") or tres.startswith("license/"):
        return tres
    return tres.removeprefix("gres/") if re.fullmatch("gres/gpu(:.+)?", tres) else None


def _with_all_gpus(amounts: dict[str, int]) -> dict[str, int]:
    """A site may account for types of GPU and not for their sum."""
    typed = [count for name, count in amounts.items() if name.startswith("gpu:")]
    return {"gpu": sum(typed), **amounts} if typed else amounts


def size_in(text: str) -> int:
    """In bytes. With no unit it is MiB."""
    if not (size := re.fullmatch(r"(\d{1,20}(?:\.\d{1,9})?)([kmgtp]?)", text.lower())):
        raise BadInput(f"{text!r:.40} is not an exact allocation of memory")
    return round(Decimal(size[1]) * Decimal(1024) ** ("kmgtp".index(size[2] or "m") - 1)) * MIB


def licenses_in(text: str) -> dict[str, int]:
    """From text such as `matlab:2,ansys@db`."""
    counts = Counter[str]()
    for name, count in re.findall(r"([^,;|:*]+)(?:[:*](\d+))?", optional(text) or ""):
        counts[name] += int(count or 1)
    return dict(counts)


@_remembered
def numbers(ranges: str) -> Sequence[int]:
    """`0-2,5` as 0, 1, 2 and 5."""
    return [int(number) for number in names(f"[{ranges}]")] if ranges else []


def names(host_list: str) -> list[str]:
    return hosts.expand(host_list) if optional(host_list) else []


def optional(text: str | None) -> str | None:
    return None if text is None or text.lower() in _NOTHING else text


@_remembered
def moment(text: str | None, zone: tzinfo | None, fold: int = 0) -> Micros | None:
    """One of Slurm's times. With no zone given, it is this machine's."""
    if text is None or not optional(text):
        return None
    if text.isdecimal():
        return micros(int(text)) or None
    if ":" not in text:
        raise BadInput(f"{text!r:.40} is not a time: write it like 2026-09-15T09:00:00")
    return in_zone(read_date(text), zone, fold)
