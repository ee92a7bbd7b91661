"""Times a stream worker folding a backlog on real Kafka, beside its peers on the same topic.

Each contender starts at offset 0 with its durability on, and the clock runs for a fixed time from
the moment that it has its partitions. So each folds as long a prefix as it can. Before that, all
must end with the same pools on a small log of the same kind.
"""

import asyncio
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from zlib import crc32

import aiohttp
import click
import psutil
from prometheus_client.parser import text_string_to_metric_families
from tabulate import tabulate

from resledger.api import Client
from resledger.infra.kafka import fetch_jars
from resledger.projections import POOLS
from resledger.projections.fold.arithmetic import total
from resledger.schemas.position import TOPOLOGY
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.topics import DEFAULT_PARTITIONS
from resledger.streams.log.open import open_log

from rig import await_line, broker, caught_up, fill, mebibytes, running, seconds_for, worker
from workloads import LOG_RECORDS, WORKLOADS

ROOT = Path(__file__).absolute().parent.parent
PEERS = ROOT / "benchmarks" / "peers"
PEERS_PYTHON = ROOT / "build" / "peers" / "bin" / "python"
SMALL = {"workers": 100, "steps": 30}
LONGEST_CHECK_SECONDS = 300


def stopwatch(process):
    """Starts now. Calling the result gives seconds, CPU seconds and peak MiB."""
    watched = psutil.Process(process.pid)
    began, cpu = time.monotonic(), sum(watched.cpu_times()[:2])

    def stop():
        used = sum(watched.cpu_times()[:2]) - cpu
        return time.monotonic() - began, used, mebibytes(process)

    return stop


def count_records(position):
    return sum(end for partition, end in position.items() if partition != TOPOLOGY)


