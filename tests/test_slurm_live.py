"""The bridge against real Slurm, on loopback."""

import re
import subprocess
import time
import urllib.request
from collections import Counter
from datetime import datetime
from functools import partial
from pathlib import Path

import pytest

from resledger.infra.kafka import free_port

from slurm_cluster import (
    NODES,
    assert_no_alarm,
    bridged,
    jobs,
    running_slurm,
    shell,
    starts,
    statuses,
    until,
)
from support import RESLEDGER, ask, run


@pytest.fixture(scope="module")
def sandbox():
    with running_slurm(
        16800, AccountingStorageEnforce="associations", AllowSpecResourcesUsage="YES"
    ) as cluster:
        yield cluster


@pytest.fixture
def cluster(sandbox):
    yield sandbox
    for hook in (sandbox.folder / "hooks").iterdir():
        hook.unlink()
    sandbox.empty()
    for name in re.findall(r"ReservationName=(\S+)", shell("scontrol", "show", "reservation")):
        shell("scontrol", "delete", f"ReservationName={name}")


def test_text_that_imitates_a_record_fools_nobody(cluster, embedded_log):
    log = embedded_log
    forged = (
        "x UserId=root(0) GroupId=root(0) MCS_label=N/A Priority=1 Account=a JobState=RUNNING "
        "StartTime=1 EndTime=2 Partition=gpu NodeList=cpu2 Nodes=cpu2 CPU_IDs=0-7 Mem=9 GRES= "
        "MinCPUsNode=1\nJobId=99999 JobName=y"
    )
    named = cluster.start("-w", "cpu1", "-J", "x \x1b[31m JobState=FAILED", "--comment", "a\nb=c")
    liar = cluster.start("-w", "smt1", "-J", forged)
    run("bridge", "slurm", "--to", log, "--polls", 2, "--poll-every", 0.1)
    assert [job["job"] for job in ask("jobs", log)] == [named]
    (unjudged,) = assert_no_alarm(log)["withheld"]
    assert unjudged["worker"] == "smt1"
    assert unjudged["reason"] == f"job {liar} is unreadable: its text can be read in two ways"


def test_each_task_of_an_array_is_seen_and_sampled_once(cluster, embedded_log):
    log = embedded_log
    held = cluster.submit("-w", "cpu1", "-a", "1-6%2")
    until(lambda: len(shell("squeue", "-h", "-t", "R", "-j", held).splitlines()) == 2)
    shell("scontrol", "requeuehold", f"{held}_1")
    hungry = "python3 -c 'import time; x = b\"x\" * (200 << 20); time.sleep(600)'"
    array = cluster.submit("-p", "gpu", "--gres=gpu:1", "--mem=50", "-a", "1-3", script=hungry)

    def sampled():
        return [job["charge"]["mem"] >> 20 for job in jobs(log, array)]

    with bridged(log):
        until(lambda: len(sampled()) == 3 and min(sampled()) > 200)
        assert max(sampled()) < 300
        until(lambda: [job["alias"] for job in jobs(log, held)] == [f"{held}_2", f"{held}_3"])
    assert [job["reserved"]["gpu:v100"] for job in jobs(log, f"{array}_3")] == [1]
    assert "job_started" in run("explain", "gpu1", "--from", log, "--job", f"{array}_2").stdout
    assert assert_no_alarm(log)["withheld"] == []


def test_a_requeued_job_has_two_runs_and_none_during_its_epilog(cluster, embedded_log):
    log = embedded_log
    cluster.slow_epilog("cpu1")
    with bridged(log):
        job = cluster.start("-w", "cpu1", "--time=10")
        until(lambda: jobs(log, job))
        shell("scontrol", "requeue", job)
        # Slurm sets a begin time two minutes ahead when the epilog ends, over any set before.
        cluster.await_state(job, "PENDING")
        until(lambda: not jobs(log, job))
        shell("scontrol", "update", f"JobId={job}", "StartTime=now")
        until(lambda: jobs(log, job))
    assert [start["job"] for start in starts(log)].count(job) == 2
    assert ask("audit", log)["episodes"] == []


