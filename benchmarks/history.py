"""Times history against bare DuckDB and against a replay, and measures what keeping it costs.

The last part of a year is simulated, published and folded. The rest of the year is copies of the
files that this gives, moved back in time, with other job ids.
"""

import asyncio
import shutil
import statistics
import time
from pathlib import Path
from random import Random
from unittest.mock import patch

import click
import duckdb
import psutil
from msgspec.structs import replace

from resledger.api import Client
from resledger.projections import EFFICIENCY, FIGURES, RUNS, USAGE, UTILIZATION
from resledger.projections.history.schema import HISTORY_TABLES
from resledger.schemas.times import HOUR, SECOND, as_datetime
from resledger.streams.history.engine import session
from resledger.streams.history.folder import Folder, history_root
from resledger.streams.log.address import parse_log
from resledger.streams.log.open import open_storage
from resledger.streams.simulation import cluster
from resledger.streams.simulation.cluster import DEFAULT_START, Workload, simulate
from resledger.streams.simulation.faulty_scheduler import DeltaScheduler
from resledger.streams.util.process import tune_gc
from resledger.streams.worker.catch_up import catch_up
from resledger.streams.worker.owned_shard import OwnedShard

from rig import CALM, fill, mebibytes, seconds_for, worker

DAY = 24 * HOUR
STEP = 420 * SECOND  # Between a node's reports.
STEPS = 75_200  # A year.
END = DEFAULT_START
MONTH = END - 33 * DAY, END - 3 * DAY
WEEK = END - 17 * DAY, END - 10 * DAY


def traffic(nodes, steps, seed):
    chance = Random(seed).random
    scheduler = DeltaScheduler(lambda cause, _: cause == "missed-release" and chance() < 0.0005)
    shape = Workload(nodes, steps, job_steps=58, tick_every=16, burst_chance=0, rejoin_chance=2e-4)
    with patch.object(cluster, "STEP", STEP):
        yield from scheduler.report_on(simulate(shape, seed, END - steps * STEP), STEP)


def copy_back(log, steps, copies):
    folder = Folder(parse_log(log), 0, None)
    head = folder.read_head()
    for copy in copies:
        back, offsets = copy * steps * STEP, copy * head.offset
        for file in [one for one in head.files if one.start >= 0]:
            table = HISTORY_TABLES[file.table]
            times = [name for name, kind in table.columns.items() if kind == "time"]
            moved = [f"{name} - to_microseconds({back}) AS {name}" for name in times]
            if table.name == "verdicts":
                dates = ", ".join(
                    f"{name} := ((detail->>'{name}')::TIMESTAMP - to_microseconds({back})) || 'Z'"
                    for name in ("first_seen", "last_seen", "resolved_at")
                )
                moved.append(
                    f"json_merge_patch(detail, to_json(struct_pack({dates})))::VARCHAR AS detail"
                )
            if "job" in table.columns:
                moved.append(f"(job::BIGINT + {copy * 10**7})::VARCHAR AS job")
            new = replace(
                file,
                start=file.start - offsets,
                end=file.end - offsets,
                earliest=file.earliest - back,
                latest=file.latest - back,
            )
            with session() as database:
                rows = database.files([folder.path(file)])
                database.write(f"SELECT * REPLACE ({', '.join(moved)}) {rows}", folder.draft(new))
            head.files.append(folder.measured(new))
    head.files.sort(key=lambda one: one.start)
    folder.commit(head)


