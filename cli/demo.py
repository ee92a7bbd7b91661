"""The founding incident, through real workers and their API."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click

from resledger.cli.audit import print_audit, run_audit
from resledger.cli.output import print_table
from resledger.cli.process import exit_on_sigterm
from resledger.infra.kafka import LocalKafka, free_port
from resledger.projections.history.question import Asked
from resledger.projections.tables.catalog import POOLS
from resledger.schemas.amounts import amount
from resledger.schemas.errors import LedgerError
from resledger.schemas.events import PoolReported
from resledger.streams.log.address import parse_address
from resledger.streams.producer import Producer
from resledger.streams.replay.replay import Moment
from resledger.streams.simulation import demo_story
from resledger.streams.simulation.cluster import STEP, Workload, simulate
from resledger.streams.simulation.faulty_scheduler import DeltaScheduler


@click.command()
@click.option("--kafka", is_flag=True, help="Use a local Apache Kafka and two Faust workers.")
@click.option(
    "--serve", is_flag=True, help="Then add a larger cluster, and serve the page until Ctrl-C."
)
def demo(kafka: bool, serve: bool) -> None:
    """Watch a scheduler's counter drift, and the ledger's hold.

    \b
    Examples:
      resledger demo
      resledger demo --kafka --serve
    """
    exit_on_sigterm()
    for name in [name for name in os.environ if name.startswith("RESLEDGER_")]:
        del os.environ[name]  # The user's settings and credentials are for their own cluster.
    with TemporaryDirectory(prefix="resledger-demo-") as scratch, ExitStack() as running:
        os.environ["XDG_STATE_HOME"] = scratch  # Where workers on Kafka keep history.
        if kafka:
            click.echo("Starting Apache Kafka and two Faust workers...")
            log = f"kafka://{running.enter_context(LocalKafka(Path(scratch))).server}/demo"
        else:
            click.echo("Starting a worker on an embedded log...")
            log = str(Path(scratch, "demo.db"))
        urls = running.enter_context(_workers(log, 2 if kafka else 1))
        asyncio.run(_play(log, urls))
        click.echo("\nThe scheduler looks healthy again. The audit replays the log:")
        print_audit(asyncio.run(run_audit(parse_address(log), Asked(), Moment())))
        if serve:
            asyncio.run(_add_cluster(log))
            click.echo(f"\nThe page is at {urls[0]}, until Ctrl-C.")
            click.echo('The story is n2, the first of its "Episodes that ended lately".')
            with suppress(KeyboardInterrupt):
                signal.pause()


async def _add_cluster(log: str) -> None:
    chance = Random(1).random
    scheduler = DeltaScheduler(lambda cause, _: chance() < (0.04 if "frozen" in cause else 0.0002))
    workload = Workload(workers=300, steps=34, burst_chance=0.05)
    # It ends as the story begins, which is then the latest thing to have happened.
    cluster = simulate(workload, seed=1, start=demo_story.START - workload.steps * STEP)
    async with Producer(log) as producer:
        await producer.publish(*scheduler.report_on(cluster, STEP))


@contextmanager
def _workers(log: str, count: int) -> Iterator[list[str]]:
    ports = [free_port() for _ in range(count)]
    command = [sys.executable, "-m", "resledger.cli", "worker", "--from", log, "--port"]
    workers = [
        subprocess.Popen([*command, str(port)], stderr=subprocess.PIPE, text=True) for port in ports
    ]
    try:
        for worker in workers:
            _await_line(worker, "Serving")
        yield [f"http://127.0.0.1:{port}" for port in ports]
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.communicate()


def _await_line(worker: "subprocess.Popen[str]", word: str) -> None:
    line = ""
    for line in worker.stderr or ():
        if word in line:
            return
    raise LedgerError(f"a worker did not start: {line.strip()}")


async def _play(log: str, urls: list[str]) -> None:
    from resledger.api.client import Client

    async with Producer(log) as producer:
        for number, (story, events) in enumerate(demo_story.acts()):
            position = await producer.publish(*events)
            async with Client(urls[number % len(urls)]) as client:
                pools = await client.rows(POOLS, min_position=position)
            reported = {e.worker: e.in_use for e in events if isinstance(e, PoolReported)}
            click.echo(f"\nRound {number + 1}. {story}")
            rows = []
            for pool in pools:
                ours, theirs = pool.in_use.get("mem", 0), reported[pool.worker]["mem"]
                drift = amount("mem", theirs - ours, sign=True) if theirs != ours else None
                sizes = amount("mem", ours), amount("mem", theirs)
                rows.append([pool.worker, pool.status, pool.jobs, *sizes, drift])
            print_table(["worker", "status", "jobs", "ledger_mem", "scheduler_mem", "drift"], rows)
