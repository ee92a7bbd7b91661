"""Times resledger against itself, and against the bare libraries that it stands on."""

import asyncio
import logging
import os
import statistics
import time
import uuid
from itertools import islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import aiohttp
import click
import msgspec
from aiokafka import AIOKafkaProducer

from resledger.api import Client
from resledger.projections import POOLS
from resledger.schemas import (
    JobFinished,
    JobStarted,
    PoolReported,
    Round,
    WorkerDeclared,
    WorkerStatus,
    avro,
    now,
)
from resledger.schemas.events import TYPE_NAMES
from resledger.schemas.times import HOUR, rfc3339
from resledger.streams.log.address import parse_log
from resledger.streams.log.files import json_line
from resledger.streams.log.open import open_storage
from resledger.streams.simulation.cluster import DEFAULT_START, STEP, Workload, simulate

from rig import CALM, broker, caught_up, fill, mebibytes, seconds_for, worker
from workloads import WORKLOADS


def traffic(workers=2000, jobs=1, steps=10**6, **more):
    return simulate(Workload(workers, steps, jobs, **{**CALM, **more}), seed=7)


async def cores(log, scratch, events):
    some = list(islice(WORKLOADS["reports"].events(7), events // 2))
    await fill(embedded := Path(scratch, "cores.db"), some)
    (file := Path(scratch, "cores.jsonl")).write_bytes(b"".join(map(json_line, some)))
    del some
    for source, command in (embedded, "pools"), (embedded, "audit"), (file, "pools"):
        pairs = [
            [seconds_for(command, "--from", source, preexec_fn=pin) for pin in (one_core, None)]
            for _ in range(3)
        ]
        yield f"{command} of {source.name}: one core, two", *map(statistics.median, zip(*pairs))


def one_core():
    os.sched_setaffinity(0, [0])


async def past(log, scratch, events):
    position = await fill(log, islice(traffic(1000, 32), events))
    yield f"replay of {events:,} events", seconds_for("pools", "--from", log)
    yield "audit of one worker", seconds_for("audit", "--from", log, "--worker", "n0007")
    starts = []
    for _ in range(2):
        began = time.monotonic()
        with worker(log) as (_, url):
            await caught_up(url, position)
            starts.append(time.monotonic() - began)
    yield "start until serving: from offset 0, from checkpoints", *starts
    steps = Random(0).sample(range(6, events // 1700), 9)
    for option, moments in {
        "--at": [rfc3339(DEFAULT_START + STEP * step) for step in steps],
        "--at-round": [step // 6 for step in steps],
    }.items():
        times = [seconds_for("pools", "--from", log, option, moment) for moment in moments]
        yield f"query {option}, of 9 moments: median, slowest", statistics.median(times), max(times)


async def seconds_to_get(session, route):
    began = time.monotonic()
    async with session.get(route, raise_for_status=True) as response:
        await response.read()
    return time.monotonic() - began


async def longest_pause(url, seconds):
    longest, until = 0, time.monotonic() + seconds
    async with aiohttp.ClientSession() as session:
        while (began := time.monotonic()) < until:
            async with session.get(url + "/healthz"):
                longest = max(longest, time.monotonic() - began)
            await asyncio.sleep(0.01)
    return longest


async def memory(log, scratch, events):
    position = await fill(log, traffic(50_000, 20, 1, resync_every=10**6))
    with worker(log) as (process, url):
        await caught_up(url, position)
        await fill(log, [Round(now(), 1)])
        yield "1M jobs on 50,000 workers: longest pause at a round, s", await longest_pause(url, 10)
        yield "longest pause at a checkpoint, s", await longest_pause(url, 45)
        yield "peak MiB", mebibytes(process)
        for table in "pools", "jobs", "findings", "partitions", "accounts":
            async with aiohttp.ClientSession(url) as session:
                yield f"a page of {table}, s", await seconds_to_get(session, f"/v1/tables/{table}")
        async with Client(url) as client:
            pools = await client.rows(POOLS)
        reports = (PoolReported(now(), one.worker, one.in_use) for _ in range(30) for one in pools)
        await caught_up(url, position := await fill(log, reports))
        await asyncio.sleep(45)
        yield "peak MiB after 30 reports from each worker", mebibytes(process)
    began = time.monotonic()
    with worker(log) as (process, url):
        await caught_up(url, position)
        yield "restart with that state: s, peak MiB", time.monotonic() - began, mebibytes(process)


async def big_checkpoint(log, scratch, events):
    name = Random(1).randbytes
    starts = (
        JobStarted(1, f"n{n % 500}", name(256).hex(), {}, devices={"gpu": (name(256).hex(),)})
        for n in range(400_000)
    )
    position = await fill(log, starts)
    for _ in range(2):
        began = time.monotonic()
        with worker(log, "--checkpoint-every", 3600) as (_, url):
            await caught_up(url, position)
            seconds = time.monotonic() - began
    async with open_storage(parse_log(log)) as storage:
        size = sum(map(len, (await storage.outputs.read_output("checkpoints")).values()))
    yield "a large checkpoint: MB, seconds to restore", size / 1e6, seconds


def churning(hours):
    """Each hour 500 workers come, run two jobs each, and are removed."""
    for hour in hours:
        at = DEFAULT_START + hour * HOUR
        for name in (f"cloud-{hour}-{n}" for n in range(500)):
            yield WorkerDeclared(at, name, {"cpu": 64})
            for job in map(str, range(2)):
                yield JobStarted(at, name, job, {"cpu": 1}, user=f"user-{hour}")
                yield JobFinished(at + 1, name, job)
            yield WorkerStatus(at + 2, name, "REMOVED")
        yield Round(at + 3, hour)


async def churn(log, scratch, events):
    with worker(log) as (process, url):
        for hours in range(300), range(300, 450), range(450, 600):
            await caught_up(url, await fill(log, churning(hours)))
            yield (
                f"MiB after {hours.stop * 500:,} workers have come and gone",
                mebibytes(process, "VmRSS"),
            )


async def producing(log, scratch, events):
    some = [event for event in islice(traffic(), 200_000) if hasattr(event, "worker")]
    plain = [(TYPE_NAMES[type(event)], msgspec.to_builtins(event)) for event in some]
    await fill(log, [])
    began = time.monotonic()
    await fill(log, some)
    ours, began, address = time.monotonic() - began, time.monotonic(), parse_log(log)
    async with AIOKafkaProducer(
        bootstrap_servers=address.servers[0], enable_idempotence=True
    ) as bare:
        for name, fields in plain:
            await bare.send(
                address.topic("events"), avro.pack(name, fields), fields["worker"].encode()
            )
    yield (
        "events a second: Producer, bare aiokafka with fastavro",
        len(some) / ours,
        len(some) / (time.monotonic() - began),
    )


async def growth(log, scratch, events):
    for what, shape in {
        "events": lambda n: (1000, 1, 60 * n),
        "workers": lambda n: (3000 * n, 1, 20),
        "jobs on one worker": lambda n: (1, 10_000 * n, 12),
    }.items():
        times = []
        for factor in 1, 10:
            await fill(path := Path(scratch, f"{what}-{factor}.db"), traffic(*shape(factor)))
            times.append(seconds_for("counts", "--from", path))
        yield f"seconds to replay ten times the {what}, and one time", *reversed(times)


PARTS = {
    part.__name__: part for part in (past, cores, memory, big_checkpoint, churn, producing, growth)
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--events", default=2_000_000, show_default=True, help="Of the log for `past`.")
@click.option("--kafka", metavar="HOST:PORT")
def main(parts, events, kafka):
    async def run(name, server, scratch):
        log = f"kafka://{server}/{name}-{uuid.uuid4().hex[:8]}"
        async for what, *figures in PARTS[name](log, scratch, events):
            print(f"{what}: {', '.join(f'{figure:,.3f}' for figure in figures)}", flush=True)

    logging.disable(logging.ERROR)
    with TemporaryDirectory() as scratch, broker(kafka) as server:
        for name in parts or PARTS:
            asyncio.run(run(name, server, scratch))


if __name__ == "__main__":
    main()
