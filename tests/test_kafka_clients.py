"""Producers and readers that meet a refusal, a silent server or an open transaction."""

import asyncio
import os
import random
import signal
import socket
import subprocess
import sys

import aiohttp
import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from resledger.infra.kafka import LocalKafka
from resledger.schemas import LedgerError, encode
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.admin import admin_client, create_topics
from resledger.streams.log.open import open_log

from brokers import SMALL_BROKER, SMALL_JAVA, lasting_port
from support import ask, event, eventually, run

SAFE = {"retention.ms": "-1", "message.timestamp.type": "LogAppendTime"}


def start(job, worker="n1"):
    return event("job_started", 1, worker, job=job, reserved={"cpu": 1})


def jobs(log):
    return [row["job"] for row in ask("jobs", log)]


async def test_a_refused_batch_spoils_no_later_write_and_can_be_finished(kafka_log):
    events = parse_log(kafka_log).topic("events")
    noise = random.Random(1)
    many = [start(noise.randbytes(30).hex(), "n1") for _ in range(300)]
    async with admin_client(parse_log(kafka_log)) as admin:
        limited = {**SAFE, "max.message.bytes": "2000"}
        await create_topics(admin, [NewTopic(events, 2, 1, topic_configs=limited)])
        async with Producer(kafka_log) as producer:
            await producer.publish(start("before"))
            with pytest.raises(LedgerError, match=f"{events} refused .* max.message.bytes"):
                await producer.publish(*many, start("elsewhere", "n4"))
            await producer.publish(start("after"))
            assert jobs(kafka_log) == ["after", "before", "elsewhere"]
            await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, events, SAFE)])

            async def is_taken():
                try:
                    return await producer.publish(*many, start("elsewhere", "n4"))
                except LedgerError:
                    return None

            assert sorted((await eventually(is_taken)).values()) == [1, 302]


async def test_silent_servers_in_an_address_are_passed_over(kafka_log):
    async with Producer(kafka_log, partitions=1) as producer:
        await producer.publish(start("a"))
    silent = [socket.create_server(("127.0.0.1", 0)) for _ in range(12)]
    try:  # Waiting out each in turn would outlast the time that `run` allows.
        servers = "".join(f"127.0.0.1:{one.getsockname()[1]}," for one in silent)
        assert jobs(kafka_log.replace("//", f"//{servers}")) == ["a"]
    finally:
        for one in silent:
            one.close()


async def test_an_open_transaction_fails_a_replay_and_shows_as_lag(kafka_log, workers, tmp_path):
    address = parse_log(kafka_log)
    options = {"bootstrap_servers": list(address.servers), "transaction_timeout_ms": 300_000}
    async with (
        Producer(kafka_log, partitions=1) as producer,
        AIOKafkaProducer(**options, transactional_id=address.topic("other")) as other,
    ):
        await producer.publish(start("before"))
        await other.begin_transaction()
        await other.send_and_wait(address.topic("events"), encode(start("inside")), b"n1")
        await producer.publish(start("after"))
        impatient = {**os.environ, "RESLEDGER_KAFKA_TRANSACTION_WAIT": "1"}
        for command in ["pools"], ["publish", "--to", backup := tmp_path / "backup.avro"]:
            done = run(*command, "--from", kafka_log, status=1, env=impatient)
            assert "an open transaction holds back 2 of the log's records" in done.stderr
        assert not backup.exists()
        worker = workers.start(kafka_log)
        assert jobs(worker.url) == ["before"]

        async def metrics():
            async with aiohttp.request("GET", f"{worker.url}/metrics") as response:
                return "held_back" in (text := await response.text()) and text

        shown = await eventually(metrics)
        assert 'resledger_lag_records{partition="0"} 2.0' in shown
        assert "resledger_held_back_records 2.0" in shown
        waiting = asyncio.ensure_future(asyncio.to_thread(jobs, kafka_log))
        await asyncio.sleep(2)
        await other.commit_transaction()
        assert await waiting == ["after", "before", "inside"]


SCHEDULER = """
import logging, sys
from resledger.schemas import BufferFull
from resledger.streams import BlockingProducer
from resledger.streams.log.kafka import writer

logging.basicConfig(level=logging.INFO, format="%(name)s %(message)s")
writer.DEADLINE_SECONDS = 2  # So that a short outage outlasts it.
with BlockingProducer(sys.argv[1], partitions=2, buffer_bytes=60_000) as producer:
    for line in sys.stdin:
        if line == "flush\\n":
            print(sum(producer.flush(120).values()), flush=True)
            continue
        event = {"type": "job_started", "at": 1, "worker": f"n{int(line) % 7}", "job": line.strip()}
        try:
            producer.publish({**event, "reserved": {"cpu": 1}})
            print("taken", flush=True)
        except BufferFull:
            print("refused", flush=True)
"""


@pytest.mark.usefixtures("can_launch_kafka")
async def test_a_blocking_producer_outlasts_its_broker(tmp_path):
    def say(line):
        print(line, file=scheduler.stdin, flush=True)
        return scheduler.stdout.readline().strip()

    def offer(numbers):
        return [str(number) for number in numbers if say(number) == "taken"]

    kafka = LocalKafka(tmp_path, lasting_port(), SMALL_BROKER, java_options=SMALL_JAVA)
    log, errors = f"kafka://{kafka.server}/x", tmp_path / "stderr"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with kafka, errors.open("w") as stderr:
        scheduler = subprocess.Popen([sys.executable, "-c", SCHEDULER, log], stderr=stderr, **pipes)
        try:
            taken = offer(range(100))
            assert say("flush") == "100"
            # What it sends now is stored when the broker wakes, unless the kill comes first.
            kafka.send_signal(signal.SIGSTOP)
            taken += offer(range(100, 200))

            async def has_warned():
                return "will retry" in errors.read_text()

            await eventually(has_warned)
            kafka.send_signal(signal.SIGCONT)
            taken += offer(range(200, 250))
            kafka.send_signal(signal.SIGKILL)
            kafka.stop()
            taken += offer(range(250, 1000))  # Each call returns, with no broker to be had.
            assert 250 < len(taken) < 1000
            kafka.start()
            assert say("flush") == str(len(taken))
            scheduler.stdin.close()
            assert scheduler.wait(60) == 0
        finally:
            scheduler.kill()
        assert sorted(jobs(log)) == sorted(taken)
        async with open_log(parse_log(log)) as opened:
            assert sum((await opened.ends()).values()) == len(taken)
    lines = errors.read_text().splitlines()
    assert sum("has no room" in line for line in lines) == 1
    assert len(lines) <= 3
    assert all(line.startswith("resledger.") for line in lines)
