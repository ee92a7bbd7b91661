"""`resledger archive`: what it moves, and that every reader still gets the whole log."""

import asyncio
import json
import os
import shutil
import sqlite3
from contextlib import aclosing, closing
from pathlib import Path
from random import Random

import pyarrow.parquet as pq
import pytest
from aiokafka import AIOKafkaProducer

from resledger.api import Client
from resledger.projections import JOBS
from resledger.schemas import avro, to_json
from resledger.schemas.errors import BadInput, Unavailable
from resledger.schemas.position import TOPOLOGY
from resledger.streams import Producer
from resledger.streams.history.folder import history_root
from resledger.streams.log import schema_registry
from resledger.streams.log.address import parse_log
from resledger.streams.log.archive.places import parse_place
from resledger.streams.log.open import open_log

from archives import FAR_FUTURE, append, files, first_live, move, publish, read, records, starts
from support import ROOT, ask, event, run


@pytest.fixture
def place(tmp_path):
    return tmp_path / "archive"


async def test_every_command_gives_the_same_answers(log, place, workers, tmp_path):
    run("simulate", "--to", log, "--workers", 8, "--minutes", 4, "--partitions", 3)
    await append(log, b"rubbish")
    exported = run("publish", "--from", log, "--to", "-").stdout
    number = next(one["round"] for one in map(json.loads, exported.splitlines()) if "round" in one)
    questions = [["usage"], ["rejected"], ["jobs", "--at-round", number]]
    answers = [ask(command, log, *rest) for command, *rest in questions]
    workers.start(log).stop()
    said = run("archive", "--from", log, "--to", "archive", "--before", "2026-01-01T00:03:00Z",
               cwd=tmp_path).stdout  # fmt: skip
    assert f"records to {place}, in " in said
    assert "It stopped at an event dated 2026-01-01T00:03:00" in said
    assert all(await first_live(log))
    assert [ask(command, log, *rest) for command, *rest in questions] == answers
    run("reset", "--from", log)
    run("verify", "--from", log, "--service", workers.start(log).url)
    run("publish", "--from", log, "--to", tmp_path / "backup.avro")
    shutil.rmtree(place)  # A backup does not need it.
    run("publish", "--from", tmp_path / "backup.avro", "--to", tmp_path / "restored.db")
    restored = run("publish", "--from", tmp_path / "restored.db", "--to", "-").stdout
    assert sorted(restored.splitlines()) == sorted(exported.splitlines())


async def test_only_a_beginning_dated_before_the_time_goes(log, place):
    await publish(log, [event("partition_defined", 1, partition="gpu", workers=["n1"])])
    await publish(log, [*starts([10, 5]), event("round", 11, round=1)])
    await append(log, b"rubbish", None, b"", avro.encode(*starts([FAR_FUTURE])))
    await publish(log, starts([12, 30, 0, 40]))
    await append(log, b"more rubbish", b"and more")
    whole = await records(log)
    for before, first in (5, 0), (12, 3), (13, 8), (30, 8), (31, 10), (50, 11), (FAR_FUTURE, 12):
        await move(log, place, before)
        assert (await first_live(log), await records(log)) == ([first], whole)
    assert not (await move(log, place, FAR_FUTURE)).files
    rows = pq.read_table(place).to_pylist()
    assert [tuple(row.values())[:4] for row in rows] == [one[:4] for one in whole[0][:12]]
    assert await publish(log, starts([60])) == {0: 14}


async def test_an_empty_log_has_nothing_to_archive(log, place):
    await publish(log, [])
    said = run("archive", "--from", log, "--to", place, "--before", FAR_FUTURE).stdout
    assert (said, place.exists()) == ("There is nothing to archive.\n", False)


async def test_any_span_is_read_as_before(embedded_log, place):
    random = Random(1)
    for size in [30] * 4500, [900_000] * 40, [30] * 10:
        await append(embedded_log, *map(random.randbytes, size))
    (whole, _) = (await records(embedded_log)).values()
    done = await move(embedded_log, place, FAR_FUTURE)
    assert len(done.files) == 3
    assert max(file.size for file in done.files) < 18 << 20
    edges = [0, 2000, 4504, *(file.end for file in done.files)]
    near = [edge + step for edge in edges for step in (-1, 0, 1) if edge + step >= 0]
    async with open_log(parse_log(embedded_log)) as opened:
        for start, end in [sorted(random.choices(near, k=2)) for _ in range(20)]:
            assert await read(opened, {0: start}, {0: end}) == {0: whole[start:end]}
        for ms in {one[1] for one in whole}:
            first = next(one[0] for one in whole if one[1] >= ms)
            assert await opened.appended_since([0], ms) == {0: first}


