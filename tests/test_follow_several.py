"""One connection that follows several queries, and what makes that cheap."""

import asyncio
import json
import signal
import socket
import sys
from collections import defaultdict
from contextlib import asynccontextmanager
from random import Random
from types import SimpleNamespace

import aiohttp
import pytest

from resledger.api import Client
from resledger.projections import FINDINGS, JOBS, POOLS, Ledger
from resledger.projections.drift.detector import KEPT_EPISODES
from resledger.projections.tables.catalog import DRIFT, TABLES
from resledger.schemas.rows import encode_json
from resledger.streams import Producer
from resledger.streams.simulation.cluster import Workload, simulate

from strategies import random_event
from support import ROOT, event, eventually


@asynccontextmanager
async def following(url, **queries):
    """Gives each query's rows as of its last position, and the last heartbeat."""
    seen = SimpleNamespace(rows=defaultdict(dict), waiting={}, beat={})

    async def read(response):
        tables = defaultdict(dict)
        async for line in response.content:
            field, _, value = line.decode().rstrip("\n").partition(": ")
            if field == "event":
                kind = value
            elif field != "data":
                continue
            elif kind == "heartbeat":
                seen.beat = json.loads(value)
            elif kind == "query":
                name = json.loads(value)
            elif kind == "row":
                row, key = json.loads(value), TABLES[queries[name].partition("?")[0]].key
                tables[name][tuple(row[part] or "" for part in key)] = row
            elif kind == "deleted":
                del tables[name][tuple(part or "" for part in json.loads(value))]
            else:
                seen.waiting[name] = kind == "waiting"
                seen.rows[name] = unordered(tables[name].values())

    async with (
        aiohttp.ClientSession() as session,
        session.get(f"{url}/v1/follow", params=queries) as response,
        asyncio.TaskGroup() as group,
    ):
        assert response.status == 200
        reading = group.create_task(read(response))
        yield seen
        reading.cancel()


def unordered(rows):
    return sorted(json.dumps(row) for row in json.loads(encode_json(list(rows))))


async def comes_to(seen, state):
    async def has():
        return seen.beat.get("state") == state

    await eventually(has)


async def test_every_table_stays_right_also_when_a_stream_worker_hangs(log, workers):
    workload = Workload(workers=12, steps=40, job_steps=5)
    events = list(simulate(workload, seed=1))
    names, last = sorted({one.worker for one in events if hasattr(one, "worker")}), events[-1].at
    events += [
        *(event("pool_reported", at, "leaky", in_use={"cpu": 1}) for at in (1, 40, 80)),
        *(event("worker_status", last / 1e6, name, status="REMOVED") for name in names[:4]),
        event("round", last / 1e6 + 4000, round=1),
    ]
    service = workers.service(log)
    queries = {name: name for name in TABLES} | {
        "same": "pools",
        "some": f"jobs?account=bio&account=ml&hosts={names[5]},{names[6]}",
        "one": f"pools?worker={names[0]}",
    }
    filtered = {
        "same": (POOLS, {}),
        "some": (JOBS, {"account": ["bio", "ml"], "worker": names[5:7]}),
        "one": (POOLS, {"worker": names[0]}),
    }
    asked = {name: (table, {}) for name, table in TABLES.items()} | filtered
    ledger = Ledger(12 if service[1:] else 1)
    async with following(service[0].url, **queries) as seen, Producer(log) as producer:

        async def publish(some):
            await producer.publish(*some)
            ledger.fold(some)
            wanted = {n: unordered(ledger.rows(of, **where)) for n, (of, where) in asked.items()}

            async def is_right():
                return seen.rows == wanted and not any(seen.waiting.values())

            await eventually(is_right)

        await publish(events[:300])
        await publish(events[300:600])
        await comes_to(seen, "live")
        for other in service[1:]:
            other.process.send_signal(signal.SIGSTOP)
            await comes_to(seen, "unavailable")
            assert seen.beat["reason"]
            other.kill()
        await publish(events[600:-5])
        await publish(events[-5:-1])
        await publish(events[-1:])
        await comes_to(seen, "live")
        assert len(seen.rows["removed"]) == 4


