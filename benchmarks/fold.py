"""Times a worker folding a backlog on real Kafka, beside a peer on the same topic.

The clock runs from the moment a process has its partitions until it has folded the last record.
The run fails unless every contender ends with the same pools.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import psutil
from tabulate import tabulate

from resledger.api import Client
from resledger.infra.kafka import LocalKafka, free_port
from resledger.projections import POOLS
from resledger.projections.ledger import TOPOLOGY
from resledger.schemas import Rusage
from resledger.streams import Producer
from resledger.streams.sources.simulator import Workload, simulate

PARTITIONS = 12
CALM = {"burst_chance": 0, "job_steps": 100, "resync_every": 100}
WORKLOADS = {
    "1-sample": Workload(workers=2000, steps=150, jobs_per_worker=1, **CALM),
    "32-samples": Workload(workers=10_000, steps=24, jobs_per_worker=32, **CALM),
    "bursts": Workload(workers=1000, steps=40, burst_chance=0.5),
}


@contextmanager
def running(command, scratch):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(map(str, command), cwd=scratch, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def await_line(process, word):
    said = []
    for line in process.stdout:
        if word in line:
            return
        said.append(line)
    raise click.ClickException(f"{process.args} ended before {word!r}:\n{''.join(said[-20:])}")


def stopwatch(process):
    """Starts now. Calling the result gives seconds, CPU seconds and peak MiB."""
    watched = psutil.Process(process.pid)
    began, cpu = time.monotonic(), sum(watched.cpu_times()[:2])

    def stop():
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
        return time.monotonic() - began, sum(watched.cpu_times()[:2]) - cpu, peak

    return stop


async def ours(log, position, scratch):
    port = free_port()
    command = [sys.executable, "-m", "resledger.cli", "worker", "--from", log, "--port", port]
    with running(command, scratch) as process:
        await_line(process, "Serving")
        stop = stopwatch(process)
        async with Client(f"http://127.0.0.1:{port}", patience=3600) as client:
            await client.page(POOLS, limit=1, min_position=position)
            measured = stop()
            return measured, {pool.worker: pool.in_use for pool in await client.rows(POOLS)}


async def stock_faust(log, position, scratch):
    server, namespace = log.removeprefix("kafka://").split("/")
    records = sum(end for partition, end in position.items() if partition != TOPOLOGY)
    script = Path(__file__).with_name("stock_faust.py").absolute()
    command = [sys.executable, script, server, f"{namespace}.events", PARTITIONS, records]
    with running(command, scratch) as process:
        await_line(process, "started")
        stop = stopwatch(process)
        await_line(process, "done")
        return stop(), json.loads(next(line for line in process.stdout if line.startswith("{")))


CONTENDERS = {"resledger": ours, "stock Faust": stock_faust}


async def measure(server, name, runs, seed, scratch):
    events = list(simulate(WORKLOADS[name], seed))
    samples = sum(len(event.usage["mem"]) for event in events if isinstance(event, Rusage))
    results = {contender: [] for contender in CONTENDERS}
    for _ in range(runs):
        # A log of its own for each run, so that no checkpoint or offset is left from the last.
        log = f"kafka://{server}/bench-{uuid.uuid4().hex[:8]}"
        async with Producer(log, partitions=PARTITIONS) as producer:
            for start in range(0, len(events), 10_000):
                await producer.publish(*events[start : start + 10_000])
        answers = []
        for contender, run in CONTENDERS.items():
            measured, pools = await run(log, producer.position, scratch)
            results[contender].append(measured)
            answers.append(pools)
            if pools != answers[0]:
                raise click.ClickException(f"{contender} ended with other pools on {name}")
    rows = []
    for contender, measured in results.items():
        seconds, cpu, peak = map(statistics.median, zip(*measured, strict=True))
        rates = len(events) / seconds, samples / seconds, len(events) / cpu
        rows.append([name, len(events), contender, *rates, peak])
    return rows


@click.command(help=__doc__)
@click.option(
    "--workload", "names", type=click.Choice(WORKLOADS), multiple=True, default=list(WORKLOADS)
)
@click.option("--runs", default=3, show_default=True, help="The median is reported.")
@click.option("--seed", default=0, show_default=True)
def main(names, runs, seed):
    with TemporaryDirectory() as scratch, LocalKafka(Path(scratch)) as kafka:
        rows = [
            row
            for name in names
            for row in asyncio.run(measure(kafka.server, name, runs, seed, scratch))
        ]
    headers = "Workload", "Events", "", "Events/s", "Samples/s", "Events/CPU-s", "Peak MiB"
    print(tabulate(rows, headers, "github", floatfmt=",.0f", intfmt=","))


if __name__ == "__main__":
    main()