def bare_sql(root, node):
    """The plainest SQL for each answer's main figures, from the folder alone."""
    since, until = (f"make_timestamp({at})" for at in MONTH)
    month = f"started_at < {until} AND ended_at > {since}"
    runs = f"""SELECT *, greatest(started_at, {since}) AS a, least(ended_at, {until}) AS b
        FROM '{root}/runs/*.parquet' WHERE {month}"""
    reserved = f"""SELECT account, resource, sum(weight * reserved * (epoch_us(b) - epoch_us(a)))
        FROM ({runs}) GROUP BY ALL"""
    first, last = (f"make_timestamp({at})" for at in WEEK)
    reports = f"""SELECT resource, epoch_us(reported_at) // {7 * DAY // 1000},
            min(ledger), max(ledger), min(reported), max(reported)
        FROM '{root}/reports/*.parquet'
        WHERE worker = '{node}' AND reported_at BETWEEN {first} AND {last} GROUP BY ALL"""
    return {
        "reserved alone": reserved,
        "a month's usage": f"""{reserved} UNION ALL
            SELECT account, resource, sum(weight * amount
                * (epoch_us(least(b, o.ended_at)) - epoch_us(greatest(a, o.started_at))))
            FROM ({runs}) JOIN (FROM '{root}/overage/*.parquet' WHERE {month}) o
                USING (worker, job, resource)
            WHERE run_started_at >= exceeded_in AND o.started_at < b AND a < o.ended_at
            GROUP BY ALL""",
        "a month's audit": f"""SELECT count(*)::VARCHAR FROM '{root}/reports/*.parquet'
            WHERE is_first AND reported_at BETWEEN {since} AND {until}
            UNION ALL SELECT detail FROM '{root}/verdicts/*.parquet'
            WHERE verdict = 'episode' AND first_seen <= {until} AND matters_until >= {since}""",
        "a worker's week of reports": reports,
        "a worker's week": f"""{reports} UNION ALL
            SELECT resource, epoch_us(t) // {7 * DAY // 1000}, min(level), max(level), NULL, NULL
            FROM (SELECT *, sum(step) OVER (PARTITION BY resource ORDER BY t) AS level FROM (
                SELECT resource, unnest([started_at, ended_at]) AS t,
                    unnest([weight * reserved, -weight * reserved]) AS step
                FROM '{root}/runs/*.parquet'
                WHERE worker = '{node}' AND started_at < {last} AND ended_at > {first}
            )) GROUP BY ALL""",
    }


def period(span):
    return {"since": as_datetime(span[0]), "until": as_datetime(span[1])}


async def milliseconds(*contenders, runs=7):
    """The median of each, taken in turns after a first run that is left out."""
    times = [[] for _ in contenders]
    for _ in range(runs + 1):
        for contender, some in zip(contenders, times):
            began = time.monotonic()
            await contender()
            some.append(1000 * (time.monotonic() - began))
    return [statistics.median(some[1:]) for some in times]


async def over_http(log, nodes, whole_year):
    node, bare = f"n{nodes // 2:0{len(str(nodes))}}", duckdb.connect()
    sql = bare_sql(history_root(parse_log(log)), node)
    with worker(log) as (process, url):
        async with Client(url) as client:
            ours = {
                "a month's usage": lambda: client.ask(USAGE, **period(MONTH)),
                "reserved alone": lambda: client.ask(USAGE, **period(MONTH)),
                "a month's audit": lambda: client.audit(**period(MONTH)),
                "a worker's week of reports": lambda: client.ask(
                    FIGURES, worker=node, basis="charged", **period(WEEK)
                ),
                "a worker's week": lambda: client.ask(FIGURES, worker=node, **period(WEEK)),
            }
            for name, ask in ours.items():

                async def ask_bare(name=name):
                    bare.execute(sql[name]).fetchall()

                served, plain = await milliseconds(ask, ask_bare)
                click.echo(f"  {name}: {served:.0f} ms, bare {plain:.0f} ms")
            whole = {
                "usage by account": lambda: client.ask(USAGE),
                "usage by user and day": lambda: client.ask(USAGE, by="user", bucket="day"),
                "utilization by month": lambda: client.ask(UTILIZATION, bucket="month"),
                "the 100 least efficient jobs": lambda: client.ask(EFFICIENCY, by="job", top=100),
                "a job's runs": lambda: client.ask(RUNS, job="5000"),
                "a worker's figures": lambda: client.ask(FIGURES, worker=node),
            }
            cpu = psutil.Process(process.pid).cpu_times
            for name, ask in whole.items() if whole_year else ():
                began, before = time.monotonic(), sum(cpu()[:2])
                rows = len(await ask())
                took, spent = time.monotonic() - began, sum(cpu()[:2]) - before
                click.echo(f"  all of it, {name}: {rows:,} rows in {took:.1f} s, CPU {spent:.1f} s")
            click.echo(f"  the worker's peak memory: {mebibytes(process):.0f} MiB")


