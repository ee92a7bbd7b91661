"""The Dask plugin, on a real scheduler and workers. They listen on loopback, with no dashboard."""

import asyncio
import inspect
import json
import re
import time
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random

import dask
import pytest
from distributed import Client, Scheduler, Worker, wait

from resledger.projections import COUNTS, FINDINGS, POOLS, Ledger, assert_no_drift, audit_events
from resledger.projections.drift.faults import group
from resledger.schemas import from_json, now
from resledger.streams.bridges.dask import LedgerPlugin

from support import ROOT, eventually, run

RESYNC_SECONDS = 0.2
LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


@asynccontextmanager
async def cluster(tmp_path, stealing):
    """A scheduler, its client, and a function that adds a worker with two GPUs."""
    settings = {
        "distributed.scheduler.work-stealing": stealing,
        "distributed.scheduler.work-stealing-interval": "100ms",
        "temporary-directory": str(tmp_path),
    }
    with dask.config.set(settings):
        async with AsyncExitStack() as exits:
            scheduler = await exits.enter_async_context(Scheduler(port=0, **LOOPBACK))
            client = await exits.enter_async_context(Client(scheduler.address, asynchronous=True))

            async def add(name):
                options = {"name": name, "nthreads": 2, "resources": {"GPU": 2}, **LOOPBACK}
                return await exits.enter_async_context(Worker(scheduler.address, **options))

            yield scheduler, client, add


def submit(client, sizes, count=60):
    random = Random(1)
    return [
        client.submit(
            time.sleep,
            random.choice([0.05, 0.1, 0.3]),
            key=f"task-{number}",
            resources={"GPU": random.choice(sizes)},
        )
        for number in range(count)
    ]


async def settle(scheduler, client, futures):
    """Wait for the tasks, and forget them, or Dask would compute them again as workers close."""
    await wait(futures)
    await client.cancel(futures)
    await eventually(lambda: asyncio.sleep(0, not scheduler.tasks))
    await asyncio.sleep(3 * RESYNC_SECONDS)


def exported(log):
    return [
        json.loads(line) for line in run("publish", "--from", log, "--to", "-").stdout.splitlines()
    ]


@pytest.mark.parametrize("sizes", [[1], [1, 0.5, 1 / 3]], ids=["whole", "fractions"])
async def test_stolen_tasks_are_shown_as_moved(tmp_path, sizes):
    log = tmp_path / "dask.db"
    async with cluster(tmp_path, stealing=True) as (scheduler, client, add):
        await client.register_plugin(LedgerPlugin(log, resync_seconds=RESYNC_SECONDS))
        await asyncio.gather(add("a"), add("b"))
        futures = submit(client, sizes)
        await asyncio.sleep(0.5)
        await add("c")
        await settle(scheduler, client, futures)
        names = {address: one.name for address, one in scheduler.workers.items()}
        left = {one.name: one.used_resources["GPU"] for one in scheduler.workers.values()}
        confirmed = [one for _, one in scheduler.get_events("stealing") if one[0] == "confirm"]
    steals = {(key, names[victim], names[thief]) for _, key, _, victim, thief, _ in confirmed}
    episodes = audit_events(exported(log)).episodes
    still_open = {one.worker for one in episodes if not one.resolved_at or one.worker_removed}
    assert still_open == {name for name, amount in left.items() if abs(amount) > 0.001}
    moves = [move for fault in group(episodes) for move in fault.moves().items()]
    shown = {(job, *route) for route, jobs in moves for job in jobs}
    for job, source, target in shown:  # A task may be stolen twice in a row.
        assert (job, source) in {one[:2] for one in steals}
        assert (job, target) in {one[::2] for one in steals}
    # A steal that brings a counter back to right is no step, which takes a thief that is robbed.
    both = {one[1] for one in steals} & {one[2] for one in steals}
    assert {one for one in steals if both.isdisjoint(one)} <= shown
    assert re.search(
        r"task-\d+.* moved from [ab] to c", run("audit", "--from", log, status=3).stdout
    )


async def test_with_no_stealing_there_is_no_episode(tmp_path):
    log = tmp_path / "dask.db"
    async with cluster(tmp_path, stealing=False) as (scheduler, client, add):
        doomed, _ = await asyncio.gather(add("a"), add("b"))
        futures = submit(client, [1, 0.1, 1 / 3])
        await wait(futures, return_when="FIRST_COMPLETED")
        for _ in range(2):  # Late, and twice.
            await client.register_plugin(LedgerPlugin(log, resync_seconds=RESYNC_SECONDS))
        await add("c")
        await client.cancel(futures[-5:])
        await doomed.close()
        await add("a")
        failing = client.submit(int, "x", key=("x" * 600, 1), resources={"GPU": 1})
        await settle(scheduler, client, [*futures[:-5], failing, client.submit(abs, 1)])
        closing_at = now()
    events = exported(log)
    audit = assert_no_drift(events, min_reports=80)
    assert (audit.episodes, audit.unconfirmed_runs, audit.timing) == ([], 0, [])
    ledger = Ledger().fold(one for one in map(from_json, events) if one.at < closing_at)
    pools = [(one.worker, one.kind, one.in_use) for one in ledger.rows(POOLS)]
    assert pools == [(name, "queue", {}) for name in "abc"]
    assert ledger.rows(FINDINGS) == ledger.rows(COUNTS) == []


def test_the_manual_shows_the_plugin_as_it_is():
    [shown] = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / "dask.md").read_text(), re.M | re.S)
    assert shown in inspect.getsource(inspect.getmodule(LedgerPlugin))
