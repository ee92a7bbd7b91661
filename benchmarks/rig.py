"""What the benchmarks share: child processes, a stream worker, and filling a log."""

import subprocess
import sys
import time
from collections import deque
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

import click

from resledger.api import Client
from resledger.infra.kafka import LocalKafka, free_port
from resledger.projections import POOLS
from resledger.streams import Producer

RESLEDGER = [sys.executable, "-m", "resledger.cli"]
CALM = {"burst_chance": 0, "job_steps": 100, "resync_every": 100}


@contextmanager
def running(command, scratch=None, env=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(map(str, command), cwd=scratch, env=env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def broker(server):
    """HOST:PORT of that broker, or else of a new one."""
    if server:
        yield server
    else:
        with TemporaryDirectory() as scratch, LocalKafka(Path(scratch)) as kafka:
            yield kafka.server


def await_line(process, word):
    said = []
    for line in process.stdout:
        if word in line:
            return line
        said.append(line)
    raise click.ClickException(f"{process.args} ended before {word!r}:\n{''.join(said[-20:])}")


@contextmanager
def worker(log, *arguments, env=None):
    """A stream worker that has its partitions, and its address. It checkpoints on the way out."""
    port = free_port()
    command = [*RESLEDGER, "worker", "--from", log, "--port", port, *arguments]
    with running(command, env=env) as process:
        await_line(process, "Serving")
        # Or it would block on a full pipe.
        (draining := Thread(target=deque, args=(process.stdout, 0), daemon=True)).start()
        try:
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            draining.join()


def mebibytes(process, figure="VmHWM"):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition(f"{figure}:")[2].split()[0]) / 1024


def seconds_for(*arguments, **options):
    began = time.monotonic()
    done = subprocess.run(map(str, [*RESLEDGER, *arguments]), capture_output=True, **options)
    if done.returncode not in (0, 3, 4):
        raise click.ClickException(done.stderr.decode())
    return time.monotonic() - began


async def fill(log, events):
    """Publish the events, and return the position after them."""
    events = iter(events)
    async with Producer(str(log)) as producer:
        while some := list(islice(events, 10_000)):
            await producer.publish(*some)
    return producer.position


async def caught_up(url, position):
    async with Client(url, patience=3600) as client:
        await client.page(POOLS, limit=1, min_position=position)
