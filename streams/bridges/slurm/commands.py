"""Asking a live Slurm. Every command here only reads, and asks the local cluster alone."""

import asyncio
import os
import pwd
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Final, NamedTuple

from resledger.schemas.errors import BadInput, LedgerError
from resledger.schemas.times import Micros
from resledger.streams.bridges.slurm import scontrol
from resledger.streams.bridges.slurm.model import Labels, Snapshot
from resledger.streams.bridges.slurm.spelling import licenses_in, moment, names, optional

_COMMAND_SECONDS: Final = 120
# A user's defaults for these commands would hide jobs or change their format.
_USERS_DEFAULTS: Final = (
    *("SQUEUE_", "SCONTROL_", "SSTAT_", "SACCT_", "SLURM_JSON", "SLURM_YAML", "SLURM_CLUSTERS"),
)
_OUR_SETTINGS: Final = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0", "TZ": "UTC"}


class PollFailed(LedgerError):
    """Slurm gave no whole answer this time."""


async def ask(*command: str) -> str:
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(_USERS_DEFAULTS)
    }
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=kept | _OUR_SETTINGS,
        )
    except FileNotFoundError:
        failure = LedgerError if command[0] in ("scontrol", "squeue") else PollFailed
        raise failure(f"{command[0]} is not on the PATH: run this where Slurm is") from None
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


async def show(*what: str) -> str:
    return await ask("scontrol", "--local", "-a", "-d", "-o", "show", *what)


@dataclass(frozen=True)
class Config:
    version: tuple[int, ...]
    booted: Micros | None
    has_accounting: bool
    enforced: frozenset[str]
    private: frozenset[str]
    is_privileged: bool  # We are root or SlurmUser.


async def read_config() -> Config:
    said = dict(re.findall(r"^(\w+)\s+= (.*)$", await ask("scontrol", "show", "config"), re.M))
    return Config(
        tuple(map(int, re.findall(r"\d+", said.get("SLURM_VERSION", ""))[:2])),
        moment(said.get("BOOT_TIME"), None),
        "slurmdbd" in said.get("AccountingStorageType", ""),
        frozenset(said.get("AccountingStorageEnforce", "").lower().split(",")),
        frozenset(said.get("PrivateData", "").lower().split(",")),
        os.geteuid() == 0 or f"({os.geteuid()})" in said.get("SlurmUser", ""),
    )


async def check_visibility(config: Config) -> None:
    """Refuse to go on if Slurm would hide jobs or nodes from this user and call that none."""
    hidden = {"jobs", "nodes"} & config.private
    if not hidden or config.is_privileged:
        return
    user = pwd.getpwuid(os.geteuid()).pw_name
    level = ""
    if config.has_accounting:
        level = await ask("sacctmgr", "-nP", "show", "user", f"name={user}", "format=adminlevel")
    if level.strip() not in ("Operator", "Administrator"):
        raise LedgerError(
            f"Slurm's PrivateData hides {' and '.join(sorted(hidden))} from {user}: run the bridge "
            "as root, SlurmUser, or a user with AdminLevel=Operator"
        )


class Claim(NamedTuple):
    """What a job that we could not pin down may count against."""

    labels: Labels
    licenses: frozenset[str]


class _Listed(NamedTuple):
    state: str
    start: int | None
    nodes: list[str]
    claim: Claim


async def take_snapshot() -> tuple[Snapshot, list[Claim]]:
    """Nodes, jobs, nodes, jobs. The reads are not atomic, so what changed between is unsettled.

    The last is a list with no text of users' in it, which also exposes a forged record.
    """
    first, jobs, second = await show("node"), await show("job"), await show("node")
    fields = "%A|%T|%S|%N|%a|%u|%P|%q|%W"
    listing = await ask("squeue", "--local", "-a", "-h", "-t", "all", "-o", fields)
    try:
        earlier, snapshot = scontrol.read_nodes(first).nodes, scontrol.read_nodes(second)
        scontrol.read_jobs(jobs, None, snapshot)
        claims = _settle(snapshot, dict(map(_listed, filter(None, listing.split("\n")))))
    except (BadInput, ValueError) as error:
        raise PollFailed(f"Slurm's answer was not whole: {error}") from None
    snapshot.unsettled.update(n for n, node in snapshot.nodes.items() if earlier.get(n) != node)
    return snapshot, claims


def _listed(line: str) -> tuple[str, _Listed]:
    id_, state, start, nodes, *labels, licenses = line.split("|", 8)
    claim = Claim(Labels(*map(optional, labels)), frozenset(licenses_in(licenses)))
    return id_, _Listed(state, moment(start, None), names(nodes), claim)


def _settle(snapshot: Snapshot, listed: dict[str, _Listed]) -> list[Claim]:
    """Keep only the jobs that the listing bears out.

    It leaves out jobs that hold nothing: squeue folds an array's pending tasks into one line, and
    an ended job may have been purged. Any other that it lacks was forged by a job before it.
    """
    jobs, suspect, doubted = snapshot.jobs, None, set()
    for id_, job in list(jobs.items()):
        if id_ in listed:
            suspect = id_
            continue
        del jobs[id_]
        if job.holding and suspect:
            doubted.add(suspect)
            why = f"job {suspect} is unreadable: its text can be read in two ways"
            snapshot.give_up(suspect, listed[suspect].nodes, why)
    for id_, now in listed.items():
        if not (read := jobs.get(id_)):
            doubted.update([id_] if now.nodes else [])
        elif read.state != now.state or (
            read.holding and _has_moved(read.start, read.allocations, now)
        ):
            doubted.add(id_)
    for id_ in doubted:
        snapshot.unsettled.update(
            listed[id_].nodes, jobs.pop(id_).allocations if id_ in jobs else ()
        )
    snapshot.unreadable = (snapshot.unreadable | doubted) & listed.keys()
    return [listed[id_].claim for id_ in snapshot.unreadable]


def _has_moved(start: int | None, nodes: Collection[str], now: _Listed) -> bool:
    return start != now.start or set(nodes) != set(now.nodes)
