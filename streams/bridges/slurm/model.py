"""What Slurm held at one moment, whichever form it was read from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from resledger.schemas.events import MAX_NAME_LENGTH, Basis, Devices, Kind, ListedJob, Status
from resledger.schemas.times import Micros
from resledger.streams.bridges.slurm.spelling import MIB, gpus_in

_UNAVAILABLE: Final = {"DOWN", "FUTURE", "REBOOT_ISSUED", "INVALID_REG"}
_ASLEEP: Final = {"POWERING_DOWN", "POWERED_DOWN"}
_CLOSED: Final = {"DRAIN", "FAIL", "MAINTENANCE", "REBOOT_REQUESTED"}
_HEALTHY: Final = {
    *("IDLE", "MIXED", "ALLOCATED", "COMPLETING", "PLANNED", "RESERVED", "POWER_DOWN", "CLOUD"),
    *("DYNAMIC", "DYNAMIC_NORM", "DYNAMIC_FUTURE", "BLOCKED", "POWER_DRAIN", "POWER_UP"),
}
_HOLDING: Final = {"RUNNING", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED", "SUSPENDED"}


@dataclass(frozen=True)
class SlurmNode:
    name: str
    states: frozenset[str]
    registered: bool
    stated_reason: str | None
    capacity: dict[str, int]
    allocated: dict[str, int]  # Slurm's own figures.
    cpus: int  # Counting those kept for the system.
    sockets: int
    cores: int  # On each socket.
    threads: int

    @property
    def cpus_per_core(self) -> int:
        """A node whose CPUs are its cores is scheduled by them, whatever its threads."""
        return self.threads if self.cpus > self.sockets * self.cores else 1

    @property
    def status(self) -> Status:
        if self.states & _UNAVAILABLE:
            return "UNAVAIL"
        # NOT_RESPONDING, UNKNOWN, POWERING_UP, or a word that is new to us.
        is_unsure = not self.registered or not self.states or self.states - _HEALTHY - _CLOSED
        if is_unsure and not self.states & _ASLEEP:  # Slurm wakes such a node for a job.
            return "RECONCILING"
        return "CLOSED" if self.states & _CLOSED else "OK"

    @property
    def reason(self) -> str | None:
        if self.status == "OK":
            return "powered down" if self.states & _ASLEEP else None
        flags = "+".join(sorted(self.states - _HEALTHY)) or "not yet registered"
        return (self.stated_reason or flags)[:MAX_NAME_LENGTH]


def node_figures(
    cpus: int, mib: int, gres: str, cpus_used: int, mib_used: int, gres_used: str | None
) -> tuple[dict[str, int], dict[str, int]]:
    """A node's capacity, and what Slurm says is allocated of it."""
    gpus = {name: count for name, count in gpus_in(gres).amounts.items() if count}
    used = gpus_in(gres_used).amounts if gres_used else {}
    return (
        {"cpu": cpus, "mem": mib * MIB, **gpus},
        {"cpu": cpus_used, "mem": mib_used * MIB, **{n: used[n] for n in gpus if n in used}},
    )


class Allocation(NamedTuple):
    """A job's part of one node, as Slurm prints it."""

    threads: Sequence[int] | None  # Each core's together. None if Slurm cut the list short.
    mib: int
    gres: str


class Labels(NamedTuple):
    account: str | None
    user: str | None
    partition: str | None
    qos: str | None


@dataclass(frozen=True)
class SlurmJob:
    id: str
    alias: str | None
    state: str
    holding: bool
    labels: Labels
    start: Micros | None
    end: Micros | None
    allocations: Mapping[str, Allocation]
    cpus: int | None  # On all its nodes.
    tres: Mapping[str, int]
    licenses: Mapping[str, int]
    reservation: str | None
    submitted: Micros | None  # A requeue renews it.
    resized: Micros | None
    suspended_or_resumed: Micros | None
    ran_before: int  # For how long, before its last suspension.
    by_admin: bool  # It is suspended, and not by preemption.
    is_held: bool  # A hold leaves the same priority of 0, which is all that tells those apart.
    # These are None if its record does not say.
    specializes: bool | None  # It asked for --core-spec or --thread-spec.
    oversubscribes: bool | None

    @property
    def suspended(self) -> bool:
        return self.state == "SUSPENDED"


def is_holding(states: Collection[str]) -> bool:
    return "COMPLETING" not in states and not _HOLDING.isdisjoint(states)


@dataclass
class Snapshot:
    nodes: dict[str, SlurmNode] = field(default_factory=dict)
    jobs: dict[str, SlurmJob] = field(default_factory=dict)
    # Jobs of which nothing is known this time, each with why. None if it changed as it was read.
    unreadable: dict[str, str | None] = field(default_factory=dict)
    unsettled: set[str] = field(default_factory=set)  # Nodes whose figures and jobs may not match.
    doubts: dict[str, str] = field(default_factory=dict)  # Why a node cannot be judged.

    def give_up(self, job: str, nodes: Collection[str], why: str | None) -> None:
        self.unreadable[job] = why
        self.unsettled.update(nodes)
        if why:
            self.doubts |= dict.fromkeys(nodes, f"job {job} is unreadable: {why}"[:MAX_NAME_LENGTH])


@dataclass
class Observed:
    """A node or a counter in the ledger's terms. Its jobs are as they would be if not suspended."""

    capacity: dict[str, int]
    jobs: dict[str, ListedJob]
    reports: list[tuple[dict[str, int], Basis]] | None  # None if its figures were not read.
    settled: bool
    kind: Kind = "machine"
    status: Status = "OK"
    reason: str | None = None
    devices: Devices | None = None
    doubt: str | None = None