def test_lost_cores_are_reported_with_the_job_whose_end_lost_them(cluster, embedded_log):
    log, whole_node = embedded_log, ["-p", "gpu", "-n8", "--mem=1000"]
    with bridged(log):
        dropped = cluster.start(*whole_node)  # Slurm will date its end at its suspension.
        shell("scontrol", "suspend", dropped)
        time.sleep(3)
        shell("scancel", dropped)
        first = cluster.start(*whole_node)
        shell("scontrol", "suspend", first)
        second = cluster.start(*whole_node)
        until(lambda: jobs(log, second))
        shell("scontrol", "resume", first)
        (shared,) = until(lambda: ask("findings", log, "--kind", "device-shared"))
        assert shared["jobs"] == sorted([first, second])
        assert ask("audit", log)["episodes"] == []
        cancelled_at = time.time()
        shell("scancel", second)
        until(lambda: ask("drift", log))
        (episode,) = ask("audit", log, status=3)["episodes"]
        said = run("audit", "--from", log, status=3).stdout
        third = cluster.start(*whole_node)
        until(lambda: jobs(log, third))
        reports = ask("drift", log)[0]["reports"]
        until(lambda: ask("drift", log)[0]["reports"] > reports)
        assert [one["resolved_at"] for one in ask("drift", log)] == [None]
        shell("scancel", third)
        until(lambda: not jobs(log, third))
        shell("scontrol", "reconfigure")  # The remedy.
        until(lambda: ask("drift", log)[0]["resolved_at"])
    assert f"freed the devices of job {second}, though job {first} still held them" in said
    assert re.search(f"Job {first} had been suspended at .* and resumed at .* reconfigure", said)
    wanted = {
        "worker": "gpu1",
        "resource": "cpu",
        "peak": -8,
        "cause": "shared-release",
        "job": second,
    }
    assert episode.items() >= wanted.items()
    assert episode["event"]["type"] == "job_finished"
    assert abs(datetime.fromisoformat(episode["event"]["at"]).timestamp() - cancelled_at) < 3
    assert abs(datetime.fromisoformat(episode["first_seen"]).timestamp() - cancelled_at) < 10


def test_lost_cores_are_found_though_the_queue_refills_them_between_polls(cluster, embedded_log):
    log, whole_node = embedded_log, ["-p", "gpu", "-n8", "--mem=1000"]
    polls = "bridge", "slurm", "--to", log, "--polls", 3, "--poll-every", 0.1
    first = cluster.start(*whole_node)
    run(*polls)
    time.sleep(1)
    shell("scontrol", "suspend", first)
    second = cluster.start(*whole_node)
    time.sleep(1)
    shell("scontrol", "resume", first)
    time.sleep(1)  # Slurm's times are whole seconds.
    shell("scancel", second)
    cluster.start(*whole_node)
    run(*polls)
    (episode,) = ask("audit", log, status=3)["episodes"]
    assert (episode["cause"], episode["job"], episode["peak"]) == ("shared-release", second, -8)
    assert [(one["job"], bool(one["resumed_at"])) for one in episode["steps"][0]["victims"]] == [
        (first, True)
    ]
    cluster.empty()
    shell("scontrol", "reconfigure")


def test_imports_and_restarts_neither_lose_a_run_nor_bill_one_twice(
    cluster, embedded_log, tmp_path
):
    log, poll = embedded_log, ("bridge", "slurm", "--to", embedded_log, "--polls", 1)
    gpus = cluster.start("-p", "gpu", "--gres=gpu:a100:2")  # This site accounts for no types.
    run(*poll)
    unseen = cluster.submit("-w", "cpu1", script="sleep 1")
    ended = cluster.submit("-w", "cpu1", "-a", "1-2", script="sleep 2")
    running = cluster.submit("-w", "cpu2", "-a", "1-2")
    shell("scancel", gpus)
    until(lambda: len(shell("squeue", "-h").splitlines()) == 2)
    dump = (
        "sacct",
        "-XP",
        "-j",
        f"{ended},{running}",
        "-o",
        "JobID,Start,End,Elapsed,NodeList,AllocTRES",
    )
    until(lambda: shell(*dump).count("Unknown") == 2)
    (tmp_path / "dump").write_text(shell(*dump))
    run("import", "sacct", tmp_path / "dump", "--to", log)
    run(*poll)
    cluster.empty()
    ours = [gpus, unseen, ended, running]

    def is_billed():
        run(*poll)
        rows = ask(
            "usage",
            log,
            "--by",
            "worker",
            *(f"--job={one}" for one in ours),
        )
        return not any(row["estimated_seconds"] for row in rows) and rows

    billed = Counter()
    for row in until(is_billed):
        billed.update(row["reserved_seconds"])
    seconds = {one: shell("sacct", "-XnP", "-j", one, "-o", "ElapsedRaw").split() for one in ours}
    assert billed["cpu"] == sum(int(n) for some in seconds.values() for n in some)
    assert billed["gpu:a100"] == 2 * int(*seconds[gpus])
    assert_no_alarm(log)


def has_started(job):
    """Once the scheduler has looked at it."""
    state, reason = shell("squeue", "-h", "-j", job, "-o", "%T|%r").split("|")
    return "yes" if state == "RUNNING" else reason != "None" and "no"


