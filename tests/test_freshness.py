"""When a source has died, each way of asking says so."""

import re
import time

import aiohttp

from resledger.api import Client
from resledger.projections import ROUNDS, audit_events
from resledger.streams import Producer

from support import ask, event, eventually, run


def reported(worker, last):
    return [event("pool_reported", last - ago, worker, in_use={"cpu": 0}) for ago in (60, 30, 0)]


async def test_our_own_rounds_are_no_sign_of_life_and_one_dead_source_shows(embedded_log, workers):
    log, began = embedded_log, int(time.time())
    url = workers.start(log, "--round-every", 0.2).url
    async with Producer(log) as producer, Client(url) as client, aiohttp.ClientSession() as session:
        position = await producer.publish(
            event("partition_defined", 1, partition="slurm", workers=["s1", "down"]),
            event("partition_defined", 1, partition="k8s", workers=["k1", "k2"]),
            *reported("s1", began - 94),
            *reported("s2", began - 124),
            *reported("k1", began - 1000),
            *reported("k2", began - 990),
            # Nothing is expected of these two.
            *reported("down", began - 2000),
            event("worker_status", began - 2000, "down", status="UNAVAIL"),
            event("worker_declared", began - 2000, "idle", capacity={"cpu": 1}),
        )
        await eventually(lambda: client.rows(ROUNDS, min_position=position))
        beat, audit = await client.clock(), await client.audit()
        async with session.get(url + "/readyz") as response:
            assert response.status == 200
            age = re.fullmatch(r"ready\n.* is (\d+) s old: .*\n", await response.text())
        assert 94 <= int(age[1]) <= 94 + time.time() - began
        assert (await client.audit(worker="k1")).latest_event_at.timestamp() == began - 1000
    assert beat.latest_event_at.timestamp() == audit.latest_event_at.timestamp() == began - 94
    assert beat.silent_workers == 2
    assert {name: at.timestamp() for name, at in beat.silent_partitions.items()} == {
        "k8s": began - 990
    }
    assert [one.worker for one in audit.silent] == ["k1", "k2"]
    done = run("audit", "--from", url)
    assert "k[1-2], whose events have stopped" in done.stdout
    assert int(re.search(r"The newest event is (\d+) s old", done.stderr)[1]) >= 94
    assert ask("audit", log) == ask("audit", url) == ask("audit", log, "--at", began)


def test_one_fast_clock_makes_no_other_worker_silent():
    events = *reported("n1", 100), *reported("n2", 100), *reported("fast", 3000)
    assert audit_events(events).silent == []
