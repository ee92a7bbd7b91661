"""Times resledger against itself, and against the bare libraries that it stands on."""

import asyncio
import logging
import os
import statistics
import sys
import time
from itertools import count, islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import aiohttp
import click
import msgspec
import psutil
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from resledger.api import Client
from resledger.infra.kafka import LocalKafka, free_port
from resledger.projections import POOLS
from resledger.projections.tables.catalog import TABLES
from resledger.schemas import (
    JobFinished,
    JobStarted,
    PoolReported,
    Round,
    Rusage,
    WorkerDeclared,
    WorkerStatus,
    avro,
    now,
)
from resledger.schemas.events import TYPE_NAMES
from resledger.schemas.times import HOUR, rfc3339
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.open import open_log, open_storage
from resledger.streams.log.routing import to_messages
from resledger.streams.simulation.cluster import DEFAULT_START, STEP, Workload, simulate

from rig import CALM, await_line, caught_up, fill, mebibytes, running, seconds_for, worker

LOADS = 37_500, 75_000  # Events a second: a quarter and a half of the rate on a backlog.
BARE_SERVER = """
import sys
from aiohttp import web
async def answer(request): return web.Response(body=b'{"row": {}}')
app = web.Application()
app.router.add_get("/{path:.*}", answer)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None)
"""


def traffic(workers=2000, jobs=1, steps=10**6, **more):
    return simulate(Workload(workers, steps, jobs, **{**CALM, **more}), seed=7)


