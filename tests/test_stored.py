"""What each release stored opens whole, gives that release's answers, and takes new events."""

import base64
import gzip
import hashlib
import json
import shutil
from random import Random

import msgspec
import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from cramjam import zstd

from resledger.projections import Ledger
from resledger.projections.shard.state import SavedShard, SavedWorker
from resledger.schemas import avro, from_json, to_json
from resledger.streams.checkpoints import codec
from resledger.streams.checkpoints.time_index import TimeIndex
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.topics import admin_client

from strategies import random_event
from support import ROOT, ask, event, eventually, output, run

STORED = ROOT / "tests" / "stored"
RELEASES = sorted(path.parent for path in STORED.glob("*/answers.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
NEW = event("job_started", "2026-09-15T10:00:00Z", "newcomer", job="z", reserved={"cpu": 7})
NEW_LINE = json.dumps(to_json(NEW)) + "\n"


def assert_gives_the_releases_answers(source, release):
    for command, rows in json.loads((release / "answers.json").read_text()).items():
        found = ask(command, source, *["--by", "worker"] * (command == "usage"))
        # A later release may add columns.
        assert [{column: row[column] for column in rows[0]} for row in found] == rows


def assert_holds_every_event(source, release):
    def events(lines):
        return sorted(map(repr, map(from_json, map(json.loads, lines.splitlines()))))

    exported = run("publish", "--from", source, "--to", "-").stdout
    assert events(exported) == events((release / "backup.jsonl").read_text())


def assert_takes_a_new_event(target):
    before = ask("jobs", target)
    run("publish", "--from", "-", "--to", target, stdin=NEW_LINE)
    assert [row["job"] for row in ask("jobs", target) if row not in before] == ["z"]


@each_release
@pytest.mark.parametrize("name", ["backup.avro", "backup.jsonl"])
def test_a_backup(release, name, tmp_path, embedded_log):
    backup = shutil.copy(release / name, tmp_path)
    run("publish", "--from", backup, "--to", embedded_log)
    for source in backup, embedded_log:
        assert_holds_every_event(source, release)
        assert_gives_the_releases_answers(source, release)
        assert_takes_a_new_event(source)


async def put_back(release, log):
    """Each record with its own time of appending, by which a checkpoint knows its log."""
    address = parse_log(log)
    run("publish", "--from", "-", "--to", log, "--partitions", 3, stdin="")

    async def date_records_by(kind):
        settings = {"retention.ms": "-1", "message.timestamp.type": kind}
        topics = [
            ConfigResource(ConfigResourceType.TOPIC, address.topic(name), settings)
            for name in ("events", "topology")
        ]

        async def shown():
            asked = [ConfigResource(one.resource_type, one.name) for one in topics]
            return str(await admin.describe_configs(asked)).count(f"'{kind}'") >= len(topics)

        async with admin_client(address) as admin:
            await admin.alter_configs(topics)
            await eventually(shown)

    await date_records_by("CreateTime")
    async with AIOKafkaProducer(bootstrap_servers=list(address.servers)) as producer:
        for one in json.loads(gzip.decompress((release / "kafka.json.gz").read_bytes())):
            value, key = (one[part] and base64.b64decode(one[part]) for part in ("value", "key"))
            await producer.send_and_wait(
                address.topic(one["topic"]), value, key, one["partition"], one["timestamp"]
            )
    await date_records_by("LogAppendTime")


@each_release
async def test_a_log_with_all_that_was_derived_from_it(release, log, workers):
    if log.endswith(".db"):
        shutil.copy(release / "ledger.db", log)
    else:
        await put_back(release, log)
    for name, kind in ("pools", "pool"), ("drift", "episode"), ("rejected", "rejected"):
        assert {avro.unpack(value)[0] for value in (await output(log, name)).values()} == {kind}
    assert "b29wcwo=" in [row["value"] for row in ask("rejected", log)]
    assert_holds_every_event(log, release)
    assert_gives_the_releases_answers(log, release)
    stored = await output(log, "checkpoints")
    formats = {avro.unpack(stored[key])[1]["format"] for key in stored if key.endswith(b"manifest")}
    worker = workers.start(log)
    assert ("is restored" in worker.output) == (formats == {codec.FORMAT})
    assert "damaged" not in worker.output
    assert_gives_the_releases_answers(worker.url, release)
    assert_takes_a_new_event(log)
    run("verify", "--from", log, "--service", worker.url)


def shapes(kind):
    """A type's stored layout, without the names and comments that only Python sees."""
    if isinstance(kind, msgspec.inspect.StructType):
        return [(kind.array_like or one.encode_name, shapes(one.type)) for one in kind.fields]
    if isinstance(kind, msgspec.inspect.Type):
        return [type(kind).__name__, *map(shapes, msgspec.structs.astuple(kind))]
    return [*map(shapes, kind)] if isinstance(kind, tuple) else kind


def test_an_old_backup_takes_no_event_that_it_would_round(tmp_path):
    backup = shutil.copy(ROOT / "tests" / "stored" / "25f5a68" / "backup.avro", tmp_path)
    half = '{"type": "job_started", "at": 1, "worker": "n", "job": "a", "reserved": {"gpu": 0.5}}'
    assert (
        "name a new file"
        in run("publish", "--from", "-", "--to", backup, stdin=half, status=2).stderr
    )


def test_the_saved_state_changes_only_with_the_checkpoint_format():
    random, digest = Random(1), hashlib.sha256()
    digest.update(repr(shapes(msgspec.inspect.multi_type_info([SavedShard, SavedWorker]))).encode())
    logs = [[random_event(random, ["n1", "n2"], 6, n) for n in range(60)] for _ in range(100)]
    logs.append(map(from_json, map(json.loads, (RELEASES[0] / "backup.jsonl").open())))
    for events in logs:
        shard = Ledger().fold(events).shards[0]
        _, chunks = codec.pack(
            codec.Checkpoint(shard, 1, codec.RecordFingerprint(0, 0), TimeIndex())
        )
        for line in bytes(zstd.decompress(b"".join(chunks.values()))).splitlines():
            digest.update(json.dumps(json.loads(line), sort_keys=True).encode())
    known = json.loads((STORED / "checkpoint_formats.json").read_text())
    assert known.get(str(codec.FORMAT)) == digest.hexdigest(), (
        "The same logs are now saved differently. Raise codec.FORMAT, say so in the "
        "changelog, and add the new digest to checkpoint_formats.json."
    )
