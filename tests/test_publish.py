"""The producer, `resledger publish` and the simulator."""

import asyncio
import json
import sqlite3
import subprocess
from contextlib import closing
from itertools import pairwise

import pytest

from resledger.schemas import InvalidEvent, JobFinished, avro, now, to_json
from resledger.schemas.times import HOUR
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.open import open_log, open_storage

from support import RESLEDGER, SCENARIOS, ask, event, eventually, run

INCIDENT = next(path for path in SCENARIOS if path.stem == "tick-while-frozen")


def line(job, **change):
    return (
        json.dumps(to_json(event("job_started", 1, job=job, reserved={"cpu": 1})) | change) + "\n"
    )


def jobs(source):
    return [row["job"] for row in ask("jobs", source)]


def exported(log):
    return [
        json.loads(one) for one in run("publish", "--from", log, "--to", "-").stdout.splitlines()
    ]


@pytest.mark.parametrize(
    "invalid",
    [JobFinished(now() + 2 * HOUR, "n1", "a"), JobFinished(1, "", "a"), {"type": "round"}, "round"],
)
async def test_the_producer_appends_nothing_if_one_event_is_invalid(log, invalid):
    async with Producer(log) as producer:
        with pytest.raises(InvalidEvent):
            await producer.publish(json.loads(line("a")), invalid)
    assert jobs(log) == []


async def test_the_position_is_exact_and_concurrent_calls_keep_their_order(log):
    big = {"mem": {f"job-{n}": n for n in range(5000)}}
    calls = [
        [event("rusage", 30 * n + k, usage=big) for k in range(n % 3 * 6 + 1)] for n in range(9)
    ]
    async with Producer(log) as producer, open_log(parse_log(log)) as opened:
        await asyncio.gather(*(producer.publish(*events) for events in calls))
        assert producer.position == {p: end for p, end in (await opened.ends()).items() if end}
    assert exported(log) == [to_json(one) for events in calls for one in events]


async def test_a_push_or_tick_too_long_for_a_record_goes_in_parts_that_release_nothing(log, caplog):
    listed = [{"job": f"{n:040}", "reserved": {"cpu": 1}} for n in range(50_000)]
    async with Producer(log) as producer:
        await producer.publish(
            json.loads(line("a")), event("resync", 2, complete=True, jobs=listed)
        )
        ids = [job["job"] for job in listed]
        await producer.publish(event("rusage", 3, usage={"cpu": dict.fromkeys(ids, 2)}))
        with pytest.raises(InvalidEvent, match="a record holds at most 1,000,000"):
            await producer.publish(event("worker_declared", 3, capacity={}, devices={"x": ids}))
    assert "release nothing" in caplog.text
    assert ask("pools", log)[0]["in_use"] == {"cpu": 100_001}


def test_a_file_with_an_invalid_line_appends_nothing(log, tmp_path):
    source = tmp_path / "events.jsonl"
    source.write_text("".join(map(line, range(12_000))) + "\n" + line("x", reserved={"cpu": -1}))
    done = run("publish", "--from", source, "--to", log, status=2)
    assert "line 12002: `reserved`: `cpu`" in done.stderr
    assert jobs(log) == []


def test_a_file_as_windows_saves_it_reads_the_same(tmp_path):
    source = tmp_path / "EVENTS.JSONL"
    text = "\n \n".join(INCIDENT.read_text().splitlines()).replace("RECONCILING", "reconciling")
    source.write_text(text, "utf-8-sig", newline="\r\n")
    assert exported(source) == exported(INCIDENT)
    source.write_text(text, "utf-16")
    assert "line 1: the text is UTF-16" in run("pools", "--from", source, status=2).stderr


@pytest.mark.parametrize("ending", ["close", "terminate"])
async def test_standard_input_is_followed_and_a_bad_line_set_aside(log, ending):
    async with Producer(log):
        command = [*RESLEDGER, "publish", "--from", "-", "--to", log]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as publisher:
        publisher.stdin.write(line("a") + "oops\n" + line("b"))

        async def both_arrived():
            return jobs(log) == ["a", "b"]

        await eventually(both_arrived)
        publisher.stdin.close() if ending == "close" else publisher.terminate()
        assert publisher.wait(30) == 2
        (complaint,) = publisher.stderr.read().splitlines()
    assert complaint.startswith("Line 2: expected one JSON object")
    async with open_storage(parse_log(log)) as storage:
        (kept,) = [
            avro.unpack(value)[1]
            for value in (await storage.outputs.read_output("rejected")).values()
        ]
    assert (kept["source"], kept["offset"], kept["value"]) == ("stdin", 2, b"oops\n")


def test_a_bad_line_on_its_way_to_a_file_is_kept_beside_it(tmp_path):
    target = tmp_path / "out.jsonl"
    target.write_text(line("a").rstrip())
    run("publish", "--from", "-", "--to", target, stdin="oops\n" + line("b"), status=2)
    assert jobs(target) == ["a", "b"]
    assert (tmp_path / "out.jsonl.rejected").read_text() == "oops\n"


def test_export_and_import_keep_every_event_and_every_table(log, tmp_path):
    first = tmp_path / "first.jsonl"
    run("simulate", "--to", first, "--workers", 20, "--minutes", 5)
    with first.open("a") as more:
        more.write(SCENARIOS[0].read_text())
    chain = [first, log, tmp_path / "a.avro", tmp_path / "b.db", tmp_path / "c.jsonl"]
    for source, target in pairwise(chain):
        run("publish", "--from", source, "--to", target)
    assert sorted(map(str, exported(chain[-1]))) == sorted(map(str, exported(first)))
    for table in "pools", "jobs", "rounds", "counts":
        assert ask(table, chain[-1]) == ask(table, log) == ask(table, first) != []


async def test_an_export_keeps_each_event_on_its_side_of_a_round(kafka_log, tmp_path):
    async with Producer(kafka_log) as producer:
        before = [event("job_finished", 9, f"early{n}", job="a") for n in range(9)]
        after = [event("job_finished", 1, f"late{n}", job="a") for n in range(9)]
        await producer.publish(*before, event("round", 5, round=1), *after)
    kinds = [one.get("worker", "round")[:-1] for one in exported(kafka_log)]
    assert kinds == ["early"] * 9 + ["roun"] + ["late"] * 9


def test_an_avro_file_can_be_appended_to_and_a_cut_one_is_refused(tmp_path):
    target = tmp_path / "events.avro"
    for job in "ab":
        run("publish", "--from", "-", "--to", target, stdin=line(job))
    assert jobs(target) == ["a", "b"]
    target.write_bytes(target.read_bytes()[:-20])
    assert "not a whole Avro container" in run("pools", "--from", target, status=2).stderr


def test_someone_elses_database_is_left_alone(embedded_log):
    with closing(sqlite3.connect(embedded_log)) as db:
        db.execute("CREATE TABLE theirs (x)")
    done = run("publish", "--from", INCIDENT, "--to", embedded_log, status=2)
    assert "is not a resledger log" in done.stderr


def test_the_simulator_is_seeded_and_has_bursts_rejoins_and_resyncs():
    def simulated(seed):
        return run("simulate", "--to", "-", "--workers", 10, "--seed", seed).stdout

    text = simulated(1)
    assert text == simulated(1) != simulated(2)
    events = [json.loads(one) for one in text.splitlines()]
    assert sum(one["type"] == "job_started" and "_" in one["job"] for one in events) >= 40
    assert {"RECONCILING", "OK"} <= {one.get("status") for one in events}
    assert {"resync", "round", "rusage", "pool_reported"} <= {one["type"] for one in events}