async def test_the_heartbeat_tells_of_a_fold_that_is_behind(embedded_log, workers):
    program = [sys.executable, ROOT / "tests" / "faulty_worker.py"]
    url = workers.start(embedded_log, program=program).url
    async with following(url) as seen, Producer(embedded_log) as producer:
        await comes_to(seen, "live")
        await producer.publish(event("job_finished", 1, "slow", job="a"))
        await comes_to(seen, "behind")
        assert seen.beat["unfolded_records"] == 1
    async with aiohttp.ClientSession() as session:
        many = {str(number): "pools" for number in range(17)}
        for queries in {"a": "nothing"}, {"a": "jobs?colour=red"}, [("a", "jobs")] * 2, many:
            async with session.get(f"{url}/v1/follow", params=queries) as response:
                assert response.status == 400


async def test_a_reader_that_falls_behind_is_told_only_what_it_needs(embedded_log, workers):
    worker, size = workers.start(embedded_log), {"x" * 500 + str(n): 1 for n in range(8)}

    def jobs(kind, *numbers):
        fields = {"reserved": size} if kind == "job_started" else {}
        return [event(kind, 1 + (not fields), job=str(number), **fields) for number in numbers]

    async with Producer(embedded_log) as producer, Client(worker.url) as client:
        await producer.publish(*jobs("job_started", *range(1500)))  # More than a socket holds.
        quick = client.follow(JOBS, min_position=producer.position)
        await anext(quick)
        with socket.create_connection(("127.0.0.1", worker.port), 60) as slow:
            slow.sendall(b"GET /v1/follow/jobs HTTP/1.0\r\nHost: localhost\r\n\r\n")
            lines = slow.makefile("rb")
            while lines.readline() != b"event: row\n":
                pass
            for change in (
                jobs("job_started", 2000, 2001),
                jobs("job_finished", 2000, 0),
                jobs("job_started", 2002),
            ):
                await producer.publish(*change)
                await anext(quick)
            while lines.readline() != b"event: position\n":
                pass
            told = []
            while (line := lines.readline()) != b"event: position\n":
                if line in (b"event: row\n", b"event: deleted\n"):
                    data = json.loads(lines.readline().removeprefix(b"data: "))
                    told.append(data["job"] if line == b"event: row\n" else data)
        await quick.aclose()
    assert sorted(told, key=str) == ["2001", "2002", ["n1", "0"]]


def changed_workers(before, after):
    return {json.loads(row)["worker"] for row in set(before) ^ set(after)}


@pytest.mark.parametrize("seed", range(4))
def test_a_shard_names_every_worker_whose_rows_changed(seed):
    random, ledger, events = Random(seed), Ledger(), []
    shard, tables = ledger.shards[0], [one for one in TABLES.values() if one.is_by_worker]
    for step in range(40):
        before, offset = [unordered(ledger.rows(table)) for table in tables], shard.offset
        some = [random_event(random, ["n1", "n2", "n3"], 6, 2 * step + n) for n in range(2)]
        ledger.fold(some)
        events += some
        named = shard.changed_since(offset)
        for table, rows in zip(tables, before):
            assert changed_workers(rows, unordered(ledger.rows(table))) <= named
        assert ledger.rows(FINDINGS) == Ledger().fold(events).rows(FINDINGS)
    assert shard.changed_since(shard.offset) == set()


def test_it_names_no_other_and_names_the_one_whose_episode_is_dropped():
    def episode(worker):
        figures = enumerate([0, 1, 1, 0])
        return [event("pool_reported", 100 * n, worker, in_use={"cpu": cpu}) for n, cpu in figures]

    ledger = Ledger().fold(one for n in range(KEPT_EPISODES) for one in episode(f"n{n}"))
    offset = ledger.shards[0].offset
    assert not ledger.fold(episode("last")).rows(DRIFT, worker="n0")
    assert ledger.shards[0].changed_since(offset) == {"n0", "last"}
