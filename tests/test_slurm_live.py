"""The bridge against real Slurm, on loopback."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from support import RESLEDGER, ROOT, ask, run

NODES = ["cpu1", "cpu2", "gpu1", "smt1"]


def shell(*command):
    done = subprocess.run(map(str, command), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class Cluster:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.conf = self.folder / "etc" / "slurm.conf"

    def sandbox(self, verb, *arguments):
        shell(ROOT / "tests" / "slurm-sandbox", verb, self.folder, *arguments)

    def restart_controller(self):
        self.sandbox("stop", "slurmctld")
        self.sandbox("start", "slurmctld")

    def submit(self, *options, script="sleep 600"):
        return shell(
            "sbatch", "--parsable", "-o", "/dev/null", "-D", "/", *options, "--wrap", script
        )

    def start(self, *options, **more):
        job = self.submit(*options, **more)
        self.await_state(job, "RUNNING")
        return job

    def await_state(self, job, state):
        until(lambda: shell("squeue", "-h", "-j", job, "-o", "%T") == state)

    def slow_epilog(self, node):
        (self.folder / "hooks" / f"epilog.{node}").write_text("3")

    def empty(self):
        shell("scancel", "--me")
        until(lambda: not shell("squeue", "-h"))


@pytest.fixture(scope="module")
def sandbox():
    path = os.environ["PATH"] + ":/usr/sbin"
    tools = "slurmctld", "slurmd", "slurmdbd", "munged", "mariadbd"
    if os.geteuid() != 0 or not all(shutil.which(tool, path=path) for tool in tools):
        reason = f"real Slurm needs root and {', '.join(tools)}"
        assert os.environ.get("RESLEDGER_REQUIRE_SLURM") != "1", reason
        pytest.skip(reason)
    # Its path goes into socket names, which must be short.
    with (
        TemporaryDirectory(prefix="slurm", dir="/tmp") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        Path(folder).chmod(0o755)
        cluster = Cluster(folder)
        patch.setenv("SLURM_CONF", str(cluster.conf))
        try:
            cluster.sandbox("up")
            yield cluster
        finally:
            cluster.sandbox("down")


@pytest.fixture
def cluster(sandbox):
    yield sandbox
    for hook in (sandbox.folder / "hooks").iterdir():
        hook.unlink()
    sandbox.empty()


@contextmanager
def bridged(log):
    pace = ["--poll-every", "0.3", "--resync-every", "10", "--sample-every", "1"]
    command = [*RESLEDGER, "bridge", "slurm", "--to", log, *pace]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as bridge:
        try:
            assert "Slurm" in bridge.stderr.readline()
            yield
        finally:
            bridge.terminate()
        assert "Traceback" not in bridge.stderr.read()
    assert bridge.returncode == 0


def until(check, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return result


def statuses(log):
    return {pool["worker"]: pool["status"] for pool in ask("pools", log)}


def jobs(log, job):
    return ask("jobs", log, "--job", job)


def starts(log):
    events = map(json.loads, run("publish", "--from", log, "--to", "-").stdout.splitlines())
    return [event for event in events if event["type"] == "job_started"]


def test_a_mixed_workload_raises_no_alarm(cluster, embedded_log):
    log = embedded_log
    forged = (
        "x UserId=root(0) GroupId=root(0) MCS_label=N/A Priority=1 Account=a JobState=RUNNING "
        "StartTime=1 EndTime=2 Partition=gpu NodeList=cpu2 Nodes=cpu2 CPU_IDs=0-7 Mem=9 GRES= "
        "MinCPUsNode=1\nJobId=99999 JobName=y"
    )
    with bridged(log):
        spread = cluster.start("-N2", "-n3", "-w", "cpu[1-2]", "-A", "physics")
        named = cluster.start("-w", "smt1", "-n1", "-J", "x JobState=FAILED", "--comment", "a\nb=c")
        hungry = "python3 -c 'import time; x = b\"x\" * (200 << 20); time.sleep(600)'"
        array = cluster.submit("-p", "gpu", "--gres=gpu:1", "--mem=50", "-a", "1-2", script=hungry)
        paused = cluster.start("-w", "cpu2", "-n2")
        until(lambda: jobs(log, paused) and jobs(log, named) and len(jobs(log, spread)) == 2)
        assert [(job["worker"], job["account"]) for job in jobs(log, spread)] == [
            ("cpu1", "physics"),
            ("cpu2", "physics"),
        ]
        assert jobs(log, named)[0]["reserved"]["cpu"] == 2  # One task takes a core's two threads.
        shell("scontrol", "suspend", paused)
        until(lambda: "cpu" not in jobs(log, paused)[0]["reserved"])
        shell("scontrol", "resume", paused)
        until(
            lambda: (
                [j["charge"]["mem"] > 200 << 20 for j in ask("jobs", log, "--worker", "gpu1")]
                == [True] * 2
            )
        )
        liar = cluster.start("-w", "smt1", "-J", forged)
        time.sleep(2)
        assert jobs(log, "99999") == []
        assert jobs(log, liar) == []
        shell("scancel", liar)
        cluster.slow_epilog("gpu1")
        shell("scancel", array)
        burst = cluster.submit("-a", "1-60", "--mem=100", "-A", "biology", script="sleep 0.3")
        until(lambda: not shell("squeue", "-h", "-j", burst))
        cluster.sandbox("stop", "cpu2")
        shell("scontrol", "update", "NodeName=cpu2", "State=DOWN", "Reason=lost")
        until(lambda: statuses(log)["cpu2"] == "UNAVAIL")
        cluster.sandbox("start", "cpu2")
        shell("scontrol", "update", "NodeName=cpu2", "State=RESUME")
        until(lambda: set(statuses(log).values()) == {"OK"})
        cluster.sandbox("stop", "slurmctld")
        until(lambda: set(statuses(log).values()) == {"RECONCILING"})
        assert jobs(log, named)
        cluster.sandbox("start", "slurmctld")
        until(lambda: set(statuses(log).values()) == {"OK"})
    # Before the bridge restarts, after which it may tell recent runs again.
    assert [start["account"] for start in starts(log)].count("biology") == 60
    before = jobs(log, named)
    with bridged(log):
        assert [job["started_at"] for job in jobs(log, named)] == [before[0]["started_at"]]
        cluster.empty()
        until(lambda: not ask("jobs", log))
    audit = ask("audit", log)
    assert (audit["episodes"], audit["unconfirmed_runs"]) == ([], 0)
    assert audit["reports_compared"] > 50
    assert len({start["job"] for start in starts(log) if start["account"] == "biology"}) == 60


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
        shell("scontrol", "reconfigure")
        until(lambda: ask("drift", log)[0]["resolved_at"])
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


def test_new_gpu_nodes_a_partition_and_accounts_show_up(cluster, embedded_log):
    log = embedded_log
    with bridged(log):
        steady = cluster.start("-p", "gpu", "--gres=gpu:1")
        reserve = "create", "reservation", "StartTime=now", "Duration=60", "Accounts=physics"
        shell("scontrol", *reserve, "ReservationName=whole", "Nodes=cpu2")
        shell("scontrol", *reserve, "ReservationName=cores", "Nodes=smt1", "CoreCnt=1")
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
            "cpu needs 8 and has 6 free, and 2 held by cores/smt1",
        ]
    shell("scontrol", "delete", "ReservationName=whole")
    with bridged(log):
        assert ("whole", "removed") in [(row["name"], row["change"]) for row in ask("changes", log)]
    assert ask("audit", log)["episodes"] == []


def test_jobs_hidden_by_private_data_are_an_error(cluster, embedded_log):
    with cluster.conf.open("a") as conf:
        conf.write("PrivateData=jobs\n")
    shell("scontrol", "reconfigure")
    log = Path(cluster.folder, "tmp", "nobody.db")
    log.parent.chmod(0o777)
    # Privileges go after the imports, as the checkout may be closed to other users.
    as_nobody = (
        "import os, concurrent.futures.thread, resledger.streams.log.sqlite.storage;"
        "from resledger.cli.main import main; os.setgid(65534); os.setuid(65534); main()"
    )
    command = [RESLEDGER[0], "-c", as_nobody, "bridge", "slurm", "--to", log, "--polls", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "PrivateData hides jobs from nobody" in done.stderr
    run("bridge", "slurm", "--to", embedded_log, "--polls", 1)
