"""Reading Slurm's JSON, from `--json` or slurmrestd, in API versions 0.0.38 to 0.0.44."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

import msgspec

from resledger.schemas.errors import BadInput
from resledger.schemas.times import SECOND, Micros, micros
from resledger.streams.bridges.slurm.model import (
    Allocation,
    Labels,
    SlurmJob,
    SlurmNode,
    Snapshot,
    is_holding,
    node_figures,
)
from resledger.streams.bridges.slurm.spelling import licenses_in, names, optional, tres_in

MISSHAPEN: Final = (LookupError, TypeError, ValueError, AttributeError, BadInput)
# A prompt or a title may stand above the JSON.
_TITLE: Final = re.compile(r'(?:[^\n|=]*\n){0,5}?\s*(?=\{\s*["}]|\[\s*[]{])')
_UNSET: Final = 0xFFFE  # Slurm's NO_VAL16.
_THREADS: Final = 0x8000  # The bit of core_spec that makes it a thread_spec.


def is_json(text: str) -> bool:
    return bool(_TITLE.match(text))


def listed(text: str, what: str, command: str) -> list[Any]:
    try:
        answer = msgspec.json.decode(text[title.end() :] if (title := _TITLE.match(text)) else text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"the JSON is damaged: {error}") from None
    # With the controller down, the commands exit 0 with an empty list and say so only here.
    if isinstance(answer, dict) and answer.get("errors"):
        raise BadInput(f"Slurm reported an error instead of its {what}: {answer['errors']!r:.200}")
    if not isinstance(answer, dict) or not isinstance(answer.get(what), list):
        raise BadInput(f'the JSON has no list of "{what}": expected the output of `{command}`')
    return list(answer[what])


def misshapen(error: Exception) -> str:
    return f"it is not as Slurm 21.08 to 25.11 write it ({error!r:.100})"


def number(value: Any, unset: int = 0) -> int:
    if isinstance(value, dict):
        return int(value["number"]) if value["set"] else unset
    return unset if value is None else int(value)


def moment(value: Any) -> Micros | None:
    return micros(number(value)) or None


def words(value: Any) -> list[str]:
    return [word.upper() for word in ([value] if isinstance(value, str) else value)]


def alias(array: Any, task: Any, whole: Any, part: Any) -> str | None:
    """From an array's id and the task's number, or a heterogeneous job's id and the part's."""
    if number(array) and number(task, -1) >= 0:
        return f"{number(array)}_{number(task)}"
    return f"{number(whole)}+{number(part)}" if number(whole) else None


def read_nodes(text: str) -> Snapshot:
    snapshot, why = Snapshot(), "the list of nodes is empty"
    for place, node in enumerate(listed(text, "nodes", "scontrol --json show node"), 1):
        if not isinstance(node, dict) or not isinstance(node.get("name"), str):
            raise BadInput(f"node {place} of the list has no name")
        try:
            snapshot.nodes[node["name"]] = _node(node)
        except MISSHAPEN as error:
            snapshot.doubts[node["name"]] = misshapen(error)
            why = f"node {node['name']}: {misshapen(error)}"
    if not snapshot.nodes:
        raise BadInput(why)
    return snapshot


def _node(node: Any) -> SlurmNode:
    configured = re.search(r"\bcpu=(\d+)", node.get("tres") or "")
    return SlurmNode(
        node["name"],
        frozenset(words(node["state"]) + words(node.get("state_flags", []))),
        bool(number(node["slurmd_start_time"])),
        optional(node.get("reason")),
        *node_figures(
            number(node.get("effective_cpus") or (configured[1] if configured else node["cpus"])),
            number(node["real_memory"]) - number(node.get("specialized_memory")),
            node["gres"],
            number(node["alloc_cpus"]),
            number(node["alloc_memory"]),
            node.get("gres_used"),
        ),
        number(node["cpus"]),
        number(node.get("sockets"), 1),
        number(node["cores"]),
        number(node["threads"]),
    )


def read_jobs(text: str, snapshot: Snapshot) -> None:
    """Add the jobs to a snapshot of the nodes."""
    for place, job in enumerate(listed(text, "jobs", "squeue -a --json"), 1):
        if not isinstance(job, dict) or "job_state" not in job or "job_id" not in job:
            raise BadInput(f"job {place} of the list is not as `squeue -a --json` writes one")
        id_ = str(job["job_id"])
        try:
            snapshot.jobs[id_] = _job(job, snapshot.nodes)
        except MISSHAPEN as error:
            nodes = names(job["nodes"]) if isinstance(job.get("nodes"), str) else snapshot.nodes
            snapshot.give_up(id_, nodes, misshapen(error))


def _job(job: Any, nodes: Mapping[str, SlurmNode]) -> SlurmJob:
    states, allocations = words(job["job_state"]), {}
    gres = iter(job.get("gres_detail") or ())
    for name, cores, mib in () if "PENDING" in states else _allocations(job):
        threads = _threads(nodes[name], cores) if name in nodes else []
        allocations[name] = Allocation(threads, mib, next(gres, ""))
    if is_holding(states) and not allocations and optional(job.get("nodes", "?")):
        raise BadInput("it is running and has no job_resources")
    sharing = job.get("shared", job.get("oversubscribe", ...))
    return SlurmJob(
        id=str(job["job_id"]),
        alias=alias(
            *map(job.get, ("array_job_id", "array_task_id", "het_job_id", "het_job_offset"))
        ),
        state="COMPLETING" if "COMPLETING" in states else states[0],
        holding=is_holding(states),
        labels=Labels(
            *(optional(job.get(n)) for n in ("account", "user_name", "partition", "qos"))
        ),
        start=moment(job["start_time"]),
        end=moment(job["end_time"]),
        allocations=allocations,
        cpus=number(job.get("cpus")) or None,
        tres=tres_in(job.get("tres_alloc_str") or ""),
        licenses=licenses_in(job.get("licenses_allocated") or job.get("licenses") or ""),
        reservation=optional(job.get("resv_name")),
        submitted=moment(job.get("submit_time")),
        resized=moment(job.get("resize_time")),
        suspended_or_resumed=moment(job.get("suspend_time")),
        ran_before=number(job.get("pre_sus_time")) * SECOND,
        by_admin="SUSPENDED" in states and number(job["priority"]) == 0,
        is_held=str(job.get("state_reason")).startswith("JobHeld"),
        specializes=_specializes(job),
        oversubscribes=None if sharing is ... else _oversubscribes(sharing),
    )


def _specializes(job: Any) -> bool | None:
    """Later versions spell "none" as 0 cores, and what is left of the unset value in threads."""
    if "core_spec" not in job:
        return None
    counts = number(job["core_spec"]), number(job.get("thread_spec"))
    return any(0 < count < _UNSET - _THREADS for count in counts)


def _oversubscribes(sharing: Any) -> bool:
    return sharing is True or bool(sharing and {"SHARED", "OVERSUBSCRIBE"} & set(words(sharing)))


def _threads(node: SlurmNode, cores: list[tuple[int, int]]) -> list[int]:
    """Numbered as `scontrol` numbers them: each core's threads together."""
    firsts = ((socket * node.cores + core) * node.threads for socket, core in cores)
    return [first + thread for first in firsts for thread in range(node.threads)]


def _allocations(job: Any) -> Iterator[tuple[str, list[tuple[int, int]], int]]:
    """For each node: its name, the sockets and cores held, and MiB."""
    resources = job.get("job_resources") or {}
    for node in resources.get("allocated_nodes") or ():  # Up to 0.0.40.
        cores = [
            (int(socket), int(core))
            for socket, content in node["sockets"].items()
            for core, state in content["cores"].items()
            if state.startswith("allocated")
        ]
        yield node["nodename"], cores, number(node["memory_allocated"])
    if isinstance(resources.get("nodes"), dict):
        for node in resources["nodes"]["allocation"]:
            cores = [
                (socket["index"], core["index"])
                for socket in node["sockets"]
                for core in socket["cores"]
                if "ALLOCATED" in core["status"]
            ]
            yield node["name"], cores, node["memory"]["allocated"]
