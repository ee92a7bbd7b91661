"""Times a publish until it is visible, and key lookups, on a stream worker that is under load.

Each stands beside the same work done by the bare library, under the same load.
"""

import asyncio
import gc
import logging
import statistics
import sys
import time
import uuid
from itertools import islice
from multiprocessing import get_context

import aiohttp
import click
import psutil
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from resledger.api import Client
from resledger.infra.kafka import free_port
from resledger.projections import POOLS
from resledger.schemas import Rusage, now
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.topics import DEFAULT_PARTITIONS
from resledger.streams.log.open import open_log
from resledger.streams.producer import encode

from rig import await_line, broker, running, worker
from workloads import WORKLOADS

BURSTS_A_SECOND = 50
TRIPS = 1000  # They take over 30 s, so each run holds a checkpoint.
LOAD_SECONDS = 70
BARE_SERVER = """
import sys
from aiohttp import web
async def answer(request): return web.Response(body=b'{"row": {}}')
app = web.Application()
app.router.add_get("/{path:.*}", answer)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None)
"""


async def round_trip_times(*round_trips):
    """The median and p99 of each in milliseconds. They take turns, so they meet the same noise."""
    times = [[] for _ in round_trips]
    for number in range(TRIPS):
        for round_trip, some in zip(round_trips, times):
            await asyncio.sleep(number % 21 / 1000)  # Or it would fall into step with the load.
            began = time.monotonic()
            await round_trip()
            some.append(1000 * (time.monotonic() - began))
    return [(statistics.median(some), statistics.quantiles(some, n=100)[-1]) for some in times]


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


def feed(log, rate, seed, ready):
    """In a process of its own. Encoded beforehand, so that the load takes little of the cores."""

    async def send():
        async with open_log(parse_log(log), write=True) as opened:
            ready.set()
            began, size = time.monotonic(), rate // BURSTS_A_SECOND
            for number in range(len(messages) // size):
                await opened.append(messages[number * size : (number + 1) * size])
                await asyncio.sleep(began + number / BURSTS_A_SECOND - time.monotonic())

    gc.disable()
    events = islice(WORKLOADS["1-sample"].events(seed), rate * LOAD_SECONDS)
    messages = encode(events, DEFAULT_PARTITIONS)
    asyncio.run(send())


async def measure(server, rate, seed):
    log, context = f"kafka://{server}/latency-{uuid.uuid4().hex[:8]}", get_context("spawn")
    load = context.Process(
        target=feed, args=(log, rate, seed, ready := context.Event()), daemon=True
    )
    with (
        worker(log) as (process, url),
        running([sys.executable, "-u", "-c", BARE_SERVER, port := free_port()]) as bare,
    ):
        await_line(bare, "Running")
        load.start()
        async with (
            Producer(log) as producer,
            Client(url) as client,
            AIOKafkaProducer(bootstrap_servers=server, enable_idempotence=True) as sender,
            AIOKafkaConsumer(bootstrap_servers=server, auto_offset_reset="earliest") as receiver,
        ):
            await sender.send_and_wait(topic := f"bare-{uuid.uuid4().hex[:8]}", b"first")
            receiver.assign([TopicPartition(topic, 0)])
            await receiver.getone()

            async def ours():
                position = await producer.publish(Rusage(now(), "probe", {}))
                await client.row(POOLS, "probe", min_position=position)

            async def theirs():
                await sender.send_and_wait(topic, b"x" * 40)
                await receiver.getone()

            await asyncio.to_thread(ready.wait)
            await asyncio.sleep(3)
            (watched := psutil.Process(process.pid)).cpu_percent()
            (median, p99), (bare_median, bare_p99) = await round_trip_times(ours, theirs)
            busy = watched.cpu_percent()
        rates = [await lookups_per_second(one) for one in (url, f"http://127.0.0.1:{port}")]
        if not load.is_alive():
            raise click.ClickException("the load ended before the measurement did")
        load.kill()
    click.echo(
        f"{rate:,} events/s, {busy:.0f}% of a core. "
        f"Median {median:.1f} ms, bare {bare_median:.1f}. "
        f"p99 {p99:.1f} ms, bare {bare_p99:.1f}: {p99 / bare_p99:.1f} times. "
        f"Lookups a second {rates[0]:,.0f}, bare {rates[1]:,.0f}."
    )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rate", default=80_000, help="Events a second: half of the rate on a backlog.")
@click.option("--runs", default=3)
@click.option("--seed", default=0)
@click.option("--kafka", metavar="HOST:PORT")
def main(rate, runs, seed, kafka):
    logging.disable(logging.ERROR)
    with broker(kafka) as server:
        for run in range(runs):
            asyncio.run(measure(server, rate, seed + run))


if __name__ == "__main__":
    main()
