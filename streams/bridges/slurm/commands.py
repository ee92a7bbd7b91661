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
from resledger.streams.bridges.slurm.model import Labels, SlurmJob, Snapshot, is_holding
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
        async with asyncio.timeout(_COMMAND_SECONDS):  # wait_for can swallow a cancellation.
            output, errors = await process.communicate()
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


async def take_snapshot(distrusted: set[str]) -> tuple[Snapshot, list[Claim]]:
    """Nodes, jobs, nodes, jobs. The reads are not atomic, so what changed between is unsettled.

    The last is a list with no text of users' in it, which also exposes a forged record.
    `distrusted` are the jobs that it did not bear out the last time, and is renewed.
    """
    first, jobs, second = await show("node"), await show("job"), await show("node")
    fields = "%A|%T|%S|%N|%a|%u|%P|%q|%W"
    listing = await ask("squeue", "--local", "-a", "-h", "-t", "all", "-o", fields)
    try:
        earlier, snapshot, read = (
            scontrol.read_nodes(first),
            scontrol.read_nodes(second),
            Snapshot(),
        )
        scontrol.read_jobs(jobs, None, read)
        listed = dict(map(_listed, filter(None, listing.split("\n"))))
    except (BadInput, ValueError) as error:
        raise PollFailed(f"Slurm's answer was not whole: {error}") from None
    _settle(snapshot, read, listed, distrusted)
    distrusted.clear()
    distrusted.update(listed.keys() - snapshot.jobs.keys())
    snapshot.unsettled.update(n for n, one in snapshot.nodes.items() if earlier.nodes.get(n) != one)
    return snapshot, [listed[id_].claim for id_ in snapshot.unreadable]


def _listed(line: str) -> tuple[str, _Listed]:
    id_, state, start, nodes, *labels, licenses = line.split("|", 8)
    claim = Claim(Labels(*map(optional, labels)), frozenset(licenses_in(licenses)))
    return id_, _Listed(state, moment(start, None), names(nodes), claim)


def _settle(
    snapshot: Snapshot, read: Snapshot, listed: dict[str, _Listed], distrusted: Collection[str]
) -> None:
    """Take only the jobs that the listing bears out.

    It leaves out jobs that hold nothing: squeue folds an array's pending tasks into one line, and
    an ended job may have been purged. Any other that it lacks was forged by a job before it.
    """
    suspect = None
    for id_, job in read.jobs.items():
        if id_ in listed:
            suspect = id_
        elif job.holding and suspect:
            read.unreadable[suspect] = scontrol.AMBIGUOUS
    for id_, now in listed.items():
        said, why = read.jobs.get(id_), read.unreadable.get(id_)
        if said and not why and _agrees(said, now):
            snapshot.jobs[id_] = said
        elif is_holding([now.state]):
            snapshot.give_up(id_, now.nodes, why)
        elif (said or now.nodes) and id_ not in distrusted:
            snapshot.give_up(id_, now.nodes, None)
        if said and id_ in snapshot.unreadable and id_ not in distrusted and not why:
            snapshot.unsettled.update(said.allocations)  # It may have left them since.


def _agrees(job: SlurmJob, now: _Listed) -> bool:
    is_in_place = job.start == now.start and set(job.allocations) == set(now.nodes)
    return job.state == now.state and (is_in_place or not job.holding)
