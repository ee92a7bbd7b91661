"""Ordinary set-ups of real Slurm, which must raise no alarm that is not true."""

import pytest

from slurm_cluster import assert_no_alarm, bridged, running_slurm, shell, until
from support import ask, run

PORT = 17100


def node(name, number, shape):
    address = f"NodeAddr=127.0.0.1 Port={PORT + 20 + number}"
    return f"NodeName={name} {address} RealMemory=16000 {shape}"


@pytest.fixture(scope="module")
def cluster():
    lines = (
        node("cores", 1, "CPUs=4 Sockets=1 CoresPerSocket=4 ThreadsPerCore=2"),
        node("kept", 2, "Sockets=1 CoresPerSocket=4 ThreadsPerCore=2 CoreSpecCount=1"),
        node("wide", 3, "Sockets=2 CoresPerSocket=64 ThreadsPerCore=1"),
        "PartitionName=odd Nodes=cores,kept,wide",
        "PartitionName=shared Nodes=cpu2 OverSubscribe=FORCE:3",
    )
    with running_slurm(
        PORT, *lines, AllowSpecResourcesUsage="YES", DefMemPerCPU=10, Licenses="matlab:8"
    ) as cluster:
        yield cluster


def polled(log):
    run("bridge", "slurm", "--to", log, "--polls", 2, "--poll-every", 0.1)
    return {
        pool["worker"]: pool["in_use"]["cpu"]
        for pool in ask("pools", log)
        if "cpu" in pool["in_use"]
    }


def test_cores_specialization_and_a_long_list_of_cpus(cluster, embedded_log):
    cluster.start("-p", "odd", "-w", "cores", "-n2")
    cluster.start("-p", "odd", "-w", "kept", "--core-spec=0")
    cluster.start("-w", "cpu1", "--core-spec=1")
    # Every other core comes free, so that the next job's list has no ranges.
    array = cluster.submit("-p", "odd", "-w", "wide", "-a", "1-90")
    until(lambda: len(shell("squeue", "-h", "-t", "R", "-w", "wide").splitlines()) == 90)
    tasks = shell("scontrol", "-o", "-d", "show", "job", array).splitlines()
    even = [one for one in tasks if int(one.split("CPU_IDs=")[1].split()[0]) % 2 == 0]
    shell("scancel", *(f"{array}_{one.split('ArrayTaskId=')[1].split()[0]}" for one in even))
    scattered = cluster.start("-p", "odd", "-w", "wide", "-n83")
    assert (
        len(shell("scontrol", "-d", "show", "job", scattered).split("CPU_IDs=")[1].split()[0])
        == 127
    )
    until(lambda: not shell("squeue", "-h", "-t", "CG"))
    assert polled(embedded_log) == {"cores": 2, "kept": 6, "cpu1": 8, "wide": 128}
    assert assert_no_alarm(embedded_log)["withheld"] == []
    cluster.empty()


def test_a_partition_that_oversubscribes_its_cpus(cluster, embedded_log):
    for _ in range(3):
        cluster.start("-p", "shared", "-n8")
    assert polled(embedded_log) == {"cpu2": 24}
    assert assert_no_alarm(embedded_log)["withheld"] == []
    cluster.empty()


def test_a_license_that_slurm_returns_without_having_counted_it(cluster, embedded_log):
    """A restart recounts the running jobs' licenses, and not those of one in its epilog."""
    cluster.start("-w", "cpu1", "-L", "matlab:5")
    ending = cluster.start("-w", "cpu2", "-L", "matlab:3")
    polled(embedded_log)
    (hook := cluster.folder / "hooks" / "epilog.cpu2").write_text("8")
    shell("scancel", ending)
    cluster.restart_controller()
    until(lambda: not shell("squeue", "-h", "-t", "CG"))
    hook.unlink()
    assert "Used=2 " in shell("scontrol", "show", "licenses")
    for _ in range(2):
        polled(embedded_log)
    (episode,) = ask("audit", embedded_log, status=3)["episodes"]
    found = [episode[name] for name in ("worker", "peak", "cause", "job")]
    assert found == ["license/matlab", -3, "double-release", ending]
    cluster.empty()
    shell("scontrol", "reconfigure")


def test_a_federations_other_cluster_is_left_out(cluster, embedded_log):
    cluster.configure(FederationParameters="fed_display")
    cluster.restart_controller()
    with cluster.sibling("other", PORT + 50):
        shell("sacctmgr", "-i", "add", "federation", "both", "clusters=sandbox,other")
        until(lambda: shell("scontrol", "show", "federation").count("ACTIVE") == 2)
        here = cluster.start("-w", "cpu2", "-M", "sandbox")
        shell("scontrol", "update", "NodeName=cpu1", "State=DRAIN", "Reason=elsewhere")
        moved = cluster.submit("-w", "cpu1", "-n4")
        until(lambda: moved in shell("squeue", "--sibling", "-h", "-t", "R", "-o", "%A").split())
        assert polled(embedded_log) == {"cpu2": 1}
        assert [job["job"] for job in ask("jobs", embedded_log)] == [here]
        assert assert_no_alarm(embedded_log)["withheld"] == []
        shell("scancel", moved)
        cluster.empty()
        shell("sacctmgr", "-i", "delete", "federation", "both")
    shell("scontrol", "update", "NodeName=cpu1", "State=RESUME")


def test_select_linear_with_a_slow_epilog(embedded_log):
    settings = {"SelectType": "select/linear", "SelectTypeParameters": "CR_Memory"}
    with running_slurm(PORT + 100, **settings) as cluster, bridged(embedded_log):
        cluster.slow_epilog("cpu1")
        job = cluster.start("-w", "cpu1")
        until(lambda: ask("jobs", embedded_log))
        shell("scancel", job)
        until(lambda: [row["ongoing"] for row in ask("withheld", embedded_log)] == [False])
    assert "select/linear" in assert_no_alarm(embedded_log)["withheld"][0]["reason"]