@click.group()
def main():
    """Each command works in a folder, which it makes."""


@main.command()
@click.argument("folder", type=Path)
@click.option("--nodes", default=1000)
@click.option("--seed", default=1)
@click.option("--parts", default=1, help="Fold only one part in so many of a tenth of the year.")
def queries(folder, nodes, seed, parts):
    """A log that is in the folder from an earlier run is used again."""
    folder.mkdir(exist_ok=True)
    log, kept = folder / "ledger.db", folder / "tenth"
    root = history_root(parse_log(log))
    steps = STEPS // 10 // parts
    if not log.exists():
        click.echo(f"Published up to {asyncio.run(fill(log, traffic(nodes, steps, seed)))}")
    if not kept.exists():
        click.echo(f"usage by a replay: {seconds_for('usage', '--from', log):.1f} s")
        click.echo(f"catch-up: {seconds_for('catch-up', '--from', log):.1f} s")
        shutil.copytree(root, kept, ignore=shutil.ignore_patterns(".retired"))
    shutil.rmtree(root)
    shutil.copytree(kept, root)
    took = statistics.median(seconds_for("usage", "--from", log) for _ in range(3))
    click.echo(f"usage from history: {took:.2f} s")
    for name, copies in (
        ("A tenth of a year", range(1, parts)),
        ("A year", range(parts, 10 * parts)),
    ):
        copy_back(log, steps, copies)
        ((runs,),) = duckdb.sql(
            f"SELECT count(*) FROM '{root}/runs/*.parquet' WHERE resource = 'cpu'"
        ).fetchall()
        size = sum(path.stat().st_size for path in root.glob("[a-z]*/*.parquet"))
        click.echo(f"{name}: {runs:,} stretches of runs, {size / 1e6:,.0f} MB")
        asyncio.run(over_http(log, nodes, name == "A year"))


@main.command()
@click.argument("folder", type=Path)
@click.option("--seed", default=1)
def cost(folder, seed):
    """The CPU time of a catch-up from offset 0, with history and without."""
    folder.mkdir(exist_ok=True)
    tune_gc()  # As the commands do.
    workloads = {
        "one sample a tick": simulate(Workload(2000, 100, 1, **CALM), seed),
        "32 samples a tick": simulate(Workload(2000, 30, 32, **CALM), seed),
        "bursts": simulate(Workload(500, 40, burst_chance=0.5), seed),
        "reports": traffic(100, 1000, seed),
    }

    async def fold(log):
        seconds_for("reset", "--from", log)
        async with open_storage(parse_log(log), write=True) as storage:
            began = time.process_time()
            await catch_up(storage, await storage.log.ends(), None)
            return time.process_time() - began

    for name, events in workloads.items():
        if not (log := folder / f"{name}.db").exists():
            asyncio.run(fill(log, events))
        pairs = []
        for _ in range(3):
            with patch.object(OwnedShard, "open_history", lambda *_: None):
                without = asyncio.run(fold(log))
            pairs.append((without, asyncio.run(fold(log))))
        without, with_history = map(statistics.median, zip(*pairs))
        more = with_history / without - 1
        click.echo(f"{name}: {without:.2f} s without, {with_history:.2f} s with, {more:.0%} more")


if __name__ == "__main__":
    main()
