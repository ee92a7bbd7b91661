"""Which of a partition's workers could take a request, and why each other one could not."""

from collections.abc import Iterator
from typing import Final

from msgspec import Struct

from resledger.projections.fold.pool import Pool
from resledger.projections.fold.topology import Definitions, Topology, admits
from resledger.projections.shard.shard import Shard
from resledger.projections.tables.query import Query, Table
from resledger.schemas.amounts import amount, parse_amount
from resledger.schemas.errors import BadInput
from resledger.schemas.rows import FitRow


class FitRequest(Struct, frozen=True):
    account: str
    partition: str
    need: dict[str, int]
    at: int | None  # Decides which reservations hold. None is the moment of a replay.


def parse_need(text: str) -> dict[str, int]:
    need = {}
    for part in text.split(","):
        resource, equals, size = map(str.strip, part.partition("="))
        if not resource or not equals or resource in need:
            raise BadInput(f"{text!r:.60} is not a need such as cpu=8,mem=16G, each resource once")
        need[resource] = parse_amount(size)
        if need[resource] < 0:
            raise BadInput(f"the need for {resource} is negative")
    return need


def _scan(shard: Shard, query: Query[FitRow], topology: Topology) -> Iterator[FitRow]:
    request: FitRequest = query.arguments
    defined, at = topology.defined, topology.clock if request.at is None else request.at
    if request.partition not in defined.partitions:
        known = ", ".join(sorted(defined.partitions)[:20]) or "none"
        raise BadInput(f"there is no partition {request.partition!r} (defined: {known})")
    for name, pool in query.pools(shard):
        if request.partition in defined.partitions_of.get(name, ()) and pool.worker.listed:
            reasons = list(_obstacles(request, at, defined, name, pool))
            yield FitRow(name, not reasons, "; ".join(reasons) or None)


def _obstacles(
    request: FitRequest, at: int, defined: Definitions, name: str, pool: Pool
) -> Iterator[str]:
    worker = pool.worker
    if not admits(defined.partitions[request.partition], request.account):
        yield f"partition {request.partition} does not admit account {request.account}"
    if worker.status != "OK":
        yield f"it is {worker.status}"
    others = defined.shutting_out(request.account, name)
    reservations = [one for one in others if one.start <= at < one.end]
    for whole in (one for one in reservations if one.devices is None):
        yield f"reservation {whole.reservation} holds it"
    for resource, needed in request.need.items():
        holding = [one for one in reservations if one.devices and one.devices.get(resource)]
        idle = {device for one in holding for device in (one.devices or {})[resource]}
        if idle:
            # On a worker that names no devices, the reservation's word for them stands.
            idle &= set(worker.devices.get(resource, idle))
            idle -= {
                d for job in worker.jobs.values() for d in (job.devices or {}).get(resource, ())
            }
        free = worker.offered.get(resource, 0) - pool.in_use.get(resource, 0) - len(idle)
        if needed and free < needed:
            held = f", and {len(idle)} held by {', '.join(one.reservation for one in holding)}"
            yield (
                f"{resource} needs {amount(resource, needed)} and has {amount(resource, free)} free"
                + held * bool(idle)
            )


FIT: Final = Table("fit", FitRow, ("worker",), _scan, joins_topology=True, arguments=FitRequest)
