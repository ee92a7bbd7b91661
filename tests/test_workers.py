"""What a stream worker promises, on both kinds of log."""

import asyncio
import socket
import sqlite3
from contextlib import closing

import pytest

from resledger.api import Client
from resledger.projections import COUNTS, POOLS, ROUNDS
from resledger.schemas import Round, Unavailable, avro, encode, now
from resledger.schemas.partitioning import partition_of
from resledger.schemas.position import TOPOLOGY
from resledger.schemas.times import HOUR
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.files import json_line
from resledger.streams.log.open import open_log, open_storage
from resledger.streams.simulation.cluster import Workload, simulate

from support import ask, event, eventually, output, run

EVENTS = list(simulate(Workload(workers=40, steps=90), seed=2))
THIRDS = [EVENTS[len(EVENTS) * n // 3 : len(EVENTS) * (n + 1) // 3] for n in range(3)]


async def assert_serves_a_replay(url, log, position):
    async with Client(url, patience=60) as client:
        assert await client.rows(POOLS, min_position=position) != []
    run("verify", "--from", log, "--service", url)


async def test_after_kill_9_it_restores_and_serves_what_a_replay_gives(log, workers):
    async with Producer(log, partitions=3) as producer:
        await producer.publish(*THIRDS[0])
        first = workers.start(log, "--checkpoint-every", 0.2)

        async def every_partition_is_saved():
            keys = await output(log, "checkpoints")
            saved = {int(key.split(b"/")[0]) for key in keys if key.endswith(b"manifest")}
            return saved == producer.position.keys() - {TOPOLOGY}

        await eventually(every_partition_is_saved)
        await producer.publish(*THIRDS[1])
        first.kill()
        await producer.publish(*THIRDS[2])
    second = workers.start(log, port=first.port)
    assert "is restored at offset" in second.output
    assert "from offset 0" not in second.output
    await assert_serves_a_replay(second.url, log, producer.position)


async def test_sigterm_saves_a_checkpoint_and_a_damaged_one_is_passed_over(log, workers):
    async with Producer(log, partitions=1) as producer:
        ends = []
        for events in THIRDS:
            worker = workers.start(log)
            ends.append((await producer.publish(*events))[0])
            async with Client(worker.url) as client:
                await client.rows(POOLS, min_position=producer.position)
            worker.stop()
    assert f"restored at offset {ends[1]}." in worker.output
    keys = sorted(await output(log, "checkpoints"))
    assert [int(key.split(b"/")[1]) for key in keys] == [ends[1], ends[1], ends[2], ends[2]]
    async with open_storage(parse_log(log), write=True) as storage:
        await storage.outputs.emit("checkpoints", [(0, keys[2], b"rubbish")])
    worker = workers.start(log)
    assert "it is damaged" in worker.output
    assert f"restored at offset {ends[1]}." in worker.output
    await assert_serves_a_replay(worker.url, log, producer.position)


async def test_a_query_starts_from_a_checkpoint_unless_that_is_past_its_moment(
    log, workers, tmp_path
):
    (plain := tmp_path / "plain.jsonl").write_bytes(b"".join(map(json_line, EVENTS)))
    async with Producer(log, partitions=2) as producer:
        worker = workers.start(log)
        await assert_serves_a_replay(
            worker.url, log, await producer.publish(*THIRDS[0], *THIRDS[1])
        )
        worker.stop()
        await producer.publish(*THIRDS[2])
    for moment in (
        [],
        ["--at-round", 2],
        ["--at-round", 14],
        *(["--at", part[9].at / 1e6] for part in THIRDS),
    ):
        assert ask("jobs", log, *moment) == ask("jobs", plain, *moment)
    if log.endswith(".db"):  # Which shows that the beginning is not read.
        with closing(sqlite3.connect(log)) as db, db:
            db.execute("UPDATE events SET value = NULL WHERE offset < 100")
        assert ask("counts", log) == ask("counts", plain)


async def test_bad_records_are_rejected_and_the_worker_goes_on(log, workers):
    worker = workers.start(log)
    start = encode(event("job_started", 1, job="a", reserved={"cpu": 1}))
    async with open_log(parse_log(log), write=True) as opened:
        home = partition_of("n1", opened.partitions)
        bad = [
            ("undecodable", (home, b"n1", b"not Avro")),
            ("undecodable", (home, b"n1", None)),
            ("undecodable", (home, b"n1", start + b"\0")),
            ("unknown-schema", (home, b"n1", b"\xc3\x01" + bytes(20))),
            ("wrong-key", (home, b"n2", start)),
            ("future", (home, None, encode(Round(now() + 2 * HOUR, 1)))),
            ("wrong-topic", (TOPOLOGY, b"n1", start)),
        ]
        if opened.partitions > 1:
            bad.append(("wrong-partition", ((home + 1) % opened.partitions, b"n1", start)))
        wanted = set()
        for reason, (partition, key, value) in bad:
            offset = (await opened.append([(partition, key, value)]))[partition] - 1
            source = "topology" if partition == TOPOLOGY else "events"
            wanted.add((reason, source, max(partition, 0), offset, key, value))
        await opened.append([(home, b"n1", start)])
        ends = await opened.ends()
    async with Client(worker.url) as client:
        assert (await client.row(POOLS, "n1", min_position=ends)).in_use == {"cpu": 1}
        assert sum(row.count for row in await client.rows(COUNTS, min_position=ends)) == len(bad)
    rejected = [avro.unpack(value)[1] for value in (await output(log, "rejected")).values()]
    fields = "reason", "source", "log_partition", "offset", "key", "value"
    assert {tuple(one[field] for field in fields) for one in rejected} == wanted
    await assert_serves_a_replay(worker.url, log, ends)


async def test_changed_pools_are_published_and_removed_ones_deleted(log, workers):
    workers.start(log)

    async def published_equals_replay():
        records = sorted((await output(log, "pools")).items())
        published = [avro.unpack(value)[1] for _, value in records]
        fields = "worker", "status", "in_use", "reserved", "capacity", "jobs"
        return [[pool[f] for f in fields] for pool in published] == [
            [pool[f] for f in fields] for pool in ask("pools", log)
        ]

    async with Producer(log) as producer:
        await producer.publish(*THIRDS[0])
        await eventually(published_equals_replay)
        await producer.publish(
            *THIRDS[1], event("worker_status", 1790000000, "n07", status="REMOVED")
        )
        await eventually(published_equals_replay)
    assert len(await output(log, "pools")) == 39


async def test_rounds_on_a_timer(log, workers):
    service = workers.service(log, "--round-every", 0.5)
    async with Client(service[0].url) as client:

        async def three_rounds():
            rounds = await client.rows(ROUNDS)
            return len(rounds) >= 3 and rounds

        rounds = await eventually(three_rounds)
    assert all(row.round == row.at.timestamp() * 2 for row in rounds)


def test_it_listens_on_loopback_only(log, workers):
    worker = workers.start(log)
    socket.create_connection(("127.0.0.1", worker.port)).close()
    # A server bound to every interface would answer on the rest of the loopback range too.
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", worker.port))


def test_a_session_timeout_that_the_broker_refuses_is_a_clear_failure(kafka_log):
    refused = run("worker", "--from", kafka_log, "--port", 0, "--session-timeout", 1, status=2)
    assert "refuses a --session-timeout of 1 s" in refused.stderr


def test_a_taken_port_is_a_clear_failure(embedded_log):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run("worker", "--from", embedded_log, "--port", port, status=1)
    assert f"cannot listen on 127.0.0.1 port {port} (address already in use)" in done.stderr


async def test_a_dead_workers_partitions_are_503_and_then_taken_over(kafka_log, workers):
    survivor, victim = workers.service(kafka_log, "--checkpoint-every", 0.5)
    async with Producer(kafka_log) as producer:
        await producer.publish(*THIRDS[0])
        await assert_serves_a_replay(survivor.url, kafka_log, producer.position)
        victim.kill()
        homes = {partition_of(f"n{n:02}", 12): f"n{n:02}" for n in range(1, 41)}
        async with Client(survivor.url, patience=0) as client:
            for query in client.rows(POOLS), client.row(POOLS, homes[victim.partitions[0]]):
                with pytest.raises(Unavailable):
                    await query
        await producer.publish(*THIRDS[1])
        await assert_serves_a_replay(survivor.url, kafka_log, producer.position)
        assert len(survivor.partitions) == 12
        joiner = workers.launch(kafka_log)
        for start in range(0, len(THIRDS[2]), 50):
            await producer.publish(*THIRDS[2][start : start + 50])
            await asyncio.sleep(0.1)
    joiner.wait_for("Serving")
    await assert_serves_a_replay(joiner.url, kafka_log, producer.position)
