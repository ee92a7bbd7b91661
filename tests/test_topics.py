"""Whoever comes first creates safe topics, and nobody accepts unsafe ones."""

import asyncio

import pytest
from aiokafka.admin import NewPartitions, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.partitioner import DefaultPartitioner
from aiokafka.structs import TopicPartition

from resledger.api import Client
from resledger.infra.kafka import free_port
from resledger.projections import POOLS
from resledger.schemas import LedgerError
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.topics import admin_client

from support import SCENARIOS, event, eventually, run

SAFE = {"retention.ms": "-1", "message.timestamp.type": "LogAppendTime"}


@pytest.fixture
async def admin(kafka_log):
    async with admin_client(parse_log(kafka_log)) as client:
        yield client


def topic(log, name):
    return parse_log(log).topic(name)


async def settings_of(admin, name):
    (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
    return {entry[0]: entry[1] for entry in response.resources[0][4]}


async def publish(log, *events, **options):
    async with Producer(log, **options) as producer:
        return await producer.publish(*events)


@pytest.mark.parametrize("first", ["worker", "producers"])
async def test_the_first_to_come_creates_the_topics(kafka_log, admin, workers, first):
    if first == "worker":
        workers.start(kafka_log)
    else:
        await asyncio.gather(*(publish(kafka_log) for _ in range(4)))
    for name in "events", "topology":
        found = await settings_of(admin, topic(kafka_log, name))
        assert (
            found.items() >= {**SAFE, "retention.bytes": "-1", "cleanup.policy": "delete"}.items()
        )
    assert (await settings_of(admin, topic(kafka_log, "pools")))["cleanup.policy"] == "compact"


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("retention.ms", "604800000"),
        ("retention.bytes", "1000000000"),
        ("cleanup.policy", "compact"),
        ("message.timestamp.type", "CreateTime"),
        ("unclean.leader.election.enable", "true"),
    ],
)
async def test_a_topic_that_would_lose_events_is_refused(kafka_log, admin, setting, value):
    name = topic(kafka_log, "events")
    await admin.create_topics([NewTopic(name, 2, 1, topic_configs={**SAFE, setting: value})])
    complaint = f"{name} has {setting}={value}"
    with pytest.raises(LedgerError, match=complaint):
        await publish(kafka_log)
    assert complaint in run("worker", "--from", kafka_log, "--port", 0, status=1).stderr


async def test_a_query_creates_nothing(kafka_log, admin):
    assert "has no log" in run("pools", "--from", kafka_log, status=2).stderr
    assert topic(kafka_log, "events") not in await admin.list_topics()


async def test_events_go_where_java_would_put_them_and_rounds_everywhere(kafka_log):
    for name in "n1", "gpu-é", "a-rather-longer-name.example":
        position = await publish(kafka_log, event("job_finished", 1, name, job="a"))
        everywhere = list(range(12))
        assert list(position) == [DefaultPartitioner()(name.encode(), everywhere, everywhere)]
    assert sorted(await publish(kafka_log, event("round", 1, round=1))) == everywhere


async def test_a_changed_partition_count_is_refused(kafka_log, admin):
    await publish(kafka_log, partitions=2)
    with pytest.raises(LedgerError, match="has 2 partitions"):
        await publish(kafka_log, partitions=3)
    await admin.create_partitions({topic(kafka_log, "events"): NewPartitions(3)})
    for command in ["pools"], ["worker", "--port", 0]:
        assert "count has changed" in run(*command, "--from", kafka_log, status=1).stderr


async def test_a_log_whose_beginning_is_gone_is_refused(kafka_log, admin):
    run("publish", "--from", SCENARIOS[0], "--to", kafka_log, "--partitions", 1)
    await admin.delete_records({TopicPartition(topic(kafka_log, "events"), 0): RecordsToDelete(2)})
    for command in ["pools"], ["worker", "--port", 0]:
        assert "no longer has offset 0" in run(*command, "--from", kafka_log, status=1).stderr


async def test_a_checkpoint_of_an_earlier_topic_is_refused(kafka_log, admin, workers):
    finishes = [event("job_finished", n, job="a") for n in range(9)]
    position = await publish(kafka_log, *finishes[:3], partitions=1)
    worker = workers.start(kafka_log)
    async with Client(worker.url) as client:
        await client.rows(POOLS, min_position=position)
    worker.stop()
    await admin.delete_topics([topic(kafka_log, "events")])

    async def gone():
        return topic(kafka_log, "events") not in await admin.list_topics()

    await eventually(gone)
    await publish(kafka_log, *finishes[3:])
    assert "created again" in run("worker", "--from", kafka_log, "--port", 0, status=1).stderr


def test_an_unreachable_broker_is_one_clear_line():
    log = f"kafka://127.0.0.1:{free_port()}/x"
    for command in ["pools"], ["worker", "--port", 0]:
        (line,) = run(*command, "--from", log, status=1).stderr.splitlines()
        assert "cannot reach Kafka at 127.0.0.1" in line


def test_a_port_out_of_range_is_a_bad_address():
    done = run("pools", "--from", "kafka://127.0.0.1:99999/x", status=2)
    assert "is not kafka://HOST:PORT/NAMESPACE" in done.stderr
