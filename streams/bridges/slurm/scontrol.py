"""Reading `scontrol show`, one record to a line or not.

Its text is unescaped, and users write some of it: a job's name comes before the fields that we
need, and its comment and paths after them. So those fields are found by the fixed run of text
that opens them, and a job whose record can be read in two ways is not read at all.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import tzinfo
from typing import Final

from resledger.schemas.errors import BadInput
from resledger.streams.bridges.slurm.model import (
    Share,
    SlurmJob,
    SlurmNode,
    figures,
    gpus_in,
    is_holding,
    moment,
    names,
    numbers,
    optional,
    share_of,
    status_of,
)

_FIELD: Final = re.compile(r"(?<!\S)([A-Za-z_/:]+)=(\S*)")
_HEAD: Final = re.compile(r"^JobId=(\d+) ", re.M)
_OPENING: Final = re.compile(
    r"\sUserId=([^\s(]{1,99})\(\d+\) GroupId=[^\n(]{1,99}\(\d+\)"
    r"(?: MCS_label=\S*)?\s+Priority=(\d+) "
)
_SHARE: Final = re.compile(r"\sNodes=(\S+) CPU_IDs=([\d,-]*) Mem=(\d+) GRES(?:_IDX)?=(\S*)")
_NEEDED: Final = ("JobState", "Account", "Partition", "StartTime", "EndTime", "NodeList")


def records(text: str, first_field: str) -> Iterator[tuple[Mapping[str, str], str]]:
    """Each record's fields and text. The first of a name wins, as free text comes last."""
    for record in re.split(rf"^(?={first_field}=)", text, flags=re.M)[1:]:
        yield dict(reversed(_FIELD.findall(record))), record


def read_nodes(text: str) -> dict[str, SlurmNode]:
    nodes = {}
    for fields, _ in records(text, "NodeName"):
        name = fields["NodeName"]
        try:
            gpus = gpus_in(fields["Gres"])[0]
            used = gpus_in(fields["GresUsed"])[0] if gpus and "GresUsed" in fields else None
            memory = int(fields["RealMemory"]) - int(fields.get("MemSpecLimit", 0))
            nodes[name] = SlurmNode(
                name,
                status_of(fields["State"].split("+"), bool(optional(fields["SlurmdStartTime"]))),
                figures(int(fields.get("CPUEfctv") or fields["CPUTot"]), memory, gpus or None),
                int(fields["CPUTot"]),
                int(fields["CoresPerSocket"]),
                int(fields["ThreadsPerCore"]),
                figures(int(fields["CPUAlloc"]), int(fields["AllocMem"]), used),
            )
        except (KeyError, ValueError) as error:
            raise BadInput(
                f"node {name} lacks a usable {error}: save all of `scontrol -a -d show node`"
            ) from None
    if not nodes:
        raise BadInput("there are no nodes: expected the output of `scontrol -a -d show node`")
    return nodes


def read_jobs(text: str, zone: tzinfo | None) -> tuple[dict[str, SlurmJob], set[str], set[str]]:
    """The jobs, the ids of those that could not be read, and the nodes that those may be on."""
    openings = list(_OPENING.finditer(text))
    if not openings:
        if "No jobs in the system" not in text:
            raise BadInput("there are no jobs: expected the output of `scontrol -a -d show job`")
        return {}, set(), set()
    read: list[tuple[list[str], re.Match[str], str]] = []
    before = 0
    for opening, following in zip(openings, [*openings[1:], None], strict=True):
        rest = text[opening.end() : following.start() if following else None]
        body, whole, _ = rest.partition("MinCPUsNode=")
        if not whole and following is None:
            raise BadInput("the last job is cut short")
        # With no id before it, this opening or the one before was typed by a user.
        ids = _HEAD.findall(text, before, opening.start()) or (read[-1][0] if read else [])
        read.append((ids, opening, body))
        before = opening.end()
    if _HEAD.search(text, before) and not text.endswith("\n"):
        raise BadInput("the last job is cut short")
    claims = Counter(id_ for ids, _, _ in read for id_ in ids)
    jobs, unreadable, nodes = {}, set(), set()
    for (ids, opening, body), after in zip(read, [*read[1:], None], strict=True):
        pairs = _FIELD.findall(body)
        counts = Counter(name for name, _ in pairs)
        # An id that comes twice was forged once, in the text of the job before that.
        near = [*ids, *(after[0] if after else ())]
        if (
            len(ids) == 1
            and all(claims[id_] == 1 for id_ in near)
            and all(counts[name] == 1 for name in _NEEDED)
        ):
            jobs[ids[0]] = _job(ids[0], opening, dict(pairs), body, zone)
        else:
            unreadable.update(ids)
            nodes.update(re.findall(r"\sNodeList=(\S+)", body))
    return jobs, unreadable, {name for listed in nodes for name in _names_or_none(listed)}


def _names_or_none(host_list: str) -> list[str]:
    try:
        return names(host_list)
    except BadInput:
        return []


def _job(
    id_: str, opening: re.Match[str], fields: Mapping[str, str], body: str, zone: tzinfo | None
) -> SlurmJob:
    states = [fields["JobState"]]
    shares: dict[str, Share] = {}
    for nodes, ids, mib, gres in _SHARE.findall(body):
        cpus = numbers(ids)
        share = share_of(states, int(opening[2]), cpus, len(cpus), int(mib), gres)
        shares |= dict.fromkeys(names(nodes), share)
    if is_holding(states) and not shares and optional(fields["NodeList"]):
        raise BadInput(f"job {id_} has no CPU_IDs: `scontrol show job` needs -d")
    return SlurmJob(
        id_,
        states[0],
        is_holding(states),
        moment(fields["StartTime"], zone),
        moment(fields["EndTime"], zone),
        optional(fields["Account"]),
        opening[1],
        optional(fields["Partition"]),
        fields.get("Reservation"),
        {} if "PENDING" in states else shares,
    )
