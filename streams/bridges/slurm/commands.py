"""Asking a live Slurm. Every command here only reads."""

import asyncio
import os
import pwd
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final

from resledger.schemas.errors import BadInput, LedgerError
from resledger.schemas.events import (
    PartitionDefined,
    ReservationDefined,
    Rusage,
    TopologyEvent,
    saturate,
)
from resledger.schemas.times import Micros
from resledger.streams.bridges.slurm import scontrol
from resledger.streams.bridges.slurm.model import Snapshot, moment, names, numbers, optional

_COMMAND_SECONDS: Final = 120
# A user's defaults for these commands would hide jobs or change their format.
_USERS_DEFAULTS: Final = ("SQUEUE_", "SCONTROL_", "SSTAT_", "SLURM_JSON", "SLURM_YAML")


class PollFailed(LedgerError):
    """Slurm gave no whole answer this time."""


async def _ask(*command: str) -> str:
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(_USERS_DEFAULTS)
    }
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env={**kept, "SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"},
        )
    except FileNotFoundError:
        raise LedgerError(f"{command[0]} is not on the PATH: run this where Slurm is") from None
    try:
        output, errors = await asyncio.wait_for(process.communicate(), _COMMAND_SECONDS)
    except TimeoutError:
        raise PollFailed(f"{command[0]} gave no answer in {_COMMAND_SECONDS} s") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        said = (errors or output).decode(errors="replace").strip().rpartition("\n")[2]
        raise PollFailed(f"{command[0]} failed: {said}")
    return output.decode(errors="replace")


async def _show(what: str) -> str:
    return await _ask("scontrol", "-a", "-d", "-o", "show", what)


async def check_visibility() -> None:
    """Refuse to go on if Slurm would hide jobs or nodes from this user and call that none."""
    config = dict(re.findall(r"^(\w+)\s+= (.*)$", await _ask("scontrol", "show", "config"), re.M))
    hidden = {"jobs", "nodes"} & set(config.get("PrivateData", "").lower().split(","))
    if not hidden or os.geteuid() == 0 or f"({os.geteuid()})" in config.get("SlurmUser", ""):
        return
    user = pwd.getpwuid(os.geteuid()).pw_name
    level = ""
    if "slurmdbd" in config.get("AccountingStorageType", ""):
        level = await _ask("sacctmgr", "-nP", "show", "user", f"name={user}", "format=adminlevel")
    if level.strip() not in ("Operator", "Administrator"):
        raise LedgerError(
            f"Slurm's PrivateData hides {' and '.join(sorted(hidden))} from {user}: run the bridge "
            "as root, SlurmUser, or a user with AdminLevel=Operator"
        )


async def take_snapshot() -> Snapshot:
    """Nodes, jobs, nodes, jobs. The reads are not atomic, so what changed between is unsettled.

    The last is a list with no text of users' in it, which also exposes a forged record.
    """
    first, jobs, second = await _show("node"), await _show("job"), await _show("node")
    listing = await _ask("squeue", "-a", "-h", "-t", "all", "-o", "%A|%T|%S|%N")
    try:
        earlier = scontrol.read_nodes(first)
        snapshot = Snapshot(scontrol.read_nodes(second), *scontrol.read_jobs(jobs, None))
        _settle(snapshot, [line.split("|") for line in listing.splitlines()])
    except (BadInput, ValueError) as error:
        raise PollFailed(f"Slurm's answer was not whole: {error}") from None
    snapshot.unsettled.update(n for n, node in snapshot.nodes.items() if earlier.get(n) != node)
    return snapshot