async def lag_of(url):
    async with aiohttp.ClientSession() as session, session.get(f"{url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    (lag,) = [one for one in families if one.name == "resledger_lag_records"]
    return sum(sample.value for sample in lag.samples)


async def ours(log, position, scratch, seconds):
    """Records folded, the stopwatch's figures, and the pools if it reached the end."""
    seconds_for("reset", "--from", log)  # Or its checkpoints would leave nothing to fold.
    with worker(log, env={**os.environ, "XDG_STATE_HOME": scratch}) as (process, url):
        stop = stopwatch(process)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await caught_up(url, position)
        lag, measured = await lag_of(url), stop()
        if lag:
            return count_records(position) - round(lag), measured, None
        async with Client(url) as client:
            pools = {pool.worker: pool.in_use for pool in await client.rows(POOLS)}
        return count_records(position), measured, pools


def peer(command):
    async def run(log, position, scratch, seconds):
        server, namespace = log.removeprefix("kafka://").split("/")
        records = count_records(position)
        arguments = server, f"{namespace}.events", DEFAULT_PARTITIONS, records, seconds
        with running([*command(scratch), *arguments], scratch) as process:
            await_line(process, "started")
            stop = stopwatch(process)
            folded, measured = int(await_line(process, "folded").split()[1]), stop()
            if folded < records:
                return folded, measured, None
            pools = json.loads(next(line for line in process.stdout if line.startswith("{")))
        return folded, measured, {name: total([in_use]) for name, in_use in pools.items()}

    return run


def java(scratch):
    path = f"{fetch_jars(PEERS / 'pom.xml')}/*:{scratch}"
    subprocess.run(["javac", "-cp", path, "-d", scratch, PEERS / "OnKafkaStreams.java"], check=True)
    schemas = f"-Dschemas={ROOT / 'schemas' / 'avsc'}"
    return "java", "-cp", path, "-XX:+UseParallelGC", schemas, "OnKafkaStreams"


OUR_PACKAGES = f"RESLEDGER_PACKAGES={sysconfig.get_path('platlib')}"
CONTENDERS = {
    "resledger": ours,
    "kafka-streams": peer(java),
    "bytewax-bulk": peer(lambda _: ["env", OUR_PACKAGES, PEERS_PYTHON, PEERS / "on_bytewax.py"]),
    "bytewax": peer(lambda _: [PEERS_PYTHON, PEERS / "on_bytewax.py"]),
    "quix": peer(lambda _: [PEERS_PYTHON, PEERS / "on_quix.py"]),
    "stock-faust": peer(lambda _: [sys.executable, PEERS / "stock_faust.py"]),
}


async def published(server, name, traffic, seed):
    """The log and its end. One that an earlier run left on this broker is used again."""
    log = f"kafka://{server}/{name}-{crc32(repr((traffic, seed)).encode()):08x}"
    async with open_log(parse_log(log), write=True) as opened:
        ends = await opened.ends()
    return log, ends if count_records(ends) else await fill(log, traffic.events(seed))


async def lengthened(log, wanted):
    """Appends the log's own records until it has so many, and returns its end."""
    async with open_log(parse_log(log), write=True) as opened:
        while (held := count_records(ends := await opened.ends())) < wanted:
            share = min(1, wanted / held - 1)
            stops = {p: math.ceil(end * share) for p, end in ends.items() if p != TOPOLOGY}
            messages = []
            async for batch in opened.read(dict.fromkeys(stops, 0), stops):
                messages += [(batch.partition, one.key, one.value) for one in batch.records]
                if len(messages) > 20_000:
                    await opened.append(messages)
                    messages = []
            await opened.append(messages)
    return ends


async def run_once(contender, log, position, seconds):
    with TemporaryDirectory() as scratch:
        return await CONTENDERS[contender](log, position, scratch, seconds)


async def check(server, name, contenders, seed):
    log, position = await published(server, name, WORKLOADS[name].resized(**SMALL), seed)
    *_, wanted = await run_once("resledger", log, position, LONGEST_CHECK_SECONDS)
    for contender in [one for one in contenders if one != "resledger"]:
        *_, pools = await run_once(contender, log, position, LONGEST_CHECK_SECONDS)
        if not pools or pools != wanted:
            raise click.ClickException(f"{contender} ended with other pools on {name}")


async def measure(server, name, contenders, runs, seconds, seed):
    await check(server, name, contenders, seed)
    log, _ = await published(server, name, WORKLOADS[name], seed)
    position = await lengthened(log, LOG_RECORDS[name])
    results = {contender: [] for contender in contenders}
    for contender in contenders * runs:
        folded, (wall, cpu, peak), pools = await run_once(contender, log, position, seconds)
        if pools:
            raise click.ClickException(f"{contender} folded all of {name} in {wall:.0f} s")
        results[contender].append((folded, wall, cpu, folded / wall, folded / cpu, peak))
        click.echo(f"{name}, {contender}: {folded / cpu:,.0f} a CPU-second", err=True)
    return [
        [name, contender, *map(statistics.median, zip(*measured))]
        for contender, measured in results.items()
    ]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--workload", "names", type=click.Choice(WORKLOADS), multiple=True, default=[*WORKLOADS]
)
@click.option(
    "--contender", "contenders", type=click.Choice(CONTENDERS), multiple=True, default=[*CONTENDERS]
)
@click.option("--runs", default=3, help="The median is reported.")
@click.option("--seconds", default=62, help="Of each run. Most contenders save every 30.")
@click.option("--seed", default=0)
@click.option("--kafka", metavar="HOST:PORT", help="A broker that keeps the logs between runs.")
def main(names, contenders, runs, seconds, seed, kafka):
    logging.disable(logging.ERROR)
    headers = "Workload", "", "Events", "Seconds", "CPU-s", "Events/s", "Events/CPU-s", "Peak MiB"
    with broker(kafka) as server:
        for name in names:
            rows = asyncio.run(measure(server, name, contenders, runs, seconds, seed))
            print(tabulate(rows, headers, "github", floatfmt=",.0f", intfmt=","), flush=True)


if __name__ == "__main__":
    main()
