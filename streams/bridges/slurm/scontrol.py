"""Reading `scontrol show`, one record to a line or not.

Its text is unescaped, and users write some of it: a job's name comes before the fields that we
need, and its comment and paths after them. So those fields are found by the fixed run of text
that opens them, and a job whose record can be read in two ways is not read at all.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import tzinfo
from typing import Final, NamedTuple

from resledger.schemas.errors import BadInput
from resledger.schemas.times import SECOND
from resledger.streams.bridges.slurm.model import (
    Allocation,
    Labels,
    SlurmJob,
    SlurmNode,
    Snapshot,
    is_holding,
    node_figures,
)
from resledger.streams.bridges.slurm.spelling import (
    licenses_in,
    moment,
    names,
    numbers,
    optional,
    tres_in,
)

_FIELD: Final = re.compile(r"(?<!\S)([A-Za-z_/:]+)=(\S*)")
_HEAD: Final = re.compile(
    r"^JobId=(\d+) (?:ArrayJobId=(\d+) ArrayTaskId=(\d+) |HetJobId=(\d+) HetJobOffset=(\d+) )?",
    re.M,
)
_OPENING: Final = re.compile(
    r"\sUserId=([^\s(]{1,99})\(\d+\) GroupId=[^\n(]{1,99}\(\d+\)"
    r"(?: MCS_label=\S*)?\s+Priority=(\d+) "
)
_SHARE: Final = re.compile(r"\sNodes=(\S+) CPU_IDs=([\d,-]*) Mem=(\d+) GRES(?:_IDX)?=(\S*)")
_CLOSING: Final = re.compile(
    r"(?:\sReservation=(\S+))?\s+OverSubscribe=(\w+) Contiguous=\d+ Licenses=(\S*)"
    r"(?: LicensesAlloc=(\S*))?"
)
_REASON: Final = re.compile(r"\sReason=(.*?)(?: \[\S*@[^]]*\]|\s*$)", re.M)
_NEEDED: Final = {"JobState", "Account", "Partition", "StartTime", "EndTime", "NodeList"}
AMBIGUOUS: Final = "its text can be read in two ways"
_CUT_AT: Final = 127  # Characters of CPU_IDs, before Slurm 25.11.


def records(text: str, first_field: str) -> Iterator[tuple[Mapping[str, str], str]]:
    """Each record's fields and text. The first of a name wins, as free text comes last."""
    for record in re.split(rf"^(?={first_field}=)", text, flags=re.M)[1:]:
        yield dict(reversed(_FIELD.findall(record))), record


def read_nodes(text: str) -> Snapshot:
    snapshot = Snapshot()
    for fields, record in records(text, "NodeName"):
        try:
            snapshot.nodes[fields["NodeName"]] = _node(fields, record)
        except (KeyError, ValueError, BadInput) as error:
            snapshot.doubts[fields["NodeName"]] = f"its record lacks a usable {error!s:.60}"
    if not snapshot.nodes:
        why = "".join(f" ({name}: {why})" for name, why in list(snapshot.doubts.items())[:1])
        raise BadInput(f"there are no nodes{why}: expected all of `scontrol -a -d show node`")
    return snapshot


def _node(fields: Mapping[str, str], record: str) -> SlurmNode:
    reason = _REASON.search(record)
    return SlurmNode(
        fields["NodeName"],
        frozenset(fields["State"].upper().split("+")),
        bool(optional(fields["SlurmdStartTime"])),
        optional(reason[1]) if reason else None,
        *node_figures(
            int(fields.get("CPUEfctv") or fields["CPUTot"]),
            int(fields["RealMemory"]) - int(fields.get("MemSpecLimit", 0)),
            fields["Gres"],
            int(fields["CPUAlloc"]),
            int(fields["AllocMem"]),
            fields.get("GresUsed"),
        ),
        int(fields["CPUTot"]),
        int(fields.get("Sockets", 1)),
        int(fields["CoresPerSocket"]),
        int(fields["ThreadsPerCore"]),
    )


class _Record(NamedTuple):
    heads: list[re.Match[str]]  # One, unless a user has typed another.
    opening: re.Match[str]
    body: str
    closing: re.Match[str] | None


