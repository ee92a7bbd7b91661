"""Times a publish until it is visible, and key lookups, on a stream worker that is under load.

Each stands beside the same work done by the bare library, under the same load.
"""

import asyncio
import logging
import marshal
import statistics
import sys
import time
import uuid
from itertools import islice
from multiprocessing import get_context
from random import random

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
TRIP_SECONDS = 40  # So that each run holds a checkpoint.
LOAD_SECONDS = TRIP_SECONDS + 18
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
    times, until = [[] for _ in round_trips], time.monotonic() + TRIP_SECONDS
    while time.monotonic() < until:
        for round_trip, some in zip(round_trips, times):
            await asyncio.sleep(random() / BURSTS_A_SECOND)  # Or it would keep step with the load.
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


def bursts_of(rate, seed):
    """Encoded beforehand, so that the load takes little of the cores."""
    events, size = WORKLOADS["1-sample"].events(seed), rate // BURSTS_A_SECOND
    return [
        marshal.dumps(encode(islice(events, size), DEFAULT_PARTITIONS))
        for _ in range(LOAD_SECONDS * BURSTS_A_SECOND)
    ]


def feed(log, bursts, ready):
    async def send():
        async with open_log(parse_log(log), write=True) as opened:
            ready.set()
            began = time.monotonic()
            for number, burst in enumerate(bursts):
                await asyncio.sleep(began + number / BURSTS_A_SECOND - time.monotonic())
                await opened.append(marshal.loads(burst))

    asyncio.run(send())


async def measure(server, bursts):
    log, context = f"kafka://{server}/latency-{uuid.uuid4().hex[:8]}", get_context("spawn")
    load = context.Process(target=feed, args=(log, bursts, ready := context.Event()), daemon=True)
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
        f"{busy:.0f}% of a core. "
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
    bursts = bursts_of(rate, seed)
    with broker(kafka) as server:
        for _ in range(runs):
            asyncio.run(measure(server, bursts))


if __name__ == "__main__":
    main()