def test_fit_agrees_with_slurm(cluster, embedded_log):
    shell("sacctmgr", "-i", "add", "account", "science", "cluster=sandbox")
    shell("sacctmgr", "-i", "modify", "account", "physics", "set", "parent=science")
    for name, *rules in (
        ("stopped", "State=DOWN"),
        ("draining", "State=DRAIN"),
        ("denying", "DenyAccounts=biology"),
        ("nested", "AllowAccounts=science"),
        ("brief", "MaxTime=10", "MaxCPUsPerNode=4"),
    ):
        shell("scontrol", "create", f"PartitionName={name}", "Nodes=cpu1", *rules)
    for name, *rules in (
        ("cores", "StartTime=now", "Nodes=smt1", "CoreCnt=2", "Accounts=science"),
        ("later", "StartTime=now+30minutes", "Nodes=cpu2", "Accounts=-biology"),
    ):
        shell("scontrol", "create", "reservation", f"ReservationName={name}", "Duration=60", *rules)
    cluster.start("-p", "gpu", "--gres=gpu:a100:2")
    run("bridge", "slurm", "--to", embedded_log, "--polls", 1)
    cases = [
        *(
            (account, "cpu1", "-p", name)
            for name in ("stopped", "draining", "denying", "nested")
            for account in ("physics", "biology")
        ),
        ("biology", "cpu1", "-p", "brief", "-c", "5"),
        ("physics", "smt1", "-p", "batch", "-c", "8"),
        *(("biology", "cpu1", "-p", "brief", "--time", limit) for limit in ("10", "11")),
        *(("biology", "gpu1", "-p", "gpu", "--gres", f"gpu:{kind}:1") for kind in ("a100", "v100")),
        *(("biology", "smt1", "-p", "batch", "-c", cpus) for cpus in ("4", "6")),
        *(
            ("biology", "cpu2", "-p", "batch", *limit)
            for limit in ((), ("--time", "20"), ("--time", "1:00:00"))
        ),
    ]
    ours, slurms = {}, {}
    for case in cases:
        account, node, *rest = case
        asked = dict(zip(rest[::2], rest[1::2]))
        need = "=".join(asked.get("--gres", f"cpu:{asked.get('-c', 1)}").rsplit(":", 1))
        limit = ("--time", asked["--time"]) if "--time" in asked else ()
        request = "--account", account, "--partition", asked["-p"], "--need", need, *limit
        (ours[case],) = (
            row["fits"] for row in ask("fit", embedded_log, *request) if row["worker"] == node
        )
        command = "sbatch", "--parsable", "-o", "/dev/null", "-A", account, "-w", node, *rest
        job = subprocess.run(
            [*command, "--wrap", "sleep 600"], capture_output=True, text=True
        ).stdout.strip()
        slurms[case] = bool(job) and until(partial(has_started, job)) == "yes"
        if job:
            shell("scancel", job)
            until(lambda: len(shell("squeue", "-h").splitlines()) == 1)
    for name in "stopped", "draining", "denying", "nested", "brief":
        shell("scontrol", "delete", f"PartitionName={name}")
    assert [case for case in cases if ours[case] != slurms[case]] == []
    assert sum(ours.values()) in (5, 6)  # From 23.02 a partition admits an account's children.


def test_one_command_serves_the_page(cluster, log, tmp_path):
    # Runs that ended long ago, which the bridge recalls and has no more to do with.
    ago = [int(time.time()) - 3600 * hours for hours in (9, 8, 2, 1)]
    rows = "JobID|Start|End|NodeList|NCPUS\n901|{}|{}|cpu1|1\n902|{}|{}|gone|1".format(*ago)
    (dump := tmp_path / "dump").write_text(rows)
    run("import", "sacct", dump, "--to", log)
    port = free_port()
    with bridged(log, "--serve", "--port", str(port)):
        until(lambda: sorted(statuses(f"http://127.0.0.1:{port}")) == NODES)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/") as page:
            assert b"<title>" in page.read()


