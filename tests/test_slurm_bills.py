"""Everything at once on real Slurm: the bills equal accounting, and nothing raises an alarm."""

import re
import time
from collections import Counter

import pytest

from slurm_cluster import (
    assert_no_alarm,
    bridged,
    events,
    jobs,
    running_slurm,
    shell,
    statuses,
    until,
)
from support import ask

SETTINGS = {
    "MinJobAge": 2,
    "SlurmdTimeout": 10,
    "ReturnToService": 2,
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "SUSPEND,GANG",
    "Licenses": "matlab:4",
    "AccountingStorageEnforce": "associations,limits,qos",
    "AccountingStorageTRES": "gres/gpu,gres/gpu:a100,license/matlab",
}
PARTITIONS = (
    "PartitionName=batch Nodes=cpu[1-2],smt1 Default=YES PriorityTier=2 PreemptMode=OFF",
    "PartitionName=gpu Nodes=gpu1 PreemptMode=OFF QOS=gpus TRESBillingWeights=CPU=1,GRES/gpu=10",
    "PartitionName=low Nodes=cpu2 PreemptMode=SUSPEND OverSubscribe=FORCE:1",
    "PartitionName=scavenge Nodes=smt1 PreemptMode=REQUEUE",
)
TRES = {
    "cpu": "cpu",
    "mem": "mem",
    "billing": "billing",
    "gres/gpu": "gpu",
    "gres/gpu:a100": "gpu:a100",
}


def accounted(by):
    sums = Counter()
    columns = f"{by},ElapsedRaw,AllocTRES"
    for row in shell(
        "sacct", "-aDXnP", "--noconvert", "-S", "now-1days", "-o", columns
    ).splitlines():
        label, seconds, tres = row.split("|")
        for name, count, unit in re.findall(r"([^=,]+)=(\d+)(M?)", tres):
            if name in TRES:
                sums[label, TRES[name]] += int(count) * int(seconds) << (20 if unit else 0)
    return +sums


def billed(log, by):
    rows = ask("usage", log, "--by", by)
    return {
        (row[by], name): seconds
        for row in rows
        for name, seconds in row["reserved_seconds"].items()
        if name in TRES.values()
    }


def estimated(log):
    return [row for row in ask("usage", log) if row["estimated_seconds"]]


def set_up_accounts(cluster):
    for change in (
        "add account science cluster=sandbox GrpTRES=cpu=100",
        "modify account physics set parent=science",
        "add qos high GrpJobs=50 MaxTRESPerUser=cpu=90 MaxJobsPerAccount=70",
        "add qos gpus GrpTRES=gres/gpu=4",
        "add user daemon account=physics MaxJobs=80 qos=normal,high",
        "add user bin account=biology",
    ):
        shell("sacctmgr", "-i", *change.split())
    cluster.configure(*PARTITIONS, PartitionName=None)
    cluster.restart_controller()


@pytest.mark.timeout(600)
def test_usage_equals_sacct_and_no_alarm_is_false(embedded_log):
    log, ann, bob = embedded_log, ("--uid=daemon", "-A", "physics"), ("--uid=bin", "-A", "biology")
    with running_slurm(16900, **SETTINGS) as cluster:
        set_up_accounts(cluster)
        with bridged(log):
            wide = cluster.start(
                *ann, "-N2", "-n3", "-w", "cpu[1-2]", "-q", "high", "-L", "matlab:2"
            )
            gpus = cluster.start(*bob, "-p", "gpu", "--gres=gpu:a100:1", "-L", "matlab")
            burst = cluster.submit(*ann, "-p", "gpu", "-a", "1-40", "--mem=100", script="sleep 1")
            paused = cluster.start(*bob, "-w", "cpu1", "-n2")
            until(
                lambda: jobs(log, paused) and len(jobs(log, wide)) == 2 + 6
            )  # Two nodes and six counters.
            assert estimated(log)
            (physics,) = ask("accounts", log, "--account", "physics")
            assert physics["parent"] == "science"

            shell("scontrol", "suspend", paused)
            until(lambda: jobs(log, paused)[0]["suspended"])
            shell(
                "scontrol", "update", f"JobId={wide}", "NodeList=cpu1"
            )  # It keeps the node of its script.
            shell("scontrol", "resume", paused)

            victim = cluster.start(*bob, "-p", "low", "-n6")
            evicted = cluster.start(*ann, "-p", "scavenge", "-n8")
            time.sleep(2)
            urgent = [cluster.start("-w", node, "-N1", "-n6") for node in ("cpu2", "smt1")]
            cluster.await_state(victim, "SUSPENDED")
            cluster.await_state(evicted, "PENDING")
            until(lambda: jobs(log, urgent[0]) and jobs(log, victim)[0]["suspended"])
            shell("scancel", *urgent)
            shell("scontrol", "update", f"JobId={evicted}", "StartTime=now")
            cluster.await_state(victim, "RUNNING")

            cluster.sandbox("stop", "cpu2")  # It dies under a job.
            until(lambda: statuses(log)["cpu2"] == "UNAVAIL")
            cluster.sandbox("start", "cpu2")
            until(lambda: statuses(log)["cpu2"] == "OK")
            until(lambda: burst not in shell("squeue", "-h", "-o", "%F").split())
            cluster.sandbox("stop", "slurmctld")
            until(lambda: set(statuses(log).values()) == {"RECONCILING"})
            cluster.sandbox("start", "slurmctld")
            until(lambda: set(statuses(log).values()) == {"OK"})

        unseen = cluster.submit(*ann, "-N2", "-w", "cpu2,smt1", script="sleep 3")
        shell("scancel", gpus, evicted)
        until(
            lambda: {gpus, unseen}.isdisjoint(
                shell("squeue", "-h", "-t", "all", "-o", "%A").split()
            )
        )

        with bridged(log) as said:
            assert jobs(log, gpus) == []
            cluster.sandbox("stop", "slurmdbd")
            cluster.empty()
            until(lambda: "Usage is an estimate until accounting answers" in said.read_text())
            cluster.sandbox("start", "slurmdbd")
            until(lambda: not ask("jobs", log) and not estimated(log))
        for by in "user", "account", "qos":
            assert billed(log, by) == accounted(by)
        assert {user for user, _ in accounted("user")} == {"root", "daemon", "bin"}
    told = events(log)
    assert {one["type"] for one in told if one.get("job") == unseen} == {"job_accounted"}
    assert assert_no_alarm(log)["reports_compared"] > 200
    counted = {one["worker"] for one in told if any(one.get("in_use", {}).values())}
    assert counted >= {
        *("account/science", "account/physics/daemon", "license/matlab"),
        *("qos/gpus", "qos/high", "qos/high/account/physics", "qos/high/user/daemon"),
    }
