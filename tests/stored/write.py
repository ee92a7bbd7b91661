"""Writes what a release stores into a new folder, for test_stored.py to open in every later one.

Run it with that release's Python:  python tests/stored/write.py tests/stored/COMMIT
"""

import asyncio
import base64
import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from resledger.infra.kafka import LocalKafka, free_port

RESLEDGER = [sys.executable, "-m", "resledger.cli"]
PARTITIONS = 3
QUESTIONS = {"pools": [], "jobs": [], "usage": ["--by", "worker"]}


def run(*arguments, stdin=None, status=0):
    done = subprocess.run([*RESLEDGER, *map(str, arguments)], input=stdin, capture_output=True)
    assert done.returncode == status, done.stderr
    return done.stdout


def events():
    """Every scenario on workers of its own, a faulty cluster, and each other type of event."""
    for scenario in sorted((Path(__file__).parent.parent / "scenarios").glob("*.jsonl")):
        for line in scenario.read_bytes().splitlines(keepends=True):
            yield line.replace(b'"worker": "', b'"worker": "%b/' % scenario.stem.encode())
    shape = "--workers", 3, "--minutes", 3, "--start", "2026-09-15T09:02:00Z"
    yield run("simulate", "--to", "-", *shape, "--fault", "missed-release", "--fault-rate", 0.3)
    for fields in (
        {"type": "job_resized", "worker": "resync-races/n1", "job": "new", "reserved": {"cpu": 3}},
        {"type": "worker_status", "worker": "n3", "status": "UNAVAIL"},
        {"type": "reservation_removed", "reservation": "r"},
        {"type": "partition_removed", "partition": "new"},
        {"type": "round", "round": 9},
    ):
        yield json.dumps({**fields, "at": "2026-09-15T09:05:00Z"}).encode() + b"\n"


def fill(log):
    """The events, a line that is rejected, and all that a stream worker derives."""
    lines = b"".join([*events(), b"oops\n"])
    run("publish", "--from", "-", "--to", log, "--partitions", PARTITIONS, stdin=lines, status=2)
    port = free_port()
    command = [*RESLEDGER, "worker", "--from", log, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
        next(line for line in worker.stderr if "Serving" in line)
        run("verify", "--from", log, "--service", f"http://127.0.0.1:{port}")
        worker.terminate()
        worker.communicate()


async def add_rubbish(server):
    async with AIOKafkaProducer(bootstrap_servers=server) as producer:
        await producer.send_and_wait("stored.events", b"rubbish", b"n1", partition=0)


async def records(server):
    options = {"isolation_level": "read_committed", "auto_offset_reset": "earliest"}
    found = []
    async with AIOKafkaConsumer(bootstrap_servers=server, **options) as consumer:
        for topic in sorted(name for name in await consumer.topics() if name.startswith("stored.")):
            for partition in range(1 if topic.endswith("topology") else PARTITIONS):
                consumer.assign([place := TopicPartition(topic, partition)])
                while some := await consumer.getmany(timeout_ms=1000):
                    found += [
                        {
                            "topic": topic.removeprefix("stored."),
                            "partition": partition,
                            "timestamp": one.timestamp,
                            "key": one.key and base64.b64encode(one.key).decode(),
                            "value": one.value and base64.b64encode(one.value).decode(),
                        }
                        for one in some[place]
                    ]
    return found


def main(folder):
    folder.mkdir()
    with TemporaryDirectory() as scratch, LocalKafka(Path(scratch)) as kafka:
        fill(embedded := f"{scratch}/ledger.db")
        shutil.copy(embedded, folder)
        log = f"kafka://{kafka.server}/stored"
        run("publish", "--from", "-", "--to", log, "--partitions", PARTITIONS, stdin=b"")
        asyncio.run(add_rubbish(kafka.server))
        fill(log)
        dump = json.dumps(asyncio.run(records(kafka.server))).encode()
        (folder / "kafka.json.gz").write_bytes(gzip.compress(dump, mtime=0))
        for backup in "backup.avro", "backup.jsonl":
            run("publish", "--from", log, "--to", folder / backup)
        answers = {
            command: json.loads(run(command, "--from", embedded, "--format", "json", *options))
            for command, options in QUESTIONS.items()
        }
        (folder / "answers.json").write_text(json.dumps(answers, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