def read_jobs(text: str, zone: tzinfo | None, snapshot: Snapshot) -> None:
    """Add the jobs to a snapshot of the nodes."""
    read = list(_job_records(text))
    claims = Counter(head[1] for one in read for head in one.heads)
    for one, after in zip(read, [*read[1:], None]):
        ids, pairs = [head[1] for head in one.heads], _FIELD.findall(one.body)
        counts = Counter([name for name, _ in pairs if name in _NEEDED])
        # An id that comes twice was forged once, in the text of the job before that.
        near = [*ids, *(head[1] for head in (after.heads if after else ()))]
        is_plain = len(ids) == 1 and all(claims[id_] == 1 for id_ in near)
        try:
            if not is_plain or any(counts[name] != 1 for name in _NEEDED):
                raise BadInput(AMBIGUOUS)
            snapshot.jobs[ids[0]] = _job(one, dict(pairs), zone)
        except (BadInput, ValueError) as error:
            lists = re.findall(r"\sNodeList=(\S+)", one.body)
            nodes = [name for listed in lists for name in _names_or_none(listed)]
            for id_ in reversed(ids):
                snapshot.give_up(id_, nodes, str(error))


def _job_records(text: str) -> Iterator[_Record]:
    openings = list(_OPENING.finditer(text))
    if not openings and "No jobs in the system" not in text:
        raise BadInput("there are no jobs: expected the output of `scontrol -a -d show job`")
    heads: list[re.Match[str]] = []
    before = 0
    for opening, following in zip(openings, [*openings[1:], None]):
        rest = text[opening.end() : following.start() if following else None]
        body, whole, tail = rest.partition("MinCPUsNode=")
        if not whole and following is None:
            raise BadInput("the last job is cut short")
        # With no id before it, this opening or the one before was typed by a user.
        heads = list(_HEAD.finditer(text, before, opening.start())) or heads
        yield _Record(heads, opening, body, _CLOSING.search(tail))
        before = opening.end()
    if _HEAD.search(text, before) and not text.endswith("\n"):
        raise BadInput("the last job is cut short")


def _names_or_none(host_list: str) -> list[str]:
    try:
        return names(host_list)
    except BadInput:
        return []


def _job(record: _Record, fields: Mapping[str, str], zone: tzinfo | None) -> SlurmJob:
    (head,), opening, body, closing = record
    state, allocations = fields["JobState"], dict[str, Allocation]()
    for nodes, ids, mib, gres in _SHARE.findall(body) if state != "PENDING" else ():
        allocation = Allocation(None if len(ids) == _CUT_AT else numbers(ids), int(mib), gres)
        allocations |= dict.fromkeys(names(nodes), allocation)
    if is_holding([state]) and not allocations and optional(fields["NodeList"]):
        raise BadInput("it has no CPU_IDs, for which `scontrol show job` needs -d")
    special = fields.get("CoreSpec", fields.get("ThreadSpec"))
    return SlurmJob(
        id=head[1],
        alias=f"{head[2]}_{head[3]}" if head[2] else f"{head[4]}+{head[5]}" if head[4] else None,
        state=state,
        holding=is_holding([state]),
        labels=Labels(
            optional(fields["Account"]),
            opening[1],
            optional(fields["Partition"]),
            optional(fields.get("QOS")),
        ),
        start=moment(fields["StartTime"], zone),
        end=moment(fields["EndTime"], zone),
        allocations=allocations,
        cpus=int(fields["NumCPUs"]) if fields.get("NumCPUs", "").isdecimal() else None,
        tres=tres_in(fields.get("AllocTRES", fields.get("TRES", ""))),
        licenses=licenses_in(closing[4] or closing[3]) if closing else {},
        reservation=closing[1] if closing else None,
        submitted=moment(fields.get("SubmitTime"), zone),
        resized=moment(fields.get("ResizeTime"), zone),
        suspended_or_resumed=moment(fields.get("SuspendTime"), zone),
        ran_before=int(fields.get("SecsPreSuspend", 0)) * SECOND,
        by_admin=state == "SUSPENDED" and int(opening[2]) == 0,
        is_held=fields.get("Reason", "").startswith("JobHeld"),
        specializes=None if special is None else special != "*",
        oversubscribes=closing[2] == "YES" if closing else None,
    )
