"""Times every command, route and call of the Python client, on a tiny log and on a large one."""

import asyncio
import time
from collections import defaultdict
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import aiohttp
import click
from tabulate import tabulate

from resledger.api import Client
from resledger.projections import JOBS, POOLS, RUNS, USAGE
from resledger.projections.tables.catalog import SERVED, TABLES
from resledger.schemas import JobStarted, Round, now
from resledger.schemas.times import HOUR, duration, rfc3339
from resledger.streams import Producer
from resledger.streams.log.address import parse_address
from resledger.streams.replay.reader import open_source

from rig import caught_up, fill, seconds_for, worker

SNAPSHOT = Path(__file__).parent.parent / "tests" / "slurm" / "suspend"
QUESTIONS = "audit", "usage", "utilization", "efficiency", "runs", "statuses", "changes"
FIRST_START = 1_780_000_000
FIT = "--account", "ml", "--partition", "batch", "--need", "cpu=8"


def sacct_rows(workers, random):
    """50 ended jobs for each worker, in the manual's columns. A tenth ran on several nodes."""
    yield "JobIDRaw|JobID|Account|User|Partition|QOS|State|Start|End|Elapsed|NodeList|AllocTRES"
    for job in range(1, workers * 50 + 1):
        start, seconds = FIRST_START + job * 25, random.randint(9, 10**5)
        times = (time.strftime("%FT%T", time.localtime(at)) for at in (start, start + seconds))
        first, (count,) = random.randrange(workers), random.choices([1, 2, 4, 16], [90, 5, 4, 1])
        nodes = f"c[{first}-{first + count - 1}]" if count > 1 else f"c{first}"
        cpus, user = count << random.randrange(6), random.randrange(400)
        tres = f"billing={cpus},cpu={cpus},mem={cpus * random.choice([1000, 4096])}M,node={count}"
        labels = f"a{user // 10}|u{user}|batch|normal|COMPLETED"
        yield "|".join([f"{job}|{job}", labels, *times, duration(seconds), nodes, tres])


def write_dumps(folder, workers, seed):
    """Accounting, and 4 running jobs for each worker as scontrol prints them."""
    (folder / "sacct.txt").write_text("\n".join(sacct_rows(workers, Random(seed))))
    node = (SNAPSHOT / "1-running.nodes.txt").read_text().splitlines(keepends=True)[0]
    job = (SNAPSHOT / "1-running.jobs.txt").read_text().splitlines(keepends=True)[-1]
    (folder / "nodes.txt").write_text(
        "".join(node.replace("cpu1", f"c{n}") for n in range(workers))
    )
    jobs = (
        job.replace("cpu1", f"c{n // 4}")
        .replace("JobId=15", f"JobId={n + 1}")
        .replace("IDs=0-1", f"IDs={n % 4 * 2}-{n % 4 * 2 + 1}")
        for n in range(workers * 4)
    )
    (folder / "jobs.txt").write_text("".join(jobs))


async def write_cache_dump(folder, workers):
    """kube-scheduler's, with 30 pods on each node, and a log that has those pods."""
    at, entries, starts = now() - HOUR, [], []
    size = "{MilliCPU:30000 Memory:0 EphemeralStorage:0 AllowedPodNumber:0 ScalarResources:map[]}"
    for node in range(workers):
        pods = [f"{node}-{n}" for n in range(30)]
        starts += [JobStarted(at - HOUR, f"k{node}", pod, {"cpu": 1, "pods": 1}) for pod in pods]
        entries += [
            f"Node name: k{node}\nRequested Resources: {size}\nAllocatable Resources:{size}",
            "Scheduled Pods(number: 30):",
            *(f"name: p{pod}, namespace: lab, uid: {pod}, phase: Running," for pod in pods),
        ]
    opening = f"{rfc3339(at)} Dump of cached NodeInfo"
    (folder / "scheduler.log").write_text("\n".join([opening, *entries]))
    await fill(folder / "k.db", [*starts, Round(now(), 1)])


