"""What the controller counts as in use of each license, and against each limit on running jobs.

These make a job wait for a limit that nobody is using. Each is a worker of its own, and a job is
charged to every one that Slurm charges. A job of ann's, in physics under science, with the QOS
high and a matlab license, counts against those of these that have a limit:

    account/physics/ann   account/physics   account/science   account/root
    qos/high   qos/high/account/physics   qos/high/user/ann   license/matlab
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pwd import getpwuid
from typing import Final, NamedTuple

from msgspec.structs import replace

from resledger.schemas.events import Kind
from resledger.streams.bridges.slurm import commands, scontrol
from resledger.streams.bridges.slurm.commands import Claim, Config
from resledger.streams.bridges.slurm.model import Labels, Observed, SlurmJob, Snapshot
from resledger.streams.bridges.slurm.nodes import as_listed
from resledger.streams.bridges.slurm.spelling import MIB, optional, resource_of

_COUNT: Final = re.compile(r"(?:^|,)(?:([^=,]+)=)?(N|\d+)\((\d+)\)")  # A limit, and what is used.
_PER_OWNER: Final = re.compile(r"(\S+)=\{MaxJobsP([AU])=(\S+) [^}]*MaxTRESP[AU]=([^\s}]*)")


class Counter(NamedTuple):
    kind: Kind
    limits: dict[str, int]
    used: dict[str, int]


@dataclass
class Counters:
    by_name: dict[str, Counter] = field(default_factory=dict)
    parents: dict[str, str | None] = field(default_factory=dict)
    associations: set[str] = field(default_factory=set)  # Those for one partition only.

    def charged_to(self, labels: Labels, partition_qos: Mapping[str, str]) -> Iterator[str]:
        account, user, partition, qos = labels
        specific = f"account/{account}/{user}/{partition}"
        names = [specific if specific in self.associations else f"account/{account}/{user}"]
        above = account
        while above and f"account/{above}" not in names:
            names.append(f"account/{above}")
            above = self.parents.get(above)
        for one in dict.fromkeys(filter(None, (qos, partition_qos.get(partition or "")))):
            names += f"qos/{one}", f"qos/{one}/account/{account}", f"qos/{one}/user/{user}"
        return (name for name in names if name in self.by_name)


async def read_counters(config: Config) -> Counters:
    counters = Counters()
    for fields, _ in scontrol.records(await commands.show("licenses"), "LicenseName"):
        if "Nodes" not in fields:  # Those are hierarchical resources, which count otherwise.
            name = f"license/{fields['LicenseName']}"
            total, used = int(fields["Total"]), int(fields["Used"])
            counters.by_name[name] = Counter("license", {name: total}, {name: used})
    if config.has_accounting:
        is_counting = "limits" in config.enforced  # Otherwise Slurm leaves every count at 0.
        text = await commands.show("assoc_mgr", "flags=assoc,qos" if is_counting else "flags=assoc")
        for name, counter in (*_associations(text, counters), *_qualities(text)):
            if counter.limits and is_counting:
                counters.by_name[name] = counter
    return counters


def _associations(text: str, counters: Counters) -> Iterator[tuple[str, Counter]]:
    """It also notes their hierarchy."""
    for fields, _ in scontrol.records(text.partition("\nQOS Records")[0], "ClusterName"):
        account, user = fields["Account"], optional(fields["UserName"].partition("(")[0])
        name = "/".join(filter(None, ("account", account, user, optional(fields["Partition"]))))
        if not user:
            counters.parents[account] = optional(fields["ParentAccount"].partition("(")[0])
        elif optional(fields["Partition"]):
            counters.associations.add(name)
        counter = _counter("account", fields["GrpJobs"], fields["GrpTRES"])
        if user and (most := re.match(r"\d+", fields.get("MaxJobs", ""))):
            counter.limits["jobs"] = min(int(most[0]), counter.limits.get("jobs", int(most[0])))
        yield name, counter


def _qualities(text: str) -> Iterator[tuple[str, Counter]]:
    for fields, record in scontrol.records(text, "QOS"):
        name = f"qos/{fields['QOS'].partition('(')[0]}"
        yield name, _counter("queue", fields["GrpJobs"], fields["GrpTRES"])
        for owner, kind, jobs, tres in _PER_OWNER.findall(record):
            part = f"account/{owner}" if kind == "A" else f"user/{_user(owner)}"
            yield f"{name}/{part}", _counter("queue", jobs, tres)


def _user(text: str) -> str:
    """Later versions print `ann(1001)`, and earlier ones the number alone."""
    with suppress(KeyError, ValueError):
        return getpwuid(int(text)).pw_name
    return text.partition("(")[0]


def _counter(kind: Kind, jobs: str, tres: str) -> Counter:
    counter = Counter(kind, {}, {})
    for name, limit, used in (*_COUNT.findall(jobs), *_COUNT.findall(tres)):
        if resource := resource_of(name.lower()) if name else "jobs":
            unit = MIB if resource == "mem" else 1
            counter.used[resource] = int(used) * unit
            if limit != "N":
                counter.limits[resource] = int(limit) * unit
    return counter


def observe(
    counters: Counters,
    earlier: Counters | None,
    snapshot: Snapshot,
    claims: Iterable[Claim],
    partition_qos: Mapping[str, str],
) -> dict[str, Observed]:
    """`earlier` was read before the snapshot and `counters` after. With none, both are old."""
    observed = {
        name: Observed(
            one.limits,
            {},
            None if earlier is None else [(one.used, "reserved")],
            earlier is None or earlier.by_name.get(name) == one,
            one.kind,
        )
        for name, one in counters.by_name.items()
    }
    for job in snapshot.jobs.values() if observed else ():
        for name, amounts in _charges(job, counters, partition_qos):
            # With no partition, which has no say in what a counter admits.
            observed[name].jobs[job.id] = replace(as_listed(job, amounts), partition=None)
            if job.state == "COMPLETING" and observed[name].kind == "license":
                observed[name].doubt = "a job keeps its licenses until its epilog ends"
    for labels, licenses in claims:
        for name in (
            *counters.charged_to(labels, partition_qos),
            *map("license/{}".format, licenses),
        ):
            if name in observed:
                observed[name].settled = False
    return observed


def _charges(
    job: SlurmJob, counters: Counters, partition_qos: Mapping[str, str]
) -> Iterator[tuple[str, dict[str, int]]]:
    if not job.allocations and job.state != "COMPLETING":
        return
    amounts = {"jobs": 1, **job.tres}
    for name in counters.charged_to(job.labels, partition_qos):
        yield name, {one: n for one, n in amounts.items() if one in counters.by_name[name].used}
    for license_, count in job.licenses.items():
        if (name := f"license/{license_}") in counters.by_name:
            yield name, {name: count}