async def history(log, scratch, events):
    position = await fill(log, islice(traffic(), events))
    one_core = seconds_for("pools", "--from", log, preexec_fn=lambda: os.sched_setaffinity(0, [0]))
    full = seconds_for("pools", "--from", log)
    yield f"replay of {events:,} events: one core, two", one_core, full
    yield (
        "audit: all workers, one",
        seconds_for("audit", "--from", log),
        seconds_for("audit", "--from", log, "--worker", "n0007"),
    )
    starts = []
    for _ in range(2):
        began = time.monotonic()
        with worker(log) as (_, url):
            await caught_up(url, position)
            starts.append(time.monotonic() - began)
    yield "start until serving: from offset 0, from checkpoints", *starts
    steps = Random(0).sample(range(6, events // 2200), 9)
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


async def p99(round_trip):
    times = []
    for number in range(1000):
        await asyncio.sleep(number % 5 / 1000)  # Or the trips would fall into step with the load.
        began = time.monotonic()
        await round_trip(number)
        times.append(time.monotonic() - began)
    return statistics.quantiles(times, n=100)[-1] * 1000


async def lookups_per_second(url):
    async def ask():
        done = 0
        while time.monotonic() < until:
            async with session.get(url + "/v1/tables/pools/n0007") as response:
                done += response.status == 200
        return done

    async with aiohttp.ClientSession() as session:
        until = time.monotonic() + 5
        return sum(await asyncio.gather(*(ask() for _ in range(32)))) / 5


async def feed(log, per_second):
    """Encoded beforehand, so that the load costs this process little."""
    async with open_log(parse_log(log), write=True) as opened:
        messages = [one for event in islice(traffic(), 50_000) for one in to_messages(event, 12)]
        ticks = [one for one in messages if one[2].startswith(avro.headers_of("rusage"))]
        began = time.monotonic()
        for number in count():
            start = number * (per_second // 50) % (len(ticks) - per_second // 50)
            await opened.append(
                messages if number == 0 else ticks[start : start + per_second // 50]
            )
            await asyncio.sleep(began + number / 50 - time.monotonic())


async def latency(log, scratch, events):
    for per_second in LOADS:
        async for figures in under_load(f"{log}-{per_second}", per_second):
            yield figures


async def under_load(log, per_second):
    server = parse_log(log).servers[0]
    with (
        worker(log) as (process, url),
        running([sys.executable, "-u", "-c", BARE_SERVER, port := free_port()]) as bare,
    ):
        await_line(bare, "Running")
        load = asyncio.create_task(feed(log, per_second))
        await asyncio.sleep(8)
        busy = await asyncio.to_thread(psutil.Process(process.pid).cpu_percent, 5)
        yield f"at {per_second:,} events/s, percent of a core that the worker uses", busy
        async with (
            Producer(log) as producer,
            Client(url) as client,
            AIOKafkaProducer(bootstrap_servers=server, enable_idempotence=True) as sender,
            AIOKafkaConsumer(bootstrap_servers=server, auto_offset_reset="earliest") as receiver,
        ):
            await sender.send_and_wait(topic := f"bare-{per_second}", b"first")
            receiver.assign([TopicPartition(topic, 0)])
            await receiver.getone()

            async def ours(number):
                position = await producer.publish(Rusage(now(), "n0007", {}))
                await client.row(POOLS, "n0007", min_position=position)

            async def theirs(number):
                await sender.send_and_wait(topic, b"x" * 40)
                await receiver.getone()

            yield (
                "and p99 ms: publish to visible, bare round trip",
                await p99(ours),
                await p99(theirs),
            )
        rates = [await lookups_per_second(one) for one in (url, f"http://127.0.0.1:{port}")]
        yield "and key lookups a second: ours, bare aiohttp", *rates
        load.cancel()
        await asyncio.wait([load])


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


async def interfaces(log, scratch, events):
    """Seconds for each command and route, on a tiny embedded log and on a large one."""
    times = {}
    for size, (workers, minutes) in enumerate([(2, 1), (2000, 5)]):
        file, db = Path(scratch, f"{size}.jsonl"), Path(scratch, f"{size}.db")
        node = f"n{1:0{len(str(workers))}}"
        dump = Path(scratch, f"{size}.txt")
        rows = (f"{n}|{10**9 + n}|{10**9 + n + 99}|n{n % 99}|4\n" for n in range(workers * 50))
        dump.write_text("JobID|Start|End|NodeList|NCPUS\n" + "".join(rows))
        fit = "fit", "--account", "ml", "--partition", "batch", "--need", "cpu=8"
        queries = ["pools"], ["jobs"], ["audit"], ["explain", node], ["usage"], ["changes"], fit
        for command in [
            ("simulate", "--to", file, "--workers", workers, "--minutes", minutes),
            ("publish", "--from", file, "--to", db),
            ("import", "sacct", dump, "--to", Path(scratch, f"sacct{size}.db")),
            *((*query, "--from", db) for query in queries),
        ]:
            times.setdefault(f"resledger {command[0]}", []).append(seconds_for(*command))
        with worker(db) as (_, url):
            await caught_up(url, None)
            routes = [f"/v1/tables/{name}" for name in (*TABLES, f"pools/{node}")]
            async with aiohttp.ClientSession(url) as session:
                for route in *routes, "/v1/fit?account=ml&partition=batch&need=cpu=8", "/metrics":
                    name = route.replace(node, "KEY").partition("?")[0]
                    times.setdefault(name, []).append(await seconds_to_get(session, route))
        yield "events in this log", len(file.read_bytes().splitlines())
    for name, pair in times.items():
        yield name, *pair


PARTS = {
    part.__name__: part
    for part in (history, memory, big_checkpoint, churn, latency, producing, growth, interfaces)
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--events", default=10_000_000, show_default=True, help="The size of `history`.")
def main(parts, events):
    async def run(name, server, scratch):
        async for what, *figures in PARTS[name](f"kafka://{server}/{name}", scratch, events):
            print(f"{what}: {', '.join(f'{figure:,.3f}' for figure in figures)}", flush=True)

    logging.disable(logging.ERROR)
    with TemporaryDirectory() as scratch, LocalKafka(Path(scratch)) as kafka:
        for name in parts or PARTS:
            asyncio.run(run(name, kafka.server, scratch))


if __name__ == "__main__":
    main()
