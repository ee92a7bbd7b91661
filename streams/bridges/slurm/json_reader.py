"""Reading Slurm's JSON, from `--json` or slurmrestd, in API versions 0.0.38 to 0.0.44."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from resledger.schemas.errors import BadInput
from resledger.schemas.times import SECOND
from resledger.streams.bridges.slurm.model import (
    SlurmJob,
    SlurmNode,
    figures,
    gpus_in,
    is_holding,
    optional,
    share_of,
    status_of,
)


def _listed(text: str, what: str) -> list[Any]:
    try:
        answer = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"the JSON is damaged: {error}") from None
    # With the controller down, the commands exit 0 with an empty list and say so only here.
    if isinstance(answer, dict) and answer.get("errors"):
        raise BadInput(f"Slurm reported an error instead of its {what}: {answer['errors']!r:.200}")
    if not isinstance(answer, dict) or not isinstance(answer.get(what), list):
        command = "scontrol --json show node" if what == "nodes" else "squeue -a --json"
        raise BadInput(f'the JSON has no list of "{what}": expected the output of `{command}`')
    return list(answer[what])


@contextmanager
def _understanding(what: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise BadInput(f"{what} is not as Slurm 22.05 to 25.11 write it ({error!r})") from None


def _number(value: Any) -> int:
    if isinstance(value, dict):
        return int(value["number"]) if value["set"] else 0
    return int(value)


def _words(value: Any) -> list[str]:
    return [word.upper() for word in ([value] if isinstance(value, str) else value)]


def read_nodes(text: str) -> dict[str, SlurmNode]:
    nodes = {}
    for number, node in enumerate(_listed(text, "nodes"), 1):
        with _understanding(f"node {number}"):
            name, gpus = node["name"], gpus_in(node["gres"])[0]
            states = _words(node["state"]) + _words(node.get("state_flags", []))
            configured = re.search(r"\bcpu=(\d+)", node.get("tres") or "")
            cpus = node.get("effective_cpus") or (configured[1] if configured else node["cpus"])
            memory = _number(node["real_memory"]) - _number(node.get("specialized_memory", 0))
            used = gpus_in(node["gres_used"])[0] if gpus and node.get("gres_used") else None
            nodes[name] = SlurmNode(
                name,
                status_of(states, bool(_number(node["slurmd_start_time"]))),
                figures(_number(cpus), memory, gpus or None),
                _number(node["cpus"]),
                _number(node["cores"]),
                _number(node["threads"]),
                figures(_number(node["alloc_cpus"]), _number(node["alloc_memory"]), used),
            )
    if not nodes:
        raise BadInput("the list of nodes is empty")
    return nodes


def read_jobs(text: str, nodes: Mapping[str, SlurmNode]) -> dict[str, SlurmJob]:
    jobs = {}
    for number, job in enumerate(_listed(text, "jobs"), 1):
        with _understanding(f"job {number} of the list"):
            states, shares = _words(job["job_state"]), {}
            gres = iter(job.get("gres_detail") or ())
            for name, cores, count, mib in () if "PENDING" in states else _allocations(job):
                node, detail = nodes.get(name), next(gres, "")
                cpus = _cpu_ids(node, cores) if node else []
                count = len(cpus) if count is None else count
                shares[name] = share_of(states, _number(job["priority"]), cpus, count, mib, detail)
            if is_holding(states) and not shares:
                raise BadInput(f"job {job['job_id']} is running and has no job_resources")
            id_ = str(job["job_id"])
            jobs[id_] = SlurmJob(
                id_,
                states[0],
                is_holding(states),
                _number(job["start_time"]) * SECOND or None,
                _number(job["end_time"]) * SECOND or None,
                optional(job.get("account")),
                optional(job.get("user_name")),
                optional(job.get("partition")),
                optional(job.get("resv_name")),
                shares,
            )
    return jobs


def _cpu_ids(node: SlurmNode, cores: list[tuple[int, int]]) -> list[int]:
    """Numbered as `scontrol` numbers them: each core's threads together."""
    firsts = ((socket * node.cores + core) * node.threads for socket, core in cores)
    return [first + thread for first in firsts for thread in range(node.threads)]


def _allocations(job: Any) -> Iterator[tuple[str, list[tuple[int, int]], int | None, int]]:
    """For each node: its name, the sockets and cores held, the CPU count if given, and MiB."""
    resources = job.get("job_resources") or {}
    for node in resources.get("allocated_nodes") or ():  # Up to 0.0.40.
        cores = [
            (int(socket), int(core))
            for socket, content in node["sockets"].items()
            for core, state in content["cores"].items()
            if state.startswith("allocated")
        ]
        yield node["nodename"], cores, None, _number(node["memory_allocated"])
    if isinstance(resources.get("nodes"), dict):
        for node in resources["nodes"]["allocation"]:
            cores = [
                (socket["index"], core["index"])
                for socket in node["sockets"]
                for core in socket["cores"]
                if "ALLOCATED" in core["status"]
            ]
            yield node["name"], cores, node["cpus"]["count"], node["memory"]["allocated"]
