"""Slurm's partitions, reservations, accounts and order of nodes, as definitions dated 0."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Final

from msgspec.structs import replace

from resledger.schemas.events import (
    AccountDefined,
    PartitionDefined,
    ReservationDefined,
    ReservedPart,
    TopologyEvent,
    WorkersOrdered,
)
from resledger.schemas.times import SECOND, Micros
from resledger.schemas.typed_times import UNLIMITED_SECONDS, parse_duration
from resledger.streams.bridges.slurm import scontrol
from resledger.streams.bridges.slurm.commands import Config
from resledger.streams.bridges.slurm.model import SlurmNode, Snapshot
from resledger.streams.bridges.slurm.nodes import split
from resledger.streams.bridges.slurm.spelling import MIB, moment, names, numbers, optional, tres_in

_UNDATED: Final = Micros(0)
_FLOAT_STEP: Final = 600 * SECOND  # A floating reservation moves at every poll.

Parents = Mapping[str, str | None]


def accounts(parents: Parents) -> Iterator[TopologyEvent]:
    return (AccountDefined(_UNDATED, name, parent) for name, parent in parents.items())


def hidden_nodes(snapshot: Snapshot, defined: Iterable[TopologyEvent]) -> set[str]:
    """Slurm lists no FUTURE node, and before 23.02 no cloud node that is powered down."""
    named = {name for one in defined if isinstance(one, PartitionDefined) for name in one.workers}
    return named - snapshot.nodes.keys() - snapshot.doubts.keys()


def order(snapshot: Snapshot, hidden: Collection[str]) -> WorkersOrdered:
    """Nodes that Slurm hides at times keep their place in it unseen, so they go last."""
    cloud = {name for name, node in snapshot.nodes.items() if "CLOUD" in node.states}
    steady = [name for name in snapshot.nodes if name not in cloud]
    return WorkersOrdered(_UNDATED, (*steady, *sorted({*cloud, *hidden})))


def partitions(text: str, config: Config, parents: Parents) -> Iterator[TopologyEvent]:
    for fields, _ in scontrol.records(text, "PartitionName"):
        allowed, denied = (_listed(fields.get(f"{rule}Accounts")) for rule in ("Allow", "Deny"))
        if config.version >= (23, 2):  # From then on the lists go by associations.
            by_association = "associations" in config.enforced
            allowed, denied = (
                _with_children(some, parents) if by_association else []
                for some in (allowed, denied)
            )
        most, usual = (_seconds(fields.get(name)) for name in ("MaxTime", "DefaultTime"))
        jobs_per_cpu = fields.get("OverSubscribe", "").partition(":")[2]
        yield PartitionDefined(
            _UNDATED,
            fields["PartitionName"],
            tuple(names(fields["Nodes"])),
            tuple(allowed) or None,
            tuple(denied) or None,
            fields.get("State"),
            usual or most or UNLIMITED_SECONDS,
            most,
            _limits(fields) or None,
            spares_running=True,
            oversubscribed=("cpu",) if jobs_per_cpu not in ("", "1") else None,
        )


def _limits(fields: Mapping[str, str]) -> dict[str, int]:
    given = {
        "cpu": (fields.get("MaxCPUsPerNode", ""), 1),
        "mem": (fields.get("MaxMemPerNode", ""), MIB),
    }
    return {name: int(n) * unit for name, (n, unit) in given.items() if n.isdecimal() and int(n)}


def reservations(
    text: str,
    config: Config,
    parents: Parents,
    snapshot: Snapshot,
    told: Mapping[tuple[str, str], TopologyEvent],
) -> Iterator[TopologyEvent]:
    for fields, record in scontrol.records(text, "ReservationName"):
        name, nodes = fields["ReservationName"], names(fields["Nodes"])
        listed = _listed(fields["Accounts"])
        allowed = [account for account in listed if not account.startswith("-")]
        denied = [account[1:] for account in listed if account.startswith("-")]
        if "associations" in config.enforced:
            allowed, denied = _with_children(allowed, parents), _with_children(denied, parents)
        # One for users or groups is known to admit the accounts of the jobs that run in it.
        inside = {job.labels.account for job in snapshot.jobs.values() if job.reservation == name}
        before = told.get(("reservation", name))
        if not listed and isinstance(before, ReservationDefined):
            inside.update(before.accounts)
        admitted = tuple(sorted({*allowed, *filter(None, inside)} - {*denied}))
        start, end = (moment(fields[edge], None) or _UNDATED for edge in ("StartTime", "EndTime"))
        now = ReservationDefined(
            *(_UNDATED, name, tuple(nodes), admitted, start, end),
            denied_accounts=None if allowed else tuple(denied) or None,
            spares_running=True,
            parts=_parts(fields, record, [snapshot.nodes[n] for n in nodes if n in snapshot.nodes]),
        )
        if isinstance(before, ReservationDefined):
            now = _steadied(now, before, "TIME_FLOAT" in fields.get("Flags", ""))
        if nodes:
            yield now


def _parts(
    fields: Mapping[str, str], record: str, nodes: list[SlurmNode]
) -> tuple[ReservedPart, ...] | None:
    """Slurm may say how many cores it reserves and not which. Then they are spread evenly."""
    named = dict(re.findall(r"\sNodeName=(\S+) CoreIDs=([\d,-]+)", record))
    cores = int(fields["CoreCnt"]) if fields.get("CoreCnt", "").isdecimal() else 0
    offered = sum(node.capacity["cpu"] // node.cpus_per_core for node in nodes)
    if not named and not 0 < cores < offered:
        return None
    gpus = {n: count for n, count in tres_in(fields.get("TRES", "")).items() if n.startswith("gpu")}
    parts = []
    for place, node in enumerate(nodes):
        width, ids = node.cpus_per_core, numbers(named.get(node.name, ""))
        amounts = {name: split(count, len(nodes), place) for name, count in gpus.items()}
        amounts["cpu"] = (len(ids) or split(cores, len(nodes), place)) * width
        cpus = tuple(str(core * width + n) for core in ids for n in range(width))
        if ids or not named:  # Beside named cores, a node with none is held whole.
            held = {name: count for name, count in amounts.items() if count}
            parts.append(ReservedPart(node.name, held, {"cpu": cpus} if cpus else None))
    return tuple(parts)


def _steadied(
    now: ReservationDefined, before: ReservationDefined, floats: bool
) -> ReservationDefined:
    if floats and abs(now.start - before.start) < _FLOAT_STEP:
        now = replace(now, start=before.start, end=before.end)
    if now.parts and before.parts and not any(part.devices for part in now.parts):
        cpus = {
            sum(part.amounts.get("cpu", 0) for part in one.parts or ()) for one in (now, before)
        }
        if now.workers == before.workers and len(cpus) == 1:  # Slurm forgets which at a restart.
            now = replace(now, parts=before.parts)
    return now


def _listed(text: str | None) -> list[str]:
    return [] if not text or not optional(text) or text == "ALL" else text.split(",")


def _with_children(some: Iterable[str], parents: Parents) -> list[str]:
    children = defaultdict(list)
    for name, parent in parents.items():
        children[parent].append(name)
    found, waiting = set(), [name.lower() for name in some]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += children[name]
    return sorted(found)


def _seconds(text: str | None) -> int | None:
    return parse_duration(text) if text and text[0].isdecimal() else None