def test_the_timeline_of_a_cluster_that_grows_and_shrinks(cluster, embedded_log):
    log, before = embedded_log, cluster.conf.read_text()
    with bridged(log):
        steady = cluster.start("-p", "gpu", "--gres=gpu:1")
        reserve = "create", "reservation", "StartTime=now", "Duration=60", "Accounts=physics"
        shell("scontrol", *reserve, "ReservationName=whole", "Nodes=cpu2")
        shell("scontrol", *reserve, "ReservationName=cores", "Nodes=smt1", "CoreCnt=1")
        shell("scontrol", *reserve, "ReservationName=gpus", "Nodes=gpu1", "Flags=IGNORE_JOBS")
        shell("scontrol", "update", "NodeName=cpu1", "State=DRAIN", "Reason=bad fan")
        until(lambda: statuses(log)["cpu1"] == "CLOSED")
        assert ask("partitions", log, "--partition", "batch")[0]["free"]["cpu"] == 16
        shell("scontrol", "update", "NodeName=cpu1", "State=RESUME")
        for account in "owner", "admin":
            shell("sacctmgr", "-i", "add", "account", account, "cluster=sandbox")
            shell("sacctmgr", "-i", "add", "user", "root", f"account={account}")
        with cluster.conf.open("a") as conf, cluster.conf.with_name("gres.conf").open("a") as gres:
            for n in 1, 2:
                address = f"NodeAddr=127.0.0.1 Port={16820 + n}"
                conf.write(f"NodeName=a{n} {address} CPUs=8 RealMemory=8000 Gres=gpu:4\n")
                gres.write(f"NodeName=a{n} Name=gpu File={cluster.folder}/dev/gpu[0-3]\n")
            conf.write("PartitionName=new Nodes=a[1-2] AllowAccounts=owner,admin State=UP\n")
        for name in NODES:
            cluster.sandbox("stop", name)
        cluster.restart_controller()
        cluster.sandbox("up")
        job = cluster.start("-p", "new", "-A", "owner", "--gres=gpu:3")
        until(lambda: jobs(log, job) and set(statuses(log).values()) == {"OK"})
        (new,) = ask("partitions", log, "--partition", "new")
        assert (new["accounts"], new["capacity"]["gpu"], new["free"]["gpu"]) == (
            ["admin", "owner"],
            8,
            5,
        )
        held = {row["account"]: row["in_use"].get("gpu") for row in ask("accounts", log)}
        assert held == {"admin": None, "owner": 3, "root": 1}
        assert jobs(log, steady)[0]["devices"]["gpu"] == ["0"]
        asked = "--account", "biology", "--partition", "batch", "--need", "cpu=8"
        assert [row["reason"] for row in ask("fit", log, *asked)] == [
            None,
            "reservation whole holds it",
            "cpu needs 8 and has 6 free, and 2 held by cores",
        ]
        (hazard,) = ask("findings", log)
        assert (hazard["worker"], hazard["kind"]) == ("gpu1", "reservation-hazard")
        assert "a[1-2] added while reservation gpus held GPUs here" in hazard["detail"]
        assert "not a proven fault" in hazard["detail"]
        shell("scontrol", "update", "PartitionName=new", "State=DOWN")
        until(lambda: ask("partitions", log, "--partition", "new")[0]["state"] == "DOWN")
    for name in "whole", "gpus":
        shell("scontrol", "delete", f"ReservationName={name}")
    for name in "a1", "a2":
        cluster.sandbox("stop", name)
    cluster.conf.write_text(before)
    cluster.restart_controller()
    with bridged(log):
        until(lambda: statuses(log) == dict.fromkeys(NODES, "OK"))
    assert (ask("findings", log), jobs(log, job), ask("audit", log)["episodes"]) == ([], [], [])
    timeline = [(row["name"], row["change"], row["detail"]) for row in ask("changes", log)]
    assert {
        ("cpu1", "drained", "bad fan"),
        ("cpu1", "resumed", ""),
        ("controller", "restarted", ""),
        ("new", "changed", "state UP -> DOWN"),
        ("workers", "changed", "a[1-2] removed"),
    } <= {*timeline}
    for name, wanted in {"a1": "added removed", "whole": "added removed", "cores": "added"}.items():
        assert [change for one, change, _ in timeline if one == name] == wanted.split()


def as_nobody(cluster):
    log = Path(cluster.folder, "tmp", f"nobody{time.time_ns()}.db")
    log.parent.chmod(0o777)
    # Privileges go after the imports, as the checkout may be closed to other users.
    program = (
        "import os, concurrent.futures.thread, resledger.streams.log.sqlite.storage;"
        "from resledger.schemas import avro; avro.all_schemas();"
        "from resledger.cli.main import _commands, main; list(_commands());"
        "os.setgid(65534); os.setuid(65534); main()"
    )
    command = [RESLEDGER[0], "-c", program, "bridge", "slurm", "--to", log, "--polls", "1"]
    return log, subprocess.run(command, capture_output=True, text=True)


def test_an_unprivileged_bridge_says_what_slurm_hides_from_it(cluster):
    cluster.configure(PrivateData="jobs")
    cluster.restart_controller()
    job = cluster.start("-w", "cpu1")
    _, done = as_nobody(cluster)
    assert done.returncode == 1
    assert "PrivateData hides jobs from nobody" in done.stderr
    shell("sacctmgr", "-i", "add", "user", "nobody", "account=biology", "adminlevel=operator")
    cluster.restart_controller()
    log, done = as_nobody(cluster)
    assert done.returncode == 0, done.stderr
    assert "the memory of its own jobs only" in done.stderr
    assert jobs(log, job)
    assert "Security violation" not in (cluster.folder / "log" / "cpu1.log").read_text()