async def test_transactions_headers_and_the_registrys_mark_are_kept(
    kafka_log, broker, place, monkeypatch
):
    monkeypatch.setenv("RESLEDGER_KAFKA_TRANSACTION_WAIT", "0")
    address = parse_log(kafka_log)
    async with open_log(address, write=True, partitions=1) as opened:
        await opened.append([schema_registry.MARK])
    options = {"bootstrap_servers": broker, "transactional_id": address.topic("test")}
    async with AIOKafkaProducer(**options) as producer:

        async def begin(topic, one):
            await producer.begin_transaction()
            headers = [("trace", b"\xff"), ("trace", None)] * (one.at % 3 == 0)
            value = avro.encode(one)
            await producer.send_and_wait(address.topic(topic), value, b"n1", 0, headers=headers)

        for number, one in enumerate(starts(range(8))):
            await begin("events", one)
            await (producer.commit_transaction if number % 2 else producer.abort_transaction)()
        await begin("events", *starts([9]))
        await move(kafka_log, place, 2)
        assert await first_live(kafka_log) == [6]
        await producer.commit_transaction()
        # Readers could not see a note that this one hides, so nothing may be trimmed.
        await begin("topology", event("partition_removed", 1, partition="gpu"))
        with pytest.raises(Unavailable, match="open transaction"):
            await move(kafka_log, place, FAR_FUTURE)
        assert await first_live(kafka_log) == [6]
        await producer.abort_transaction()
    monkeypatch.delenv("RESLEDGER_KAFKA_TRANSACTION_WAIT")
    whole = await records(kafka_log)
    assert [(one[0], len(one[4])) for one in whole[0]] == [
        (2, 0),
        (6, 2),
        (10, 0),
        (14, 0),
        (16, 2),
    ]
    await move(kafka_log, place, FAR_FUTURE)
    assert (await first_live(kafka_log), await records(kafka_log)) == ([16], whole)
    async with open_log(address) as opened:
        assert await schema_registry.is_marked(opened)
        for start, end in (0, 2), (3, 6), (5, 12), (15, 17):
            wanted = [one for one in whole[0] if start <= one[0] < end]
            assert await read(opened, {0: start}, {0: end}) == {0: wanted}


@pytest.mark.parametrize("follows", [False, True])
async def test_a_reader_goes_on_when_its_place_is_trimmed_or_moved(log, place, tmp_path, follows):
    # Too much for a Kafka consumer to have fetched ahead.
    await publish(log, starts(range(2500)))
    for at in 3000, 4000:
        await append(log, *(Random(at + n).randbytes(900_000) for n in range(4)))
        await publish(log, starts(range(at, at + 10)))
    whole, seen = await records(log), []

    async def trim():
        await move(log, place, 10)
        await move(log, place, 2400)
        await move(log, place, 3005)

    async def relocate():
        await move(log, tmp_path / "elsewhere", FAR_FUTURE)
        shutil.rmtree(place)

    steps = [trim, relocate]
    async with open_log(parse_log(log)) as opened:
        end = None if follows else await opened.ends()
        async with aclosing(opened.read({0: 0}, end)) as batches:
            while len(seen) < len(whole[0]):
                seen += (await anext(batches)).records
                if steps:
                    await steps.pop(0)()
    assert not steps
    assert [(one.offset, one.value) for one in seen] == [(one[0], one[3]) for one in whole[0]]


async def test_a_partition_in_the_archive_does_not_hold_up_a_live_one(embedded_log, place):
    await append(embedded_log, *[b"rubbish"] * 20_000)
    await move(embedded_log, place, FAR_FUTURE)
    async with open_log(parse_log(embedded_log)) as opened:
        ends = await opened.ends()
        order = [batch.partition async for batch in opened.read({0: 0, TOPOLOGY: 0}, ends)]
    assert order.index(TOPOLOGY) < len(order) / 2


