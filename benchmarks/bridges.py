"""Times the live Slurm bridge and the Dask plugin. Kubernetes has `kubernetes_bridge.py`."""

import asyncio
import logging
import os
import resource
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from distributed import Client, Scheduler, Worker

from resledger.streams.bridges.dask import LedgerPlugin

from rig import RESLEDGER, seconds_for

SANDBOX = Path(__file__).absolute().parent.parent / "tests" / "slurm-sandbox"
LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
POLLS = 5


@click.group(help=__doc__, context_settings={"show_default": True})
def main():
    logging.disable(logging.ERROR)


async def run_tasks(tasks, plugin):
    """CPU-seconds of a scheduler, its two workers and its client, all in this process."""
    options = {"nthreads": 2, "resources": {"GPU": 2}, **LOOPBACK}
    async with (
        Scheduler(port=0, **LOOPBACK) as scheduler,
        Worker(scheduler.address, **options),
        Worker(scheduler.address, **options),
        Client(scheduler.address, asynchronous=True) as client,
    ):
        if plugin:
            await client.register_plugin(plugin)
        began = time.process_time()
        await client.gather(client.map(abs, range(tasks), resources={"GPU": 1}, pure=False))
    return time.process_time() - began


@main.command()
@click.option("--tasks", "sizes", multiple=True, default=[1000, 10_000])
def dask(sizes):
    """Tasks that do nothing, with the plugin and without it."""
    asyncio.run(run_tasks(10, None))  # Dask loads much on first use.
    for tasks in sizes:
        with TemporaryDirectory() as scratch:
            plugins = None, LedgerPlugin(Path(scratch, "dask.db"))
            bare, ours = (1000 * asyncio.run(run_tasks(tasks, one)) / tasks for one in plugins)
        click.echo(f"{tasks:,} tasks: {bare:.2f} ms of CPU each, and {ours:.2f} with the plugin")


def bridge_seconds(log, polls):
    """Wall and CPU, with Slurm's commands."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    wall = seconds_for("bridge", "slurm", "--to", log, "--polls", polls, "--poll-every", 0.1)
    return wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


@main.command()
@click.option("--nodes", default=500, help="Besides the sandbox's four.")
@click.option("--jobs", default=2000)
def slurm(nodes, jobs):
    """A real controller, whose added nodes have no slurmd and whose jobs are bare allocations."""
    with TemporaryDirectory() as scratch:
        cluster = Path(scratch, "cluster")
        os.environ["SLURM_CONF"] = str(conf := cluster / "etc" / "slurm.conf")
        subprocess.run([SANDBOX, "up", cluster], check=True, stdout=subprocess.DEVNULL)
        try:
            add_nodes(cluster, conf, nodes)
            for _ in range(jobs):
                allocate = "salloc", "-Q", "--no-shell", "-p", "big", "-c", "2", "--immediate=10"
                subprocess.run(allocate, check=True)
            first = bridge_seconds(Path(scratch, "a.db"), 1)
            more = bridge_seconds(Path(scratch, "b.db"), 1 + POLLS)
            asked = *RESLEDGER, "jobs", "--from", Path(scratch, "b.db"), "--format", "csv"
            seen = len(subprocess.check_output(asked).splitlines()[1:])
        finally:
            subprocess.run([SANDBOX, "stop", cluster, "slurmctld"], check=True)  # With its jobs.
            subprocess.run([SANDBOX, "down", cluster], check=True)
    wall, cpu = ((after - before) / POLLS for before, after in zip(first, more))
    click.echo(f"{seen:,} jobs. A start and one poll: {first[0]:.2f} s, {first[1]:.2f} of CPU.")
    click.echo(f"Each later poll: {wall:.2f} s, {cpu:.2f} of CPU.")


def add_nodes(cluster, conf, nodes):
    """Their address is that of a real slurmd, which answers the controller's pings for them."""
    text = conf.read_text().replace("SlurmdTimeout=30", "SlurmdTimeout=0")
    port = text.partition("NodeName=smt1 NodeAddr=127.0.0.1 Port=")[2].split()[0]
    text += "TreeWidth=65533\n"  # Or that slurmd is asked to pass pings on to the others.
    names, addresses = f"c[1-{nodes}]", ",".join(["127.0.0.1"] * nodes)
    size = "CPUs=8 RealMemory=16000 State=IDLE"
    text += f"NodeName={names} NodeAddr={addresses} Port={port} {size}\n"
    conf.write_text(f"{text}PartitionName=big Nodes={names}\n")
    for action in "stop", "start":
        subprocess.run([SANDBOX, action, cluster, "slurmctld"], check=True)


if __name__ == "__main__":
    main()
