"""Failures are loud, and lose nothing that was acknowledged."""

import json
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
from aiokafka.admin import NewPartitions

from resledger.api import Client
from resledger.projections import JOBS, POOLS
from resledger.schemas import avro, to_json
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.topics import admin_client
from resledger.streams.log.open import open_log

from support import RESLEDGER, SCENARIOS, ask, event, eventually, output, run


def starts(worker, count):
    return "".join(
        json.dumps(to_json(event("job_started", 1, worker, job=str(n), reserved={"cpu": 1}))) + "\n"
        for n in range(count)
    )


@pytest.mark.parametrize("change", ["partitions", "deletion"])
async def test_topics_changed_under_a_running_worker_stop_it(kafka_log, workers, change):
    run("publish", "--from", SCENARIOS[0], "--to", kafka_log, "--partitions", 2)
    worker, events = workers.start(kafka_log), parse_log(kafka_log).topic("events")
    async with admin_client(parse_log(kafka_log)) as admin:
        if change == "partitions":
            await admin.create_partitions({events: NewPartitions(3)})
        else:
            await admin.delete_topics([events])
    assert worker.process.wait(60) == 1
    assert worker.output.splitlines()[-1].startswith("resledger: ")
    assert events in worker.output.splitlines()[-1]
    assert "Traceback" not in worker.output


async def test_a_fault_in_the_fold_stops_the_worker_and_is_not_saved(log, workers):
    worker = workers.start(log, "--checkpoint-every", 0.1, crash="fold")
    async with Producer(log) as producer:
        await producer.publish(
            event("job_started", 1, job="a", reserved={"cpu": 1}), event("job_finished", 2, job="a")
        )
    assert worker.process.wait(30) == 1
    assert "ZeroDivisionError" in worker.output
    assert [pool["in_use"] for pool in ask("pools", workers.start(log).url)] == [{}]


@pytest.mark.parametrize("name", ["ledger.db", "events.jsonl", "events.avro"])
def test_a_disk_that_takes_no_more_is_one_line_and_spoils_nothing(tmp_path, name):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    target = tmp_path / name
    run("publish", "--from", "-", "--to", target, stdin=starts("first", 3))
    done = run("simulate", "--to", target, status=1, preexec_fn=limit_file_size)
    assert len(done.stderr.splitlines()) == 1
    assert name in done.stderr
    assert ask("pools", target)[0]["jobs"] == 3


def test_an_embedded_log_that_is_deleted_stops_its_worker_and_haunts_no_other(
    embedded_log, workers
):
    run("publish", "--from", SCENARIOS[0], "--to", embedded_log)
    worker = workers.start(embedded_log)
    Path(embedded_log).unlink()
    assert worker.process.wait(10) == 1
    assert "was deleted or replaced" in worker.output
    Path(f"{embedded_log}-wal").touch()
    done = run("publish", "--from", SCENARIOS[0], "--to", embedded_log, status=2)
    assert "is left from an earlier log" in done.stderr


def test_a_second_export_to_one_file_is_refused(embedded_log, tmp_path):
    run("publish", "--from", SCENARIOS[0], "--to", embedded_log)
    for status in 0, 2:
        run("publish", "--from", embedded_log, "--to", tmp_path / "backup.avro", status=status)


def test_output_to_a_full_disk_is_a_failure():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [*RESLEDGER, "pools", "--from", SCENARIOS[0]]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "resledger: No space left on device\n")


@pytest.mark.parametrize("command", ["pools", "audit"])
def test_ctrl_c_is_prompt_and_quiet(tmp_path, command):
    source = tmp_path / "long.jsonl"
    source.write_text(SCENARIOS[0].read_text() * 200_000)
    with subprocess.Popen(
        [*RESLEDGER, command, "--from", source], stderr=subprocess.PIPE
    ) as reader:
        time.sleep(2)
        reader.send_signal(signal.SIGINT)
        assert reader.wait(5) == 130
        assert reader.stderr.read().strip() == b""


def test_the_embedded_log_survives_concurrent_publishers_and_kills(embedded_log, tmp_path):
    def publisher(name, count):
        (source := tmp_path / f"{name}.jsonl").write_text(starts(name, count))
        with source.open() as lines:
            command = [*RESLEDGER, "publish", "--from", "-", "--to", embedded_log]
            return subprocess.Popen(command, stdin=lines)

    steady = [publisher(f"steady{n}", 5000) for n in range(3)]
    doomed = publisher("doomed", 300_000)
    assert [one.wait() for one in steady] == [0] * 3
    while not ask("pools", embedded_log, "--worker", "doomed"):
        pass
    doomed.kill()
    assert doomed.wait() == -signal.SIGKILL
    run("publish", "--from", "-", "--to", embedded_log, stdin=starts("then", 1))
    assert [pool["jobs"] for pool in ask("pools", embedded_log)][1:] == [5000, 5000, 5000, 1]
    kept = sorted(int(job["job"]) for job in ask("jobs", embedded_log, "--worker", "doomed"))
    assert kept == list(range(len(kept)))


async def test_extreme_but_valid_input_is_served_saved_and_restored(kafka_log, workers):
    jobs = [
        {"job": str(n), "reserved": {"mem": 2**53 - 1, f"r{n % 5000}": 1}} for n in range(100_000)
    ]
    async with Producer(kafka_log, partitions=1) as producer:
        await producer.publish(
            event("resync", 1, complete=True, jobs=jobs),
            event("pool_reported", 2, in_use={"mem": -(2**63)}),
            event("worker_status", 3, status="UNAVAIL"),
            event("pool_reported", 4, in_use={"mem": -(2**63)}),
            event("round", 5, round=1),
        )
    async with open_log(parse_log(kafka_log), write=True) as log:
        await log.append([(0, b"n1", bytes(12 << 20))])  # It compresses to less than the limit.
    for restarted in False, True:
        worker = workers.start(kafka_log)
        async with Client(worker.url) as client:
            assert (await client.row(POOLS, "n1")).in_use["mem"] == 100_000 * (2**53 - 1)
            assert (await client.row(JOBS, "n1", "99999")).reserved["r4999"] == 1
        (row,) = (await eventually(lambda: output(kafka_log, "pools"))).values()
        assert avro.unpack(row)[1]["in_use"]["mem"] == 2**63 - 1
        worker.stop()
        assert ("is restored" in worker.output) == restarted
    (rejected,) = (await output(kafka_log, "rejected")).values()
    assert avro.unpack(rejected)[1]["reason"] == "too-large"
