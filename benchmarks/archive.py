"""What an archive saves, and what it costs to write and to read through."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from tabulate import tabulate

from resledger.schemas import avro
from resledger.streams.log.address import parse_log
from resledger.streams.log.open import open_log
from resledger.streams.simulation import cluster
from resledger.streams.simulation.faulty_scheduler import DeltaScheduler

from rig import RESLEDGER, fill

NEVER = 10**9


def workloads(workers, minutes, seed):
    shape = cluster.Workload(workers, minutes * 6, tick_every=3)
    scheduler = DeltaScheduler(lambda *_: False)
    yield "simulate", scheduler.report_on(cluster.simulate(shape, seed), cluster.STEP)
    yield "no reports", cluster.simulate(shape, seed)
    yield "a tick every 10 s", cluster.simulate(cluster.Workload(workers, minutes * 6), seed)
    shape = cluster.Workload(
        workers, minutes * 6, job_steps=3, tick_every=NEVER, resync_every=NEVER
    )
    yield "starts and finishes", cluster.simulate(shape, seed)


def append_as_they_happen(log):
    """A bulk load gives thousands of records one append time, which would compress too well."""
    with closing(sqlite3.connect(log)) as db, db:
        db.create_function("date_of", 1, lambda value: avro.decode(value).at)
        db.execute("UPDATE events SET appended_ms = date_of(value) / 1000 + offset / 8 % 5")


def cost_of(*arguments):
    """CPU seconds, peak MiB and the output."""
    with subprocess.Popen(map(str, [*RESLEDGER, *arguments]), stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"resledger {arguments[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output


async def seconds_to_read(log):
    async with open_log(parse_log(log)) as opened:
        began, ends = time.process_time(), await opened.ends()
        async for _ in opened.read({0: 0}, ends):
            pass
    return time.process_time() - began


def measure(events, folder):
    plain, log, place = folder / "plain.db", folder / "ledger.db", folder / "archive"
    count = asyncio.run(fill(plain, events))[0]
    append_as_they_happen(plain)
    shutil.copy(plain, log)
    seconds, peak, _ = cost_of("archive", "--from", log, "--to", place, "--before", 4 * NEVER)
    size, archived = plain.stat().st_size, sum(f.stat().st_size for f in place.rglob("*.parquet"))
    replays = [cost_of("counts", "--from", one) for one in (plain, log)]
    if replays[0][2] != replays[1][2]:
        raise click.ClickException("the answers differ")
    reads = [asyncio.run(seconds_to_read(one)) for one in (plain, log)]
    return {
        "events": f"{count:,}",
        "log, bytes an event": f"{size / count:.1f}",
        "archive, bytes an event": f"{archived / count:.1f}",
        "archive / log (target 0.2)": f"{archived / size:.3f}",
        "log afterwards, KiB": log.stat().st_size >> 10,
        "archiving, CPU s": f"{seconds:.1f}",
        "archiving, peak MiB": f"{peak:.0f}",
        "reading the log | the archive, CPU s": " | ".join(f"{one:.2f}" for one in reads),
        "replaying them, CPU s": " | ".join(f"{one[0]:.1f}" for one in replays),
        "replaying them, peak MiB": " | ".join(f"{one[1]:.0f}" for one in replays),
    }


@click.command(context_settings={"show_default": True})
@click.option("--workers", default=1000)
@click.option("--minutes", default=15)
@click.option("--seed", default=0)
def main(workers, minutes, seed):
    """Archive the whole of an embedded log, for each of several workloads."""
    columns = {}
    for name, events in workloads(workers, minutes, seed):
        with TemporaryDirectory() as folder:
            columns[name] = measure(events, Path(folder))
    rows = [[row, *(column[row] for column in columns.values())] for row in columns["simulate"]]
    click.echo(tabulate(rows, ["", *columns], disable_numparse=True))


if __name__ == "__main__":
    main()
