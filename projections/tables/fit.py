"""Which of a partition's workers could take a request, and why each other one could not."""

import math
import re
from collections.abc import Iterator, Sequence, Set
from fractions import Fraction
from typing import Final

from msgspec import Struct

from resledger.projections.fold.arithmetic import exceeds
from resledger.projections.fold.facts import Worker
from resledger.projections.fold.fixed_point import exact, fixed, may_be_rounded, scale
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.topology import Topology
from resledger.projections.shard.shard import Shard
from resledger.projections.tables.admission import Admission, Reservation, admission
from resledger.projections.tables.query import Query, Table
from resledger.schemas.amounts import OF_BYTES, Amount, amount, parse_amount, parse_whole
from resledger.schemas.errors import BadInput
from resledger.schemas.events import PartitionDefined
from resledger.schemas.rows import FitRow
from resledger.schemas.times import SECOND, duration, rfc3339

_RESOURCE: Final = "([^,= ](?:[^,=]*[^,= ])?)"
_NOT_MILLIBYTES: Final = f"(?![^,=]*(?:{OF_BYTES})[^,=]*=[^,]*m *(?:,|$))"
_UNIT: Final = "([KMGTPEkmgtpe]|[KMGTPEkmgtpe](?:[Ii]|[Ii]?[Bb])|[Bb])"
_ONE_NEED: Final = (
    rf"{_NOT_MILLIBYTES} *{_RESOURCE} *= *\+?([0-9]{{1,40}}(?:\.[0-9]{{1,20}})?) ?{_UNIT}? *"
)
# What `parse_need` takes, as patterns for a JSON Schema: the first, unless it has the second.
NEED: Final = f"{_ONE_NEED}(?:,{_ONE_NEED})*"
REPEATED_NEED: Final = rf"(?:^|,) *{_RESOURCE} *=(?:[^,]*,)+ *\1 *="


class FitRequest(Struct, frozen=True):
    account: str
    partition: str
    need: dict[str, Amount]
    at: int | None  # Decides which reservations hold. None is the moment of a replay.
    seconds: int | None = None  # The job's time limit. None is the partition's default.


class NoSuchPartition(BadInput):
    pass


def parse_need(text: str) -> dict[str, Amount]:
    """Each is read as in an event, but `mem` is rounded up to a whole byte."""
    need: dict[str, Amount] = {}
    for part in text.split(","):
        if not (match := re.fullmatch(_ONE_NEED, part)) or match[1] in need:
            raise BadInput(
                f"{text!r:.60} is not a need such as cpu=250m,gpu=0.5,mem=16G, "
                "with each resource once and no amount negative"
            )
        resource, number, unit = match.groups("")
        if resource == "mem":
            need[resource] = math.ceil(Fraction(number) * parse_whole(f"1{unit}"))
        else:
            need[resource] = parse_amount(number + unit, resource)
    return need


def _scan(shard: Shard, query: Query[FitRow], topology: Topology) -> Iterator[FitRow]:
    request: FitRequest = query.arguments
    defined, at = topology.defined, topology.clock if request.at is None else request.at
    if request.partition not in defined.partitions:
        known = ", ".join(sorted(defined.partitions)[:20]) or "none"
        raise NoSuchPartition(f"there is no partition {request.partition!r} (defined: {known})")
    allowed, partition = admission(defined), defined.partitions[request.partition]
    seconds = request.seconds or partition.default_seconds or 0
    everywhere = list(_refusals(request, partition, allowed))
    for name, pool in query.pools(shard):
        is_member = request.partition in defined.partitions_of.get(name, ())
        if is_member and pool.worker.listed and pool.worker.is_machine:
            reservations = [
                one
                for one in allowed.reservations(name)
                if one.start < at + max(1, seconds * SECOND) and at < one.end
            ]
            reasons = [*everywhere, *_obstacles(request, at, reservations, pool)]
            yield FitRow(name, not reasons, "; ".join(reasons) or None)


def _refusals(
    request: FitRequest, partition: PartitionDefined, allowed: Admission
) -> Iterator[str]:
    if not allowed.admits(request.partition, request.account):
        yield f"partition {request.partition} does not admit account {request.account}"
    if partition.state not in (None, "UP"):
        yield f"partition {request.partition} is {partition.state}"
    if (most := partition.max_seconds) is not None and (request.seconds or 0) > most:
        yield f"partition {request.partition} allows at most {duration(most)}"
    for resource, limit in (partition.max_amounts or {}).items():
        if request.need.get(resource, 0) > limit:
            size = amount(resource, limit)
            yield f"partition {request.partition} allows at most {resource} {size}"


def _obstacles(request: FitRequest, at: int, met: list[Reservation], pool: Pool) -> Iterator[str]:
    """`met` are the reservations that hold at some time in the job's run."""
    worker, taken, account = pool.worker, pool.taken, request.account
    own = [one for one in met if one.accounts.admits(account) and one.start <= at]
    wholes = [one for one in own if one.whole]
    reservations = [
        one
        for one in met
        if not one.accounts.admits(account) and not one.is_overridden(account, wholes)
    ]
    if worker.status != "OK":
        yield f"it is {worker.status}" + (f" ({worker.reason})" if worker.reason else "")
    for one in reservations:
        if one.whole:
            later = f" from {rfc3339(one.start)}, within the job's time limit"
            yield f"reservation {one.name} holds it" + later * (one.start > at)
    for resource, needed in request.need.items():
        holding = [r for r in reservations if r.devices.get(resource) or r.unnamed.get(resource)]
        idle = _kept(worker, resource, holding)
        free = worker.offered.get(resource, 0) - taken.get(resource, 0) - idle
        inside = [_kept(worker, resource, [one]) for one in own if one.is_part]
        free = max([free - sum(inside), *(min(one, free) for one in inside)])
        wanted = fixed(resource, needed)
        if wanted and exceeds(worker, resource, wanted - may_be_rounded(resource, wanted), free):
            needs, has, kept = (amount(resource, exact(resource, n)) for n in (wanted, free, idle))
            held = f", and {kept} held by {', '.join(one.name for one in holding)}"
            yield f"{resource} needs {needs} and has {has} free" + held * bool(idle)


def _kept(worker: Worker, resource: str, reservations: list[Reservation]) -> int:
    """How much of what they hold is idle."""
    named = [one.devices[resource].keys() for one in reservations if resource in one.devices]
    unnamed = sum(_unused(worker, resource, one) for one in reservations)
    return _idle(worker, resource, named) * scale(resource) + unnamed


def _unused(worker: Worker, resource: str, reservation: Reservation) -> int:
    """Of an amount with no devices named, what the jobs of its accounts leave."""
    if not (amount := reservation.unnamed.get(resource, 0)):
        return 0
    inside = [job for job in worker.jobs.values() if reservation.accounts.admits(job.account)]
    return max(0, amount - sum(job.reserved.get(resource, 0) for job in inside))


def _idle(worker: Worker, resource: str, reserved: Sequence[Set[str]]) -> int:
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