def commands(workers, minutes, node, seed):
    """In order: those after `catch-up` have checkpoints and history to go by."""
    shape = "--workers", workers, "--minutes", minutes, "--seed", seed
    questions = [(one,) for one in QUESTIONS] + [("explain", node), ("figures", node)]
    yield "simulate", ("--to", "a.jsonl", *shape, "--fault", "missed-release", "--fault-rate", 1e-3)
    yield "publish JSON Lines", ("--from", "a.jsonl", "--to", "a.db")
    yield "publish as JSON Lines", ("--from", "a.db", "--to", "b.jsonl")
    yield "publish as Avro", ("--from", "a.db", "--to", "b.avro")
    yield "publish Avro", ("--from", "b.avro", "--to", "b.db")
    yield "import of sacct", ("sacct", "sacct.txt", "--to", "sacct.db")
    yield "import of slurm", ("slurm", "--nodes", "nodes.txt", "--jobs", "jobs.txt", "--to", "s.db")
    yield "import of kubernetes", ("kubernetes", "scheduler.log", "--to", "k.db")
    yield "audit of a file", ("--from", "a.jsonl")
    for name, *rest in [("pools",), ("jobs",), *questions]:
        yield f"{name} by a replay", (*rest, "--from", "a.db")
    yield "catch-up", ("--from", "a.db")
    for name, *rest in [*((one,) for one in TABLES), ("rejected",), ("fit", *FIT), *questions]:
        yield name, (*rest, "--from", "a.db")
    for form in "csv", "json", "parquet":
        yield f"jobs as {form}", ("--from", "a.db", "--format", form)
    yield "sql", ("--from", "a.db", "SELECT account, count(*) FROM runs GROUP BY ALL")
    yield "verify", ("--from", "a.db", "--local")
    yield "archive", ("--from", "b.db", "--to", "archive", "--before", "2026-01-02T00:00:00Z")
    yield "pools through an archive", ("--from", "b.db")
    yield "reset", ("--from", "b.db")


def routes(node):
    yield from (f"/v1/tables/{name}" for name in (*SERVED, f"pools/{node}"))
    yield from (f"/v1/{name}" for name in (*QUESTIONS, "episodes", "clock", "names?by=job"))
    yield from (f"/v1/{name}?worker={node}" for name in ("explain", "figures"))
    yield from ("/v1/fit?account=ml&partition=batch&need=cpu=8", "/metrics")


async def seconds_of(call):
    began = time.monotonic()
    await call
    return time.monotonic() - began


async def read(session, route):
    async with session.get(route, raise_for_status=True) as response:
        await response.read()


async def measure(folder, workers, minutes, seed):
    node = f"n{1:0{len(str(workers))}}"
    write_dumps(folder, workers, seed)
    await write_cache_dump(folder, workers)
    for name, arguments in commands(workers, minutes, node, seed):
        yield name, seconds_for(name.split()[0], *arguments, cwd=folder)
    with worker(folder / "a.db") as (_, url):
        await caught_up(url, None)
        async with aiohttp.ClientSession(url) as session, Client(url) as client:
            await client.ask(USAGE)  # The first question loads DuckDB.
            for route in routes(node):
                name = route.replace(node, "KEY").partition("?")[0]
                yield name, await seconds_of(read(session, route))
            for table in POOLS, JOBS:
                yield f"Client.rows({table.name})", await seconds_of(client.rows(table))
            for question in USAGE, RUNS:
                yield f"Client.ask({question.name})", await seconds_of(client.ask(question))
    async with open_source(parse_address(str(folder / "a.jsonl"))) as source:
        events = [event for _, event in source.numbered()]
    async with Producer(folder / "c.db") as producer:
        yield "Producer.publish", await seconds_of(producer.publish(*events))
    click.echo(f"{workers:,} workers: {len(events):,} events", err=True)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--workers", "sizes", multiple=True, default=[2, 2000], help="Of each log.")
@click.option("--minutes", default=5)
@click.option("--seed", default=0)
def main(sizes, minutes, seed):
    async def run():
        for workers in sizes:
            with TemporaryDirectory() as scratch:
                async for name, seconds in measure(Path(scratch), workers, minutes, seed):
                    times[name].append(seconds)

    times = defaultdict(list)
    asyncio.run(run())
    rows = [[name, *seconds] for name, seconds in times.items()]
    print(tabulate(rows, ["Seconds, by workers", *sizes], "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
