"""Questions about the past: milestones and outlines spare most of the log and change no answer."""

import sqlite3
from contextlib import closing

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from hypothesis import given
from hypothesis import strategies as st

from resledger.api import Client
from resledger.projections import JOBS, POOLS
from resledger.projections.shard.shard import Shard
from resledger.schemas import JobFinished, JobStarted, Round
from resledger.schemas.batch import EventBatch
from resledger.streams import Producer
from resledger.streams.checkpoints import codec
from resledger.streams.checkpoints.retained import Milestones
from resledger.streams.checkpoints.time_index import TimeIndex
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka import topics
from resledger.streams.log.open import open_log, open_storage
from resledger.streams.replay.answer import answer
from resledger.streams.replay.reader import open_source
from resledger.streams.replay.replay import Moment
from resledger.streams.simulation.cluster import Workload, simulate

from support import ask, event, output, run

SHAPE = Workload(workers=50, steps=1900, jobs_per_worker=1, burst_chance=0)
EVENTS = list(simulate(SHAPE, seed=3))
ROUND_AT = {one.round: one.at for one in EVENTS if isinstance(one, Round)}
# Far down the log: a start that is dated early, and a scheduler that counts its rounds anew.
EVENTS.insert(-5000, JobStarted(ROUND_AT[100], "late", "a", {"cpu": 1}))
EVENTS.insert(-3000, Round(EVENTS[-3000].at, 7))
MOMENTS = [
    *(Moment(at=ROUND_AT[number] + 5) for number in (120, 250, 315)),
    *(Moment(round=number) for number in (7, 200)),
]


async def jobs_at(log, moments):
    async with open_source(parse_log(log)) as source:
        return [await answer(source, JOBS.query({}), moment) for moment in moments]


async def fold_all(log, workers, position):
    worker = workers.start(log)
    async with Client(worker.url) as client:
        await client.rows(POOLS, min_position=position)
    worker.stop()


async def delete_before(log, offset):
    if log.endswith(".db"):
        with closing(sqlite3.connect(log)) as db, db:
            db.execute("DELETE FROM events WHERE offset < ?", [offset])
    else:
        async with topics.admin_client(address := parse_log(log)) as admin:
            place = TopicPartition(address.topic("events"), 0)
            await admin.delete_records({place: RecordsToDelete(offset)})


async def test_the_past_is_answered_from_milestones_as_it_is_from_offset_0(log, workers):
    async with Producer(log, partitions=1) as producer:
        for half in EVENTS[:50_000], EVENTS[50_000:]:  # The second worker goes on with the first's.
            await producer.publish(*half)
            async with open_log(parse_log(log), write=True) as opened:
                position = await opened.append([(0, b"n01", b"rubbish")])
            await fold_all(log, workers, position)
    quick = await jobs_at(log, MOMENTS)
    assert all("late" in {job.worker for job in rows} for rows, _ in quick[:4])
    assert len(await output(log, "milestones")) == 3
    async with open_storage(parse_log(log), write=True) as storage:
        await storage.outputs.discard(["milestones"])
    assert await jobs_at(log, MOMENTS) == quick  # Their manifests are left, and passed over.
    run("reset", "--from", log)
    assert await jobs_at(log, MOMENTS) == quick
    await fold_all(log, workers, position)
    await delete_before(log, 20_000)
    assert await jobs_at(log, MOMENTS[:3] + MOMENTS[4:]) == quick[:3] + quick[4:]
    assert "offset 0" in run("jobs", "--from", log, "--at", ROUND_AT[9] / 1e6, status=1).stderr


async def test_milestones_of_several_partitions_change_no_answer(kafka_log, workers):
    async with Producer(kafka_log, partitions=2) as producer:
        await fold_all(kafka_log, workers, await producer.publish(*EVENTS))
    assert {key[:2] for key in await output(kafka_log, "milestones")} == {b"0/", b"1/"}
    quick = await jobs_at(kafka_log, MOMENTS)
    run("reset", "--from", kafka_log)
    assert await jobs_at(kafka_log, MOMENTS) == quick


async def test_what_is_dated_after_the_moment_is_not_read(embedded_log, workers):
    async with Producer(embedded_log) as producer:
        await fold_all(embedded_log, workers, await producer.publish(*EVENTS[:9000]))
    questions = [(command, "--at", ROUND_AT[3] / 1e6) for command in ("jobs", "usage")]
    before = [ask(command, embedded_log, *moment) for command, *moment in questions]
    with closing(sqlite3.connect(embedded_log)) as db, db:
        db.execute("DELETE FROM events WHERE offset BETWEEN 3000 AND 8000")
    assert [ask(command, embedded_log, *moment) for command, *moment in questions] == before


async def test_a_checkpoint_knows_its_latest_time_after_that_round_is_no_longer_kept(
    embedded_log, workers
):
    events = [
        event("worker_declared", 1, capacity={"cpu": 8}),
        event("worker_status", 2, status="REMOVED"),
        event("round", 90_000, round=0),  # Forgets the worker, but not as of any time before.
        *(event("round", 10 + number, round=number) for number in range(1, 1002)),
        event("worker_status", 2000, status="OK"),
    ]
    async with Producer(embedded_log) as producer:
        await fold_all(embedded_log, workers, await producer.publish(*events))
    assert ask("pools", embedded_log, "--at", 3000)[0]["capacity"] == {"cpu": 8}


def test_a_manifest_with_any_bit_flipped_is_passed_over():
    index = TimeIndex()
    index.note(0, EventBatch(0, [(0, Round(5, 1))], [], 600))
    saved = codec.save(codec.Checkpoint(Shard(), 1, codec.RecordFingerprint(0, 0), index))
    key, whole = saved.popitem()
    assert len(list(codec.manifests(0, {key: whole}))) == 1
    for bit in range(8 * len(whole)):
        damaged = (int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole))
        assert not list(codec.manifests(0, {key: damaged}))


class MemoryStore(dict):
    async def put(self, partition, records):
        self.update(records)


async def test_milestones_stay_few_and_evenly_spread_as_the_log_grows(embedded_log):
    store, shard, milestones = MemoryStore(), Shard(), Milestones(0)
    present = codec.Checkpoint(shard, 1, codec.RecordFingerprint(0, 0), TimeIndex())
    async with open_storage(parse_log(embedded_log), write=True) as storage:
        for shard.offset in range(0, 100_000_000, 25_000):
            await milestones.take_if_due(present, shard.offset)
            await milestones.write(storage.outputs, store)
    kept = {key: value for key, value in store.items() if value}
    offsets = sorted(manifest.offset for manifest in codec.manifests(0, kept))
    assert len(await output(embedded_log, "milestones")) == len(offsets) <= 101
    assert max(b - a for a, b in zip([0, *offsets], [*offsets, shard.offset])) < shard.offset / 30


@pytest.mark.parametrize("size", [1, 256])
@given(st.lists(st.tuples(st.integers(1, 400), st.integers(0, 9), st.booleans()), max_size=40))
def test_an_outline_never_hides_an_event(size, steps):
    index, placed, end = TimeIndex(size), [], 0
    for distance, number, is_round in steps:
        event = Round(number, number) if is_round else JobFinished(number, "n1", "a")
        index.note(end, EventBatch(0, [(end + distance // 2, event)], [], end + distance))
        placed.append((end + distance // 2, event))
        end += distance
    for offset, event in placed:
        assert not any(offset in gap for gap in index.dated_after(event.at, end))
        if isinstance(event, Round):
            assert not any(offset in gap for gap in index.without_round(event.round, end))
    assert sum(map(len, index.dated_after(-1, end))) == end
