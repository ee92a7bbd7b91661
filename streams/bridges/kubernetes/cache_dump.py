"""kube-scheduler's cache dump, which it writes to its log on SIGUSR2, as reports for the nodes.

A dump is compared with the ledger as that is now, so a node is reported only if the log has heard
nothing of it since a while before the dump. That also keeps each node's events in order.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from decimal import Decimal
from itertools import pairwise
from typing import Final

from resledger.schemas.errors import BadInput
from resledger.schemas.events import MAX_RESOURCES, Amounts, Event, PoolReported, ReportWithheld
from resledger.schemas.times import HOUR, SECOND, Micros, as_datetime, micros, rfc3339
from resledger.streams.bridges.told import Told, ToldWorker

_OPENING: Final = "Dump of cached NodeInfo"
_CLOSING: Final = "Dump of scheduling queue"
# When the dump was written, from the best source that its first line has.
_STAMP: Final = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)")  # From --timestamps.
_JSON_STAMP: Final = re.compile(r'"ts": ?(\d+(?:\.\d+)?(?:[eE]\+?\d\d?)?)')  # In milliseconds.
_KLOG_STAMP: Final = re.compile(r"\bI(\d{4} \d\d:\d\d:\d\d\.\d{6})")  # With no year or zone.
_KLOG_TIME: Final = "%Y%m%d %H:%M:%S.%f"

_NAME: Final = re.compile(r"\S+")
_RESOURCES: Final = (
    r" ?&?\{MilliCPU:(-?\d+) Memory:(-?\d+) EphemeralStorage:(-?\d+) AllowedPodNumber:-?\d+ "
    r"ScalarResources:map\[((?: ?\S+:-?\d+)*)\]\}"
)
_REQUESTED: Final = re.compile("Requested Resources:" + _RESOURCES)
_ALLOCATABLE: Final = re.compile("Allocatable Resources:" + _RESOURCES)
_COUNT: Final = re.compile(r"Scheduled Pods\(number: (\d+)\)")
_POD: Final = re.compile(r"name: (\S+), namespace: (\S+), uid: (\S+), phase: (\w*),")


@dataclass
class CachedNode:
    name: str
    requested: Amounts
    pending: dict[str, str] = field(default_factory=dict)  # Readable names, by UID.


@dataclass
class Dump:
    at: Micros
    nodes: list[CachedNode]


def read_dumps(text: str, zone: tzinfo, now: Micros) -> list[Dump]:
    """Those in a scheduler's log, as text or JSON, oldest first."""
    dumps, pieces = [], text.split(_OPENING)
    for before, piece in pairwise(pieces):
        opening = before.rpartition("\n")[2] + piece.partition("\n")[0]
        body = piece.partition(_CLOSING)[0].replace("\\n", "\n")
        nodes = [_read_node(one) for one in body.split("Node name: ")[1:]]
        dumps.append(Dump(at := _date(opening, zone, now), nodes))
        if not nodes:
            raise BadInput(f"no node follows the dump of {rfc3339(at)}: keep the log as it was")
    if not dumps:
        raise BadInput(f"no line says {_OPENING!r}: send kube-scheduler SIGUSR2, and save its log")
    return sorted(dumps, key=lambda dump: dump.at)


def _date(line: str, zone: tzinfo, now: Micros) -> Micros:
    if found := _JSON_STAMP.search(line):
        at = micros(Decimal(found[1]) / 1000)
    elif found := _STAMP.search(line):
        at = micros(found[0])
    elif found := _KLOG_STAMP.search(line):
        latest = as_datetime(now + 24 * HOUR).astimezone(zone)
        year = latest.year - (found[1][:4] > f"{latest:%m%d}")
        try:
            at = micros(datetime.strptime(f"{year}{found[1]}", _KLOG_TIME).replace(tzinfo=zone))
        except ValueError:
            raise BadInput(f"{found[0]} is not a time of the past year") from None
    else:
        raise BadInput(f"the line that says {_OPENING!r} has no time: keep that line whole")
    if at > now + 60 * SECOND:
        raise BadInput(f"the dump of {rfc3339(at)} is in the future: give its zone with --zone")
    return at


def _read_node(text: str) -> CachedNode:
    scheduled = text.partition("Nominated Pods")[0]
    name, count, pods = _NAME.match(text), _COUNT.search(text), _POD.findall(scheduled)
    requested, allocatable = _REQUESTED.search(text), _ALLOCATABLE.search(text)
    if not (name and requested and allocatable and count and int(count[1]) == len(pods)):
        node = name[0] if name else ""
        raise BadInput(f"the entry of the node {node!r:.80} is cut short or altered")
    cpu, mem, storage = map(int, requested.groups()[:3])
    figures = {
        "cpu": Decimal(cpu) / 1000 if cpu % 1000 else cpu // 1000,
        "mem": mem,
        "ephemeral-storage": storage,
        "pods": len(pods),
        **dict.fromkeys(_scalars(allocatable[4]), 0),
        **_scalars(requested[4]),
    }
    if len(figures) > MAX_RESOURCES:  # Then the ledger may lack some of them.
        figures = {name: figures[name] for name in ("cpu", "mem", "pods")}
    pending = {uid: f"{space}/{pod}" for pod, space, uid, phase in pods if phase == "Pending"}
    return CachedNode(name[0], figures, pending)


def _scalars(text: str) -> dict[str, int]:
    return {name: int(amount) for name, _, amount in (one.rpartition(":") for one in text.split())}


def reports(dumps: list[Dump], told: Told, lag: int) -> Iterator[Event]:
    """Only the last dump says what it withholds. The others may have been imported before."""
    for dump in dumps:
        for node in dump.nodes:
            worker = told.workers.get(node.name)
            if worker is None or worker.heard_at == dump.at:
                continue
            if not (reason := _doubt(node, worker, dump.at - lag)):
                yield PoolReported(dump.at, node.name, node.requested, "reserved")
            elif dump is dumps[-1]:
                yield ReportWithheld(dump.at, node.name, reason)


def _doubt(node: CachedNode, worker: ToldWorker, quiet_since: int) -> str | None:
    if worker.heard_at > quiet_since:
        return "the node has events from just before the dump, or after it"
    # The scheduler counts a pod from when it chooses a node, and binding can wait for a volume.
    if assumed := node.pending.keys() - worker.jobs.keys():
        return f"the scheduler may still be binding {node.pending[min(assumed)]:.400}"
    return None
