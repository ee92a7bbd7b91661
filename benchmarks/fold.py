"""Times a worker folding a backlog on real Kafka, beside its peers on the same topic.

The clock runs from the moment a process has its partitions until it has folded the last record.
The run fails unless every contender ends with the same pools.
"""

import asyncio
import json
import logging
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import psutil
from tabulate import tabulate

from resledger.api import Client
from resledger.infra.kafka import LocalKafka, fetch_jars
from resledger.projections import POOLS
from resledger.projections.fold.arithmetic import total
from resledger.schemas import Rusage
from resledger.schemas.position import TOPOLOGY
from resledger.streams.log.kafka.topics import DEFAULT_PARTITIONS
from resledger.streams.simulation.cluster import Workload, simulate

from rig import CALM, await_line, caught_up, fill, mebibytes, running, seconds_for, worker

ROOT = Path(__file__).absolute().parent.parent
PEERS = ROOT / "benchmarks" / "peers"
PEERS_PYTHON = ROOT / "build" / "peers" / "bin" / "python"
WORKLOADS = {
    "1-sample": Workload(workers=2000, steps=100, jobs_per_worker=1, **CALM),
    "32-samples": Workload(workers=10_000, steps=20, jobs_per_worker=32, **CALM),
    "bursts": Workload(workers=1000, steps=40, burst_chance=0.5),
}


def stopwatch(process):
    """Starts now. Calling the result gives seconds, CPU seconds and peak MiB."""
    watched = psutil.Process(process.pid)
    began, cpu = time.monotonic(), sum(watched.cpu_times()[:2])

    def stop():
        used = sum(watched.cpu_times()[:2]) - cpu
        return time.monotonic() - began, used, mebibytes(process)

    return stop


async def ours(log, position, scratch, env=None):
    if env and not Path(env["PYTHONPATH"]).exists():
        raise click.ClickException("run `make build/plain`, or this would time the compiled fold")
    seconds_for("reset", "--from", log)  # Or its checkpoints would leave nothing to fold.
    with worker(log, env=env) as (process, url):
        stop = stopwatch(process)
        await caught_up(url, position)
        measured = stop()
        async with Client(url) as client:
            return measured, {pool.worker: pool.in_use for pool in await client.rows(POOLS)}


def peer(command):
    async def run(log, position, scratch):
        server, namespace = log.removeprefix("kafka://").split("/")
        records = sum(end for partition, end in position.items() if partition != TOPOLOGY)
        arguments = (
            server,
            f"{namespace}.events",
            DEFAULT_PARTITIONS,
            records,
            ROOT / "schemas" / "avsc",
        )
        with running([*command(scratch), *arguments], scratch) as process:
            await_line(process, "started")
            stop = stopwatch(process)
            await_line(process, "done")
            measured = stop()
            pools = json.loads(next(line for line in process.stdout if line.startswith("{")))
        return measured, {name: total([in_use]) for name, in_use in pools.items()}

    return run


def java(scratch):
    path = f"{fetch_jars(PEERS / 'pom.xml')}/*:{scratch}"
    subprocess.run(["javac", "-cp", path, "-d", scratch, PEERS / "OnKafkaStreams.java"], check=True)
    return "java", "-cp", path, "-XX:+UseParallelGC", "OnKafkaStreams"


CONTENDERS = {
    "resledger": ours,
    "uncompiled": partial(ours, env={**os.environ, "PYTHONPATH": str(ROOT / "build" / "plain")}),
    "bytewax": peer(lambda _: [PEERS_PYTHON, PEERS / "on_bytewax.py"]),
    "quix": peer(lambda _: [PEERS_PYTHON, PEERS / "on_quix.py"]),
    "kafka-streams": peer(java),
    "stock-faust": peer(lambda _: [sys.executable, PEERS / "stock_faust.py"]),
}


async def measure(server, name, contenders, runs, seed, scratch):
    log, traffic = f"kafka://{server}/{name}", list(simulate(WORKLOADS[name], seed))
    position, events = await fill(log, traffic), len(traffic)
    samples = sum(len(one.usage["mem"]) for one in traffic if isinstance(one, Rusage))
    results, wanted = {contender: [] for contender in contenders}, None
    for contender in contenders * runs:
        measured, pools = await CONTENDERS[contender](log, position, scratch)
        results[contender].append(measured)
        if pools != (wanted := wanted or pools):
            raise click.ClickException(f"{contender} ended with other pools on {name}")
    rows = []
    for contender, measured in results.items():
        seconds, cpu, peak = map(statistics.median, zip(*measured, strict=True))
        rows.append(
            [
                name,
                contender,
                events / seconds,
                samples / seconds,
                events / cpu,
                samples / cpu,
                peak,
            ]
        )
    return rows


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--workload", "names", type=click.Choice(WORKLOADS), multiple=True, default=[*WORKLOADS]
)
@click.option("--skip", type=click.Choice([*CONTENDERS][1:]), multiple=True)
@click.option("--runs", default=3, help="The median is reported.")
@click.option("--seed", default=0)
def main(names, skip, runs, seed):
    logging.disable(logging.ERROR)
    contenders = [contender for contender in CONTENDERS if contender not in skip]
    headers = "Workload", "", "Events/s", "Samples/s", "Events/CPU-s", "Samples/CPU-s", "Peak MiB"
    with TemporaryDirectory() as scratch, LocalKafka(Path(scratch)) as kafka:
        for name in names:
            rows = asyncio.run(measure(kafka.server, name, contenders, runs, seed, scratch))
            print(tabulate(rows, headers, "github", floatfmt=",.0f"), flush=True)


if __name__ == "__main__":
    main()
