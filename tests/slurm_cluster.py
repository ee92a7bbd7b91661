"""Real Slurm on loopback, and a bridge that follows it."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from resledger.cli.fetch import fetch_rows
from resledger.projections import FINDINGS, POOLS, Ledger
from resledger.schemas import from_json
from resledger.streams.log.address import parse_address
from resledger.streams.replay.replay import Moment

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
        try:
            shell(ROOT / "tests" / "slurm-sandbox", verb, self.folder, *arguments)
        except AssertionError:
            for log in (self.folder / "log").glob("slurm*"):
                print(log.name, log.read_text()[-1500:])
            raise

    def configure(self, *lines, **settings):
        kept = [
            one for one in self.conf.read_text().splitlines() if one.split("=")[0] not in settings
        ]
        given = [f"{name}={value}" for name, value in settings.items() if value is not None]
        self.conf.write_text("\n".join([*given, *kept, *lines, ""]))

    def restart_controller(self):
        self.sandbox("stop", "slurmctld")
        self.sandbox("start", "slurmctld")

    @contextmanager
    def sibling(self, name, port):
        """Another cluster with nodes of the same names, on this one's slurmdbd."""
        other = Cluster(self.folder / name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_SANDBOX_PORT", str(port))
            other.sandbox("prepare")
        shared = "AuthInfo", "AccountingStoragePort", "AccountingStoragePass"
        ours = dict(
            line.split("=", 1) for line in self.conf.read_text().splitlines() if "=" in line
        )
        other.configure(ClusterName=name, **{setting: ours[setting] for setting in shared})
        try:
            for daemon in "slurmctld", *NODES:
                other.sandbox("start", daemon)
            yield
        finally:
            other.sandbox("down")

    def submit(self, *options, script="sleep 600"):
        return shell(
            "sbatch", "--parsable", "-o", "/dev/null", "-D", "/", *options, "--wrap", script
        ).partition(";")[0]

    def start(self, *options, **more):
        job = self.submit(*options, **more)
        self.await_state(job, "RUNNING")
        return job

    def await_state(self, job, state):
        until(lambda: shell("squeue", "-h", "-j", job, "-o", "%T") == state)

    def slow_epilog(self, node):
        (self.folder / "hooks" / f"epilog.{node}").write_text("3")

    def empty(self):
        if ids := {*shell("squeue", "--local", "-h", "-o", "%F").split()}:
            shell("scancel", *ids)
        until(lambda: not shell("squeue", "-h"))


@contextmanager
def running_slurm(port, *lines, **settings):
    """A cluster with these settings changed, and these lines added, in its slurm.conf."""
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
        patch.setenv("SLURM_SANDBOX_PORT", str(port))
        cluster.sandbox("prepare")
        cluster.configure(*lines, **settings)
        try:
            cluster.sandbox("up")
            yield cluster
        finally:
            cluster.sandbox("down")


@contextmanager
def bridged(log, *more):
    pace = ["--poll-every", "0.5", "--resync-every", "10", "--sample-every", "1"]
    said = Path(os.environ["SLURM_CONF"]).with_name("bridge.log")
    with said.open("w") as output:
        bridge = subprocess.Popen(
            [*RESLEDGER, "bridge", "slurm", "--to", log, *pace, *more], stderr=output
        )
    try:
        until(lambda: "Slurm answers" in said.read_text() or bridge.poll() is not None)
        assert bridge.poll() is None, said.read_text()
        yield said
    finally:
        bridge.terminate()
        try:
            bridge.wait(30)
        finally:
            bridge.kill()
        print(said.read_text())
    assert bridge.returncode == 0
    assert "Traceback" not in said.read_text()
    assert "not as expected" not in said.read_text()
    assert not re.search(r"go unjudged: (?!PollFailed)", said.read_text())


def until(check, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return result


def statuses(log):
    """In this process, since it is asked so often."""
    pools = asyncio.run(fetch_rows(parse_address(log), POOLS, {}, Moment()))
    return {pool.worker: pool.status for pool in pools}


def jobs(log, job):
    return ask("jobs", log, "--job", job)


def events(log):
    return list(map(json.loads, run("publish", "--from", log, "--to", "-").stdout.splitlines()))


def starts(log):
    return [event for event in events(log) if event["type"] == "job_started"]


def findings_ever(log):
    """A finding goes when it no longer holds, so this looks after every poll."""
    ledger, found = Ledger(), set()
    for event in events(log):
        ledger.fold([from_json(event)])
        if event["type"] == "round":
            found.update((one.worker, one.kind, one.detail) for one in ledger.rows(FINDINGS))
    return found


def assert_no_alarm(log):
    audit = ask("audit", log)
    assert (audit["episodes"], audit["unconfirmed_runs"], findings_ever(log)) == ([], 0, set())
    return audit
