"""Each node's jobs, counted as Slurm counts them, beside Slurm's own figures.

Slurm keeps a set of allocated cores for each node. `CPUAlloc` is the size of that set in CPUs, so
it is compared with the distinct CPUs that the jobs name. What Slurm prints of a job is not always
what it put in the set:

    the job prints      on a node with                  Slurm counts
    CPU_IDs=0-3         2 threads, and CPUs = cores     2: the ids are threads
    0-6 and CoreSpec=1  8 CPUs                          8: specialization takes the whole node
    0-7                 8 CPUs, 2 kept for the system   6: never more than the node offers
    127 characters      any                             more: the list is cut, and NumCPUs tells

Where the count cannot be had exactly, the node gets a *doubt* in place of a report.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from msgspec.structs import replace

from resledger.schemas.events import Basis, ListedJob
from resledger.streams.bridges.slurm.model import Observed, SlurmJob, SlurmNode, Snapshot
from resledger.streams.bridges.slurm.spelling import MIB, gpus_in


def observe(snapshot: Snapshot) -> dict[str, Observed]:
    shares: dict[str, dict[str, ListedJob]] = defaultdict(dict)
    doubts = dict(snapshot.doubts)
    for job in snapshot.jobs.values():
        for name, share, doubt in _shares(job, snapshot.nodes):
            shares[name][job.id] = share
            if doubt and job.holding:
                doubts.setdefault(name, doubt)
    observed = {}
    for name, node in snapshot.nodes.items():
        mine = shares[name]
        holding = [job for job in map(snapshot.jobs.__getitem__, mine) if job.holding]
        for id_ in _double_booked(holding, mine):
            mine[id_] = replace(mine[id_], double_booked=True)
        counts = {"cpu": node.cpus, "gpu": node.capacity.get("gpu", 0)}
        observed[name] = Observed(
            node.capacity,
            mine,
            _reports(node, [mine[job.id] for job in holding]),
            name not in snapshot.unsettled,
            status=node.status,
            reason=node.reason,
            devices={resource: _ids(range(n)) for resource, n in counts.items() if n},
            doubt=doubts.get(name) or _doubt(node, holding, mine),
        )
    return observed


def split(total: int, parts: int, place: int) -> int:
    """One of some nearly equal parts that add up exactly."""
    return total // parts + (place < total % parts)


def as_listed(job: SlurmJob, reserved: Mapping[str, int]) -> ListedJob:
    held = {name: amount for name, amount in reserved.items() if amount}
    account, user, partition, qos = job.labels
    return ListedJob(job.id, held, job.start, account, user, partition, qos=qos, alias=job.alias)


def _shares(
    job: SlurmJob, nodes: Mapping[str, SlurmNode]
) -> Iterator[tuple[str, ListedJob, str | None]]:
    known = {name: nodes[name] for name in job.allocations if name in nodes}
    cpus = {name: _cpus(job, node) for name, node in known.items()}
    cut = [name for name, held in cpus.items() if held is None]
    rest = (job.cpus or 0) - sum(held[0] for held in cpus.values() if held)
    is_exact = len(cut) == 1 and len(known) == len(job.allocations) and rest > 0
    places = {name: place for place, name in enumerate(cut)}
    for place, (name, node) in enumerate(known.items()):
        allocation, doubt = job.allocations[name], None
        count, ids = cpus[name] or (split(max(rest, 0), len(cut), places[name]), ())
        if name in places and (not is_exact or count % node.cpus_per_core):
            doubt = "Slurm cut short a job's list of CPUs"
        gpus = gpus_in(allocation.gres)
        reserved = {"cpu": count, "mem": allocation.mib * MIB, **gpus.amounts}
        devices = {"cpu": ids, "gpu": _ids(tuple(sorted(gpus.ids)))}
        billing = split(job.tres.get("billing", 0), len(known), place)
        share = replace(
            as_listed(job, _with_gpu_type(reserved, node)),
            devices={resource: some for resource, some in devices.items() if some},
            billed={"billing": billing} if "billing" in job.tres else None,
            estimated=True,
        )
        yield name, share, doubt


def _cpus(job: SlurmJob, node: SlurmNode) -> tuple[int, tuple[str, ...]] | None:
    """How many the job holds and, if it is known, which."""
    threads, offered = job.allocations[node.name].threads, node.capacity["cpu"]
    if not job.specializes:
        if threads is None:
            return None
        held = (
            threads if node.cpus_per_core == node.threads else {n // node.threads for n in threads}
        )
        if len(held) <= offered:
            return len(held), _ids(tuple(sorted(held)))
    return offered, _ids(range(offered)) if offered == node.cpus else ()


@lru_cache(maxsize=4096)
def _ids(numbers: Sequence[int]) -> tuple[str, ...]:
    return tuple(map(str, numbers))


def _with_gpu_type(reserved: dict[str, int], node: SlurmNode) -> dict[str, int]:
    """A job that asked for no type may print none."""
    if "gpu" in reserved and not _typed(reserved):
        for name, count in _typed(node.capacity).items():
            if count == node.capacity["gpu"]:
                return {**reserved, name: reserved["gpu"]}
    return reserved


def _typed(amounts: Mapping[str, int]) -> dict[str, int]:
    return {name: count for name, count in amounts.items() if name.startswith("gpu:")}


def _reports(node: SlurmNode, shares: list[ListedJob]) -> list[tuple[dict[str, int], Basis]]:
    counted = dict(node.allocated)
    if any("gpu" in one.reserved and not any(":" in n for n in one.reserved) for one in shares):
        counted = {name: n for name, n in counted.items() if name not in _typed(counted)}
    cpus = counted.pop("cpu")
    if cpus == node.cpus:  # select/linear counts those that are kept for the system too.
        cpus = node.capacity["cpu"]
    return [(counted, "reserved"), ({"cpu": cpus}, "distinct")]


def _doubt(node: SlurmNode, holding: list[SlurmJob], shares: Mapping[str, ListedJob]) -> str | None:
    using = [job for job in holding if not job.by_admin]
    is_full = node.allocated["cpu"] >= node.capacity["cpu"]
    if any(job.by_admin and job.is_held for job in holding):
        return "a job is both held and suspended, so Slurm does not say whether it keeps its CPUs"
    if "COMPLETING" in node.states and is_full and not using:
        return "it was completing, and select/linear then counts all its CPUs"
    is_unsaid = len(using) == 1 and is_full and using[0].specializes is None
    if is_unsaid and shares[using[0].id].reserved.get("cpu", 0) < node.capacity["cpu"]:
        return "its job's record does not say whether it takes the whole node"
    may_share = len(using) > 1 and any(job.suspended or job.oversubscribes for job in using)
    if may_share and not all("cpu" in (shares[job.id].devices or {}) for job in using):
        return "its jobs may share CPUs, and Slurm does not say which"
    if node.cpus < node.sockets * node.cores:
        return "it is scheduled by sockets"
    return None


def _double_booked(holding: list[SlurmJob], shares: Mapping[str, ListedJob]) -> Iterator[str]:
    """Jobs that Slurm started on a running job's CPUs, which it must have taken to be free.

    Resuming a job onto another's CPUs is the admin's doing, and Slurm then counts them once.
    """
    alone = [job for job in holding if job.oversubscribes is False and not job.suspended]
    taken: set[str] = set()
    for job in sorted(alone, key=lambda one: (_since(one), bool(one.suspended_or_resumed))):
        cpus = (shares[job.id].devices or {}).get("cpu", ())
        if job.suspended_or_resumed is None and not taken.isdisjoint(cpus):
            yield job.id
        taken.update(cpus)


def _since(job: SlurmJob) -> int:
    return job.suspended_or_resumed or job.start or 0
