"""Java, librdkafka and Confluent's serializer, writing from the schemas that we print."""

import asyncio
import json
import os
import shutil
import subprocess
from contextlib import asynccontextmanager
from io import BytesIO

import confluent_kafka
import fastavro
import pytest
from aiohttp import web
from confluent_kafka.schema_registry import SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from resledger.api import Client
from resledger.infra.kafka import fetch_jars, free_port
from resledger.projections import COUNTS, POOLS
from resledger.schemas import Unavailable
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.open import open_log

from support import ROOT, ask, event, output, run

NAMES = [f"n{n}" for n in range(20)]
STARTED = {name: {"cpu": 2} for name in NAMES}


@pytest.fixture
async def target(kafka_log):
    """The broker and the events topic, of a log that exists."""
    async with Producer(kafka_log):
        return parse_log(kafka_log).servers[0], parse_log(kafka_log).topic("events")


def in_use(log):
    return {pool["worker"]: pool["in_use"] for pool in ask("pools", log)}


def start(name):
    return {"at": 1, "worker": name, "job": "a", "reserved": {"cpu": 2}}


def send(target, values, **settings):
    server, topic = target
    producer = confluent_kafka.Producer({"bootstrap.servers": server, **settings})
    for name, value in values.items():
        producer.produce(topic, value, name)
    assert producer.flush(30) == 0


@pytest.mark.usefixtures("can_launch_kafka")
def test_java(kafka_log, target, tmp_path):
    if not shutil.which("javac"):
        assert os.environ.get("RESLEDGER_REQUIRE_KAFKA") != "1", "javac is not on the PATH"
        pytest.skip("compiling the Java producer needs a JDK")
    (schema := tmp_path / "job_started.avsc").write_text(run("schemas", "job_started").stdout)
    folder = ROOT / "tests" / "java"
    java = ["java", "-cp", f"{fetch_jars(folder / 'pom.xml')}/*", folder / "StartJobs.java"]
    subprocess.run([*java, *target, schema], check=True)
    assert in_use(kafka_log) == STARTED


def test_librdkafka_and_its_default_partitioner(kafka_log, target):
    schema = json.loads(run("schemas").stdout)["job_started"]
    canonical = fastavro.schema.to_parsing_canonical_form(schema)
    header = b"\xc3\x01" + bytes.fromhex(fastavro.schema.fingerprint(canonical, "CRC-64-AVRO"))
    values = {}
    for name in NAMES:
        fastavro.schemaless_writer(record := BytesIO(), schema, start(name))
        values[name] = header + record.getvalue()
    send(target, values)
    assert "set partitioner=murmur2_random" in ask("rejected", kafka_log)[0]["detail"]
    send(target, values, partitioner="murmur2_random", **{"compression.type": "snappy"})
    assert in_use(kafka_log) == STARTED


@asynccontextmanager
async def registry(port, schemas):
    """A stand-in for the two routes of a Schema Registry that are used here."""

    async def register(request):
        schemas.append((await request.json())["schema"])
        return web.json_response({"id": len(schemas)})

    async def look_up(request):
        if found := schemas[int(request.match_info["id"]) - 1 :]:
            return web.json_response({"schema": found[0]})
        return web.json_response({"error_code": 40403, "message": "Schema not found"}, status=404)

    app = web.Application()
    app.add_routes(
        [web.post("/subjects/{_}/versions", register), web.get("/schemas/ids/{id}", look_up)]
    )
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    yield
    await runner.cleanup()


async def test_registry_framing_waits_for_the_registry(kafka_log, target, workers, monkeypatch):
    port, schemas = free_port(), []
    url = f"http://127.0.0.1:{port}"

    def serialize():
        context, client = (
            SerializationContext(target[1], MessageField.VALUE),
            SchemaRegistryClient({"url": url}),
        )
        by_topic = {"subject.name.strategy": topic_subject_name_strategy}
        ours = AvroSerializer(client, run("schemas", "job_started").stdout, conf=by_topic)
        theirs = AvroSerializer(
            client,
            '{"type": "record", "name": "Other", "fields": [{"name": "x", "type": "int"}]}',
            conf=by_topic,
        )
        values = {name: ours(start(name), context) for name in NAMES}
        return {**values, "other": theirs({"x": 1}, context), "unregistered": b"\0\0\0\0\x63x"}

    async with registry(port, schemas):
        values = await asyncio.to_thread(serialize)
    async with Producer(kafka_log) as producer:
        await producer.publish(event("worker_status", 1, "n0", status="CLOSED"))
    send(target, values, partitioner="murmur2_random")
    assert "RESLEDGER_REGISTRY" in run("pools", "--from", kafka_log, status=1).stderr
    monkeypatch.setenv("RESLEDGER_REGISTRY", url)
    worker = workers.start(kafka_log).wait_for("cannot be reached")
    async with open_log(parse_log(kafka_log)) as log, Client(worker.url, patience=0) as client:
        ends = await log.ends()
        with pytest.raises(Unavailable, match="the fold is paused at offset"):
            await client.rows(POOLS, min_position=ends)
    assert await output(kafka_log, "rejected") == {}
    async with registry(port, schemas), Client(worker.url) as client:
        pools = await client.rows(POOLS, min_position=ends)
        assert {pool.worker: pool.in_use for pool in pools} == STARTED
        assert [(row.reason, row.count) for row in await client.rows(COUNTS)] == [
            ("rejected-unknown-schema", 2)
        ]
        await asyncio.to_thread(run, "verify", "--from", kafka_log, "--service", worker.url)
