"""Topics, commands and producers on a real cluster that loses a broker."""

import asyncio
import os
import subprocess
import uuid

import pytest
from aiokafka.admin import NewTopic

from resledger.schemas import LedgerError
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.admin import admin_client, create_topics, topic_settings

from brokers import Brokers
from support import RESLEDGER, SCENARIOS, ask, event, eventually, run

SAFE = {"retention.ms": "-1", "message.timestamp.type": "LogAppendTime"}


@pytest.fixture(scope="module")
def brokers(can_launch_kafka, tmp_path_factory):
    # With one replica of the offsets, only the controller knows of a broker that is down.
    settings = {"offsets.topic.replication.factor": "1"}
    with Brokers(tmp_path_factory.mktemp("brokers"), settings) as started:
        yield started


@pytest.fixture
async def log(brokers):
    await brokers.in_sync()
    return brokers.log(f"test-{uuid.uuid4().hex[:8]}")


def start(job):
    return event("job_started", 1, job=job, reserved={"cpu": 1})


async def publish(log, *events):
    async with Producer(log, partitions=1) as producer:
        await producer.publish(*events)


@pytest.mark.parametrize(
    ("replicas", "in_sync", "words"),
    [
        (1, 1, "has a replication factor of 1 and needs 3"),
        (2, 1, "has a replication factor of 2 and needs 3"),
        (3, 1, "has min.insync.replicas=1 and needs min.insync.replicas=2"),
    ],
)
async def test_a_log_below_its_clusters_safety_is_refused_unless_told(
    brokers, log, replicas, in_sync, words
):
    events = parse_log(log).topic("events")
    async with admin_client(parse_log(log)) as admin:
        settings = {**SAFE, "min.insync.replicas": str(in_sync)}
        await create_topics(admin, [NewTopic(events, 1, replicas, topic_configs=settings)])
    await eventually(lambda: brokers.partitions(events))
    with pytest.raises(LedgerError, match=words):
        await publish(log)
    told = {**os.environ, "RESLEDGER_KAFKA_REPLICAS": "1"}
    run("publish", "--from", SCENARIOS[0], "--to", log, env=told)
    assert ask("pools", log) == ask("pools", SCENARIOS[0])


async def test_with_a_broker_dead_commands_work_and_new_topics_are_as_safe(brokers, log):
    await publish(log, start("a"))
    victim = await brokers.leader(parse_log(log).topic("events"), 0)
    brokers.kill(victim)
    try:
        # At once, while the cluster still names it as a broker and a leader.
        published, served = await asyncio.gather(
            asyncio.to_thread(run, "publish", "--from", SCENARIOS[0], "--to", f"{log}-early"),
            asyncio.to_thread(ask, "jobs", log),
        )
        assert (published.stderr, [row["job"] for row in served]) == ("", ["a"])
        run("publish", "--from", SCENARIOS[0], "--to", f"{log}-late", "--partitions", 1)
        for name in "early", "late":
            events = parse_log(f"{log}-{name}").topic("events")
            assert {len(one["replicas"]) for one in await brokers.partitions(events)} == {3}
            async with admin_client(parse_log(log)) as admin:
                assert (await topic_settings(admin, [events]))[events]["min.insync.replicas"] == "2"
    finally:
        brokers.start(victim)


async def test_a_leader_that_wakes_from_a_pause_is_not_believed(brokers, log):
    await publish(log, start("before"))
    sleeper = await brokers.leader(parse_log(log).topic("events"), 0)
    through_it = f"kafka://{brokers.servers[sleeper - 1]}/{parse_log(log).namespace}"
    command = [*RESLEDGER, "jobs", "--from", through_it, "--format", "csv"]
    with brokers.paused(sleeper):
        await publish(log, start("meanwhile"))
        # Their first questions wait in its socket, and it answers them before it has caught up.
        readers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
        await asyncio.sleep(4)
    for reader in readers:
        assert "meanwhile" in reader.communicate(timeout=90)[0]


@pytest.mark.skipif(not os.environ.get("RESLEDGER_TEST_LONG"), reason="set RESLEDGER_TEST_LONG=1")
async def test_a_worker_waits_as_long_as_its_checkpoints_have_no_leader(brokers, log, workers):
    address = parse_log(log)
    coordinator = await brokers.coordinator(address.topic("workers"))
    home = coordinator % 3 + 1
    async with admin_client(address) as admin:
        topic = address.topic("checkpoints"), -1, -1, {0: [home]}, {"cleanup.policy": "compact"}
        await create_topics(admin, [NewTopic(*topic)])
    await eventually(lambda: brokers.partitions(address.topic("checkpoints")))
    await publish(log, start("a"))
    brokers.stop(home)
    try:
        worker = workers.launch(log)
        await asyncio.sleep(110)  # Longer than any timeout of Faust's.
    finally:
        brokers.start(home)
    assert [row["job"] for row in ask("jobs", worker.wait_for("Serving").url)] == ["a"]
