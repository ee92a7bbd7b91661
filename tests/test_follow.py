import asyncio
import json
import socket
import subprocess

import psutil
import pytest

from resledger.api import Client
from resledger.projections import JOBS, POOLS, Ledger
from resledger.schemas import LedgerError
from resledger.streams import Producer
from resledger.streams.simulation.cluster import Workload, simulate

from support import RESLEDGER, event, eventually


async def test_rows_and_then_changes_add_up_to_the_table_even_across_a_takeover(log, workers):
    events = list(simulate(Workload(workers=30, steps=60, job_steps=5), seed=1))
    service, table = workers.service(log), {}

    async def follow():
        async with Client(service[0].url) as client:
            async for update in client.follow(JOBS, account="bio"):
                table.update({JOBS.key_of(row): row for row in update.rows})
                for key in update.deleted:
                    del table[key]

    async def equals(count):
        assert not following.done(), following.result()
        return (
            [table[key] for key in sorted(table)]
            == Ledger().fold(events[:count]).rows(JOBS, account="bio")
            != []
        )

    async with Producer(log) as producer:
        await producer.publish(*events[:1000])
        following = asyncio.create_task(follow())
        await eventually(lambda: equals(1000))
        for other in service[1:]:
            other.kill()
        for start in range(1000, len(events), 300):
            await producer.publish(*events[start : start + 300])
            await asyncio.sleep(0.1)
    await eventually(lambda: equals(len(events)))
    await asyncio.to_thread(service[0].stop)
    with pytest.raises(LedgerError, match=service[0].url):
        await following


async def test_watch(embedded_log, workers):
    command = [
        *RESLEDGER,
        "pools",
        "--from",
        workers.start(embedded_log).url,
        "--watch",
        "--format",
        "json",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["rows"] == []
            async with Producer(embedded_log) as producer:
                await producer.publish(event("worker_status", 1, status="CLOSED"))
                assert json.loads(watcher.stdout.readline())["rows"][0]["status"] == "CLOSED"
                await producer.publish(event("worker_status", 2, status="REMOVED"))
                assert json.loads(watcher.stdout.readline())["deleted"] == [["n1"]]
        finally:
            watcher.kill()


async def test_a_reader_that_never_reads_holds_no_more_as_the_table_changes(embedded_log, workers):
    worker, long_name = workers.start(embedded_log, "--checkpoint-every", 3600), "x" * 500
    memory = psutil.Process(worker.process.pid).memory_info
    async with Producer(embedded_log) as producer, Client(worker.url) as client:

        async def change_everything(rounds):
            for size in rounds:  # Each makes 4 MB of new rows.
                job = {"job": "a", "reserved": {f"{long_name}{n}": size for n in range(4)}}
                kind = "job_resized" if size else "job_started"
                await producer.publish(*(event(kind, 1, f"n{n}", **job) for n in range(1000)))
                await client.page(POOLS, limit=1, min_position=producer.position)
                await asyncio.sleep(0.3)
            return memory().rss

        with socket.create_connection(("127.0.0.1", worker.port)) as idle:
            idle.sendall(b"GET /v1/follow/pools HTTP/1.1\r\nHost: localhost\r\n\r\n")
            settled = await change_everything(range(8))
            assert await change_everything(range(8, 28)) - settled < 30 << 20
            assert b"event: row" in idle.recv(4096, socket.MSG_WAITALL)
            worker.stop()