def _settle(snapshot: Snapshot, listing: Sequence[Sequence[str]]) -> None:
    """Keep only the jobs that the listing bears out."""
    jobs, doubted = snapshot.jobs, set()
    listed = {
        id_: (state, moment(start, None), names(nodes)) for id_, state, start, nodes in listing
    }
    for before, id_ in zip([None, *jobs], jobs, strict=False):
        if id_ not in listed:  # If it was forged, that was in the text of the job before it.
            doubted |= {id_, before or id_}
    for id_, (state, start, nodes) in listed.items():
        job = jobs.get(id_)
        moved = job and job.holding and (job.start, set(job.shares)) != (start, set(nodes))
        if job is None or job.state != state or moved:
            doubted.add(id_)
    for id_ in doubted:
        job = jobs.pop(id_, None)
        snapshot.unsettled.update(
            job.shares if job else (), listed[id_][2] if id_ in listed else ()
        )
    snapshot.unreadable |= doubted & listed.keys()


async def definitions(snapshot: Snapshot) -> list[TopologyEvent]:
    """The partitions and reservations, dated 0."""
    partitions, reservations = await _show("partition"), await _show("reservation")
    try:
        return [*_partitions(partitions), *_reservations(reservations, snapshot)]
    except (BadInput, KeyError) as error:
        raise PollFailed(f"Slurm's answer was not whole: {error}") from None


def _partitions(text: str) -> Iterator[TopologyEvent]:
    for fields, _ in scontrol.records(text, "PartitionName"):
        allowed = fields.get("AllowAccounts", "ALL")
        accounts = None if allowed == "ALL" else tuple(allowed.split(","))
        yield PartitionDefined(
            Micros(0), fields["PartitionName"], tuple(names(fields["Nodes"])), accounts
        )


def _reservations(text: str, snapshot: Snapshot) -> Iterator[TopologyEvent]:
    for fields, record in scontrol.records(text, "ReservationName"):
        name = fields["ReservationName"]
        accounts = set((optional(fields["Accounts"]) or "").split(",")) - {""}
        if any(account.startswith("-") for account in accounts):
            continue  # "All but these" has no form in the ledger.
        # One for users or groups is known to admit the accounts of the jobs that run in it.
        accounts |= {
            j.account for j in snapshot.jobs.values() if j.reservation == name and j.account
        }
        start, end = (Micros(moment(fields[edge], None) or 0) for edge in ("StartTime", "EndTime"))
        admitted = tuple(sorted(accounts))
        cores = re.findall(r"\sNodeName=(\S+) CoreIDs=([\d,-]+)", record)
        for node, listed in cores:  # A definition holds the same devices on each of its workers.
            threads = snapshot.nodes[node].threads
            ids = tuple(str(core * threads + n) for core in numbers(listed) for n in range(threads))
            yield ReservationDefined(
                Micros(0), f"{name}/{node}", (node,), admitted, start, end, {"cpu": ids}
            )
        if not cores and (nodes := names(fields["Nodes"])):
            yield ReservationDefined(Micros(0), name, tuple(nodes), admitted, start, end)


async def sample_memory(jobs: Sequence[str], at: Micros) -> list[Rusage]:
    """A step on several nodes has only a total, so those nodes get no sample of its job."""
    fields = "JobID%64,NodeList%999,TRESUsageInTot%999"
    listing = await _ask(
        "sstat", "-a", "-n", "-P", "--noconvert", "-j", ",".join(jobs), "-o", fields
    )
    used: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    unknown: set[tuple[str, str]] = set()
    for step, nodes, usage in (
        line.split("|") for line in listing.splitlines() if line.count("|") == 2
    ):
        job, on, memory = (
            step.partition(".")[0],
            names(nodes),
            re.search(r"\bmem=(\d+)(?:,|$)", usage),
        )
        if len(on) == 1 and memory:
            used[on[0]][job] += int(memory[1])
        elif len(on) > 1:
            unknown.update((node, job) for node in on)
    return [
        Rusage(at, node, {"mem": samples})
        for node, of_node in used.items()
        if (
            samples := {
                job: saturate(n) for job, n in of_node.items() if (node, job) not in unknown
            }
        )
    ]