async def test_a_live_worker_and_producer_do_not_notice(log, place, workers):
    await publish(log, starts(range(100)))
    worker, count = workers.start(log, "--checkpoint-every", 0.1), 100
    async with Producer(log) as producer:
        for _ in range(2):
            moving = asyncio.create_task(move(log, place, FAR_FUTURE))
            while not moving.done():
                position = await producer.publish(*starts([count]))
                count += 1
                await asyncio.sleep(0.01)
            assert moving.result().files
    async with Client(worker.url) as client:
        assert len(await client.rows(JOBS, min_position=position)) == count
    worker.stop()
    await publish(log, starts([count, count + 1]))
    await move(log, place, FAR_FUTURE)  # Now the checkpoint's last record is in the archive.
    worker = workers.start(log)
    assert "is restored at offset" in worker.output
    run("verify", "--from", log, "--service", worker.url)


@pytest.mark.parametrize("released", [False, True])
async def test_an_embedded_log_shrinks_beside_a_worker(embedded_log, place, workers, released):
    if released:
        shutil.copy(ROOT / "tests" / "stored" / "25f5a68" / "ledger.db", embedded_log)
    await publish(embedded_log, [event("job_finished", 1, job="j" * 200)] * 10_000)
    worker, size = workers.start(embedded_log), Path(embedded_log).stat().st_size

    def format_number():
        with closing(sqlite3.connect(embedded_log)) as db:
            return db.execute("PRAGMA user_version").fetchone()[0]

    assert format_number() == 1
    await move(embedded_log, place, FAR_FUTURE)
    assert Path(embedded_log).stat().st_size < size / 10
    assert format_number() > 1  # Which release 0.1.0 refuses to open.
    await publish(embedded_log, starts([5]))
    run("verify", "--from", embedded_log, "--service", worker.url)
    worker.stop()


@pytest.mark.parametrize("mode", [0o600, 0o660])
async def test_those_who_may_read_an_embedded_log_may_read_its_archive(embedded_log, place, mode):
    await publish(embedded_log, starts(range(3)))
    Path(embedded_log).chmod(mode)
    if os.geteuid() == 0:
        os.chown(embedded_log, 4321, 8765)
    for to in place, place.with_name("second"):
        await move(embedded_log, to, FAR_FUTURE)
        both = (path.stat() for path in (Path(embedded_log), *files(to)))
        log, archived = ((one.st_mode, one.st_uid, one.st_gid) for one in both)
        assert archived == log


async def test_publishing_again_finds_the_archived_events(log, place, tmp_path):
    lines = [json.dumps(to_json(one)) + "\n" for one in starts(range(10))]
    (file := tmp_path / "events.jsonl").write_text("".join(lines))
    await publish(log, starts(range(8)))
    await move(log, place, 5)
    assert "already held 8 records" in run("publish", "--from", file, "--to", log).stdout
    assert len((await records(log))[0]) == 10
    shutil.rmtree(place)
    assert "is missing" in run("publish", "--from", file, "--to", log, status=1).stderr
    # A pipe's events would be lost, so they are appended.
    assert "is missing" in run("publish", "--from", "-", "--to", log, stdin=lines[0]).stderr
    assert await publish(log, starts([20])) == {0: 12}


@pytest.mark.parametrize(
    ("to", "words"),
    [
        ("s3://bucket/x?secret_key=hunter2", "cannot hold credentials"),
        ("s3:/bucket", "is not a folder or s3://"),
        ("s3://bucket/../x", "is not a folder or s3://"),
        ("gs://bucket", "is not a folder or s3://"),
        ("old.db", "is not a folder or s3://"),
        ("", "is not a folder or s3://"),
        ("unmounted/archive", "unmounted does not exist"),
        (__file__, "is a file"),
    ],
)
def test_a_bad_place_is_refused(to, words):
    with pytest.raises(BadInput, match=words):
        parse_place(to)


def test_a_secret_in_a_place_is_not_printed(embedded_log):
    arguments = "--from", embedded_log, "--to", "s3://key:hunter2@bucket/x", "--before", 1
    said = run("archive", *arguments, status=2).stderr
    assert "cannot hold credentials" in said
    assert "hunter2" not in said


async def test_the_folder_that_reset_deletes_is_no_place(log, tmp_path):
    await publish(log, starts(range(3)))
    (history := history_root(parse_log(log))).mkdir(parents=True)
    (link := tmp_path / "link").symlink_to(history)
    for place in history, history / "archive", link:
        with pytest.raises(BadInput, match="`reset` deletes it"):
            await move(log, place, FAR_FUTURE)
    assert await first_live(log) == [0]


def test_a_log_that_does_not_exist_is_not_created(log, place):
    for _ in range(2):
        run("archive", "--from", log, "--to", place, "--before", 1, status=2)
