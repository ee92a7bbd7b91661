"""Which of a partition's workers could take a request, and why each other one could not."""

import math
import re
from collections.abc import Iterator, Set
from fractions import Fraction
from typing import Final

from msgspec import Struct

from resledger.projections.fold.facts import Worker
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.topology import Topology
from resledger.projections.shard.shard import Shard
from resledger.projections.tables.admission import Admission, admission
from resledger.projections.tables.query import Query, Table
from resledger.schemas.amounts import amount, parse_amount
from resledger.schemas.errors import BadInput
from resledger.schemas.rows import FitRow

_RESOURCE: Final = "([^,= ](?:[^,=]*[^,= ])?)"
# A bare "m" is Kubernetes' thousandths as often as it is megabytes, so it is refused.
_UNIT: Final = "([KMGTPEkgtpe]|[KMGTPEkmgtpe](?:[Ii]|[Ii]?[Bb])|[Bb])"
_ONE_NEED: Final = rf" *{_RESOURCE} *= *\+?([0-9]{{1,40}}(?:\.[0-9]{{1,20}})?) ?{_UNIT}? *"
# What `parse_need` takes, as patterns for a JSON Schema: the first, unless it has the second.
NEED: Final = f"{_ONE_NEED}(?:,{_ONE_NEED})*"
REPEATED_NEED: Final = rf"(?:^|,) *{_RESOURCE} *=(?:[^,]*,)+ *\1 *="


class FitRequest(Struct, frozen=True):
    account: str
    partition: str
    need: dict[str, int]
    at: int | None  # Decides which reservations hold. None is the moment of a replay.


class NoSuchPartition(BadInput):
    pass


def parse_need(text: str) -> dict[str, int]:
    """A fraction is rounded up, since what is free is always whole."""
    need = {}
    for part in text.split(","):
        if not (match := re.fullmatch(_ONE_NEED, part)) or match[1] in need:
            raise BadInput(
                f"{text!r:.60} is not a need such as cpu=8,mem=16G, "
                "with each resource once and no amount negative"
            )
        need[match[1]] = math.ceil(Fraction(match[2]) * parse_amount(f"1{match[3] or ''}"))
    return need


def _scan(shard: Shard, query: Query[FitRow], topology: Topology) -> Iterator[FitRow]:
    request: FitRequest = query.arguments
    defined, at = topology.defined, topology.clock if request.at is None else request.at
    if request.partition not in defined.partitions:
        known = ", ".join(sorted(defined.partitions)[:20]) or "none"
        raise NoSuchPartition(f"there is no partition {request.partition!r} (defined: {known})")
    allowed = admission(defined)
    for name, pool in query.pools(shard):
        if request.partition in defined.partitions_of.get(name, ()) and pool.worker.listed:
            reasons = list(_obstacles(request, at, allowed, name, pool))
            yield FitRow(name, not reasons, "; ".join(reasons) or None)


def _obstacles(
    request: FitRequest, at: int, allowed: Admission, name: str, pool: Pool
) -> Iterator[str]:
    worker = pool.worker
    if not allowed.admits(request.partition, request.account):
        yield f"partition {request.partition} does not admit account {request.account}"
    if worker.status != "OK":
        yield f"it is {worker.status}"
    reservations = [
        one
        for one in allowed.reservations(name)
        if one.start <= at < one.end and request.account not in one.accounts
    ]
    yield from (f"reservation {one.name} holds it" for one in reservations if one.whole)
    for resource, needed in request.need.items():
        holding = [one for one in reservations if one.devices.get(resource)]
        idle = _idle(worker, resource, [one.devices[resource].keys() for one in holding])
        free = worker.offered.get(resource, 0) - pool.in_use.get(resource, 0) - idle
        if needed and free < needed:
            held = f", and {idle} held by {', '.join(one.name for one in holding)}"
            yield (
                f"{resource} needs {amount(resource, needed)} and has {amount(resource, free)} free"
                + held * bool(idle)
            )


def _idle(worker: Worker, resource: str, reserved: list[Set[str]]) -> int:
    """How many of the reserved devices the worker has, and no job holds."""
    if not reserved:
        return 0
    busy = {one for job in worker.jobs.values() for one in (job.devices or {}).get(resource, ())}
    if resource in worker.devices:
        unused = dict.fromkeys(set(worker.devices[resource]) - busy).keys()
        return len({device for some in reserved for device in unused & some})
    # On a worker that names no devices, the reservations' word for them stands. One reservation
    # may list a whole cluster's, so the largest is counted and not copied.
    *others, largest = sorted(reserved, key=len)
    more = {device for some in others for device in some if device not in largest}
    return len(largest) + len(more) - sum(one in largest or one in more for one in busy)


FIT: Final = Table("fit", FitRow, ("worker",), _scan, joins_topology=True, arguments=FitRequest)
