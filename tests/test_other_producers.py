"""Java, librdkafka and Confluent's serializer, writing from the schemas that we print."""

import asyncio
import json
import os
import shutil
import subprocess
from contextlib import asynccontextmanager
from io import BytesIO
from uuid import UUID

import confluent_kafka
import fastavro
import pytest
from aiohttp import web
from confluent_kafka.schema_registry import (
    SchemaRegistryClient,
    header_schema_id_serializer,
    topic_subject_name_strategy,
)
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
        value, headers = value if isinstance(value, tuple) else (value, None)
        producer.produce(topic, value, name, headers=headers)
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
    fingerprint = fastavro.schema.fingerprint(canonical, "CRC-64-AVRO")
    assert f"{fingerprint}  job_started v2" in run("schemas", "--fingerprints").stdout.splitlines()
    header = b"\xc3\x01" + bytes.fromhex(fingerprint)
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
    """A stand-in for the routes of a Schema Registry that are used here."""

    async def register(request):
        schemas.append((await request.json())["schema"])
        return web.json_response({"id": len(schemas), "guid": str(UUID(int=len(schemas)))})

    async def look_up(request):
        kind, name = request.match_info["kind"], request.match_info["id"]
        if found := schemas[(UUID(name).int if kind == "guids" else int(name)) - 1 :]:
            return web.json_response({"schema": found[0]})
        return web.json_response({"error_code": 40403, "message": "Schema not found"}, status=404)

    app = web.Application()
    app.add_routes(
        [web.post("/subjects/{_}/versions", register), web.get("/schemas/{kind}/{id}", look_up)]
    )
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    yield
    await runner.cleanup()


@pytest.fixture
async def framed(target):
    """Sends starts by Confluent's serializer, and two others. Gives its registry, now stopped."""
    port, schemas = free_port(), []
    url = f"http://127.0.0.1:{port}"

    def serialize(schema, fields, in_header=False):
        settings = {"subject.name.strategy": topic_subject_name_strategy}
        if in_header:
            settings["schema.id.serializer"] = header_schema_id_serializer
        serializer = AvroSerializer(SchemaRegistryClient({"url": url}), schema, conf=settings)
        context = SerializationContext(target[1], MessageField.VALUE, [])
        return serializer(fields, context), context.headers

    ours = run("schemas", "job_started").stdout
    theirs = '{"type": "record", "name": "Other", "fields": [{"name": "x", "type": "int"}]}'
    async with registry(port, schemas):
        values = {
            name: await asyncio.to_thread(serialize, ours, start(name), number % 2)
            for number, name in enumerate(NAMES)
        }
        values["other"] = await asyncio.to_thread(serialize, theirs, {"x": 1})
    send(target, {**values, "stray": b"\0\0\0\0\x63x"}, partitioner="murmur2_random")
    return url, lambda: registry(port, schemas)


async def test_a_log_that_uses_a_registry_waits_for_it(kafka_log, framed, workers, monkeypatch):
    url, running_registry = framed
    with monkeypatch.context() as environment:
        environment.setenv("RESLEDGER_REGISTRY", url)
        worker = workers.start(kafka_log).wait_for("cannot be reached")
    assert "RESLEDGER_REGISTRY" in run("pools", "--from", kafka_log, status=1).stderr
    async with open_log(parse_log(kafka_log)) as log, Client(worker.url, patience=0) as client:
        ends = await log.ends()
        with pytest.raises(Unavailable, match="the fold is paused at offset"):
            await client.rows(POOLS, min_position=ends)
    assert await output(kafka_log, "rejected") == {}
    monkeypatch.setenv("RESLEDGER_REGISTRY", url)
    async with running_registry(), Client(worker.url) as client:
        pools = await client.rows(POOLS, min_position=ends)
        assert {pool.worker: pool.in_use for pool in pools} == STARTED
        assert [(row.reason, row.count) for row in await client.rows(COUNTS)] == [
            ("rejected-unknown-schema", 2)
        ]
        await asyncio.to_thread(run, "verify", "--from", kafka_log, "--service", worker.url)


async def test_one_that_uses_none_rejects_until_told(
    kafka_log, framed, workers, monkeypatch, tmp_path
):
    url, running_registry = framed
    async with Producer(kafka_log) as producer:
        position = await producer.publish(event("worker_status", 1, "n0", status="CLOSED"))
    worker = workers.start(kafka_log)
    async with Client(worker.url) as client:
        assert [pool.status for pool in await client.rows(POOLS, min_position=position)] == [
            "CLOSED"
        ]
    assert (
        "left out 22 invalid"
        in run("publish", "--from", kafka_log, "--to", tmp_path / "a.avro").stdout
    )
    assert "run `resledger use-registry`" in ask("rejected", kafka_log)[0]["detail"]
    assert "stop them first" in run("use-registry", "--from", kafka_log, status=1).stderr
    worker.stop()
    monkeypatch.setenv("RESLEDGER_REGISTRY", url)
    async with running_registry():
        refused = await asyncio.to_thread(run, "rejected", "--from", kafka_log, status=1)
        assert "run `resledger use-registry`" in refused.stderr
        run("use-registry", "--from", kafka_log)
        assert await output(kafka_log, "rejected") == await output(kafka_log, "checkpoints") == {}
        assert await asyncio.to_thread(in_use, kafka_log) == STARTED


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
def test_avro_files_of_each_codec_in_the_specification(tmp_path, codec):
    schema = json.loads(run("schemas", "job_started").stdout)
    with (path := tmp_path / "starts.avro").open("wb") as stream:
        fastavro.writer(stream, schema, map(start, NAMES), codec=codec)
    assert in_use(path) == STARTED
    data = path.read_bytes()
    block = data.index(data[-16:]) + 16 + 3  # After the header's sync marker, a count and a size.
    path.write_bytes(data[:block] + b"\xff" * 8 + data[block + 8 :])
    assert "not a whole Avro container" in run("pools", "--from", path, status=2).stderr
