"""Times lookups on a stream worker while many follow the whole of its jobs table."""

import asyncio
import multiprocessing
import statistics
import time
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import aiohttp
import click
import psutil
from yarl import URL

from resledger.schemas import JobResized, JobStarted, now
from resledger.streams import Producer

from rig import caught_up, fill, mebibytes, worker

JOBS_PER_WORKER = 10
LOOKUPS_A_SECOND = 50
POSITION = b"event: position"


def job(kind, number, cpu, **labels):
    name = f"n{number // JOBS_PER_WORKER:05}"
    return kind(now(), name, str(number), {"cpu": cpu, "mem": 1 << 30}, **labels)


def follow(url, count, synced, received):
    """In a process of its own, and with no parsing, so that it hardly competes with the worker."""

    async def one():
        address = URL(url)
        reader, writer = await asyncio.open_connection(address.host, address.port, limit=1 << 20)
        writer.write(b"GET /v1/follow/jobs HTTP/1.1\r\nHost: localhost\r\n\r\n")
        tail, has_table = b"", False
        while chunk := await reader.read(1 << 20):
            if has_table:
                received.value += chunk.count(b"event: row")
            elif has_table := POSITION in tail + chunk:
                synced.value += 1
            tail = chunk[-len(POSITION) :]

    async def every():
        await asyncio.gather(*(one() for _ in range(count)))

    asyncio.run(every())


async def change(log, jobs, rate):
    random = Random(1)
    async with Producer(log) as producer:
        while True:
            numbers = random.sample(range(jobs), rate // 10)
            resizes = (job(JobResized, number, random.randrange(2, 10**6)) for number in numbers)
            await asyncio.gather(producer.publish(*resizes), asyncio.sleep(0.1))


async def look_up(session, url, jobs, is_over):
    """At a steady rate whatever the answers, so that a stall counts for as long as it lasts."""
    random, times, statuses = Random(2), [], Counter()

    async def one():
        began = time.perf_counter()
        name = f"n{random.randrange(jobs // JOBS_PER_WORKER):05}"
        with suppress(TimeoutError):
            async with session.get(f"{url}/v1/tables/pools/{name}") as response:
                await response.read()
                statuses[response.status] += 1
        times.append(1000 * (time.perf_counter() - began))

    async with asyncio.TaskGroup() as lookups:
        while not is_over():
            lookups.create_task(one())
            await asyncio.sleep(random.expovariate(LOOKUPS_A_SECOND))
    return times, len(times) - statuses[200]


async def measure(log, services, jobs, followers, rate, seconds):
    url, processes = services[0][1], [psutil.Process(process.pid) for process, _ in services]
    synced, received = (multiprocessing.RawValue("q") for _ in range(2))

    def cpu():
        return sum(sum(one.cpu_times()[:2]) for one in processes)

    async def phase(name, most, is_over=lambda: False):
        began, used = time.monotonic(), cpu()
        times, failed = await look_up(
            session, url, jobs, lambda: is_over() or time.monotonic() > began + most
        )
        took, cuts = time.monotonic() - began, statistics.quantiles(times, n=100)
        click.echo(
            f"{name:22}{took:5.0f} s  median {cuts[49]:7.2f} ms  90% {cuts[89]:7.2f} ms  "
            f"99% {cuts[98]:7.1f} ms  failed {failed:4}  CPU {(cpu() - used) / took:4.0%}"
        )

    timeout = aiohttp.ClientTimeout(30)
    async with aiohttp.ClientSession(timeout=timeout) as session:
        changing = asyncio.create_task(change(log, jobs, rate))
        await phase("warming up", 5)
        await phase("no followers", seconds)
        context = multiprocessing.get_context("spawn")
        readers = context.Process(target=follow, args=(url, followers, synced, received))
        readers.start()
        try:
            await phase("followers connecting", 3 * seconds, lambda: synced.value == followers)
            await phase(f"{followers} followers", seconds)
        finally:
            readers.kill()
        memory = mebibytes(services[0][0])
        await phase("no followers again", seconds)
        changing.cancel()
    click.echo(
        f"{synced.value} had the table, and then {received.value // followers:,} changes each. "
        f"The first worker's peak was {memory:,.0f} MiB."
    )


@click.command()
@click.option("--jobs", default=100_000, show_default=True)
@click.option("--followers", default=100, show_default=True)
@click.option("--rate", default=200, show_default=True, help="Jobs resized each second.")
@click.option("--seconds", default=20, show_default=True, help="Of each phase.")
@click.option("--kafka", metavar="HOST:PORT", help="Two stream workers on this broker.")
def main(jobs, followers, rate, seconds, kafka):
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        log = str(Path(scratch, "ledger.db"))
        log = f"kafka://{kafka}/bench-{uuid.uuid4().hex[:8]}" if kafka else log
        starts = (job(JobStarted, n, 1, account=f"a{n % 50}") for n in range(jobs))
        position = asyncio.run(fill(log, starts))
        services = [
            stack.enter_context(worker(log, "--checkpoint-every", 3600))
            for _ in range(2 if kafka else 1)
        ]
        for _, url in services:
            asyncio.run(caught_up(url, position))
        asyncio.run(measure(log, services, jobs, followers, rate, seconds))


if __name__ == "__main__":
    main()
