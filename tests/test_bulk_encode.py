"""Encoding in bulk gives the bytes that fastavro gives, or leaves the event to it.

A repeated publish is known by its bytes, so it is not enough that they decode alike.
"""

import subprocess
import sys
from contextlib import suppress

import msgspec
import pyruhvro
import pytest
from hypothesis import given

from resledger.schemas import InvalidEvent, avro, decode, encode, to_json
from resledger.schemas.amount_fields import is_whole, with_amounts
from resledger.schemas.bulk_encode import EVENTS_WORTH_LOADING, encode_many
from resledger.schemas.events import plain_fields
from resledger.streams import Producer

from strategies import logs, variants
from support import RELEASED, ask, event, run

ENOUGH = 200
FINISH = event("job_finished", 1, job="a")


@pytest.fixture(autouse=True, scope="module")
def loaded():
    encode_many([FINISH] * EVENTS_WORTH_LOADING)


def alone(one):
    with suppress(InvalidEvent):
        return encode(one)


def in_bulk(one, beside):
    return encode_many([one, *[beside] * ENOUGH])[0]


def starts(count):
    return [event("job_started", n, job=str(n), reserved={"cpu": n % 9}) for n in range(count)]


@given(logs())
def test_all_events_with_whole_amounts_are_written_in_bulk(events):
    wanted = [encode(one) if is_whole(plain_fields(one)) else None for one in events]
    assert encode_many(events * ENOUGH) == wanted * ENOUGH


@pytest.mark.parametrize("name", [name for name in RELEASED if "record" in RELEASED[name]])
def test_each_field_has_the_same_bytes_and_limits_in_bulk(name):
    released = decode(bytes.fromhex(RELEASED[name]["record"]))
    kind, fields = type(released), with_amounts(plain_fields(released), lambda _, n: int(n))
    valid, outcomes = msgspec.convert(fields, kind), set()
    del fields["type"]
    for changed in variants(msgspec.json.decode(msgspec.json.encode(fields))):
        if isinstance(changed, dict) and changed.keys() == fields.keys():
            one = kind(**changed)  # Which checks nothing.
            record = alone(one) if is_whole(changed) else None
            assert encode_many([one] * ENOUGH + [valid]).count(record) >= ENOUGH, changed
            outcomes.add(record is None)
    assert outcomes == {True, False}


@pytest.mark.parametrize("wrong", [1.9, 1.0, True, "1", None, 2**63])
def test_nothing_is_rounded_or_converted_into_a_time(wrong):
    assert in_bulk(msgspec.structs.replace(FINISH, at=wrong), FINISH) is None


@pytest.mark.parametrize("wrong", ["\udcff", "é" * 513, 7, None])
def test_nothing_is_converted_into_a_name(wrong):
    assert in_bulk(msgspec.structs.replace(FINISH, job=wrong), FINISH) is None


def test_a_long_map_is_one_block_as_it_is_for_fastavro():
    tick = event("rusage", 1, usage={"mem": {f"job{n}": n << 20 for n in range(2000)}})
    assert in_bulk(tick, tick) == encode(tick)


def test_nothing_is_taken_from_a_pyruhvro_that_differs_from_fastavro(monkeypatch):
    write = pyruhvro.serialize_record_batch
    monkeypatch.setattr(
        pyruhvro, "serialize_record_batch", lambda *given: [one[::-1] for one in write(*given)]
    )
    assert encode_many(starts(ENOUGH)) == [None] * ENOUGH


def test_a_fork_of_a_program_that_has_published_much_can_publish_more(tmp_path):
    program = """
import asyncio, multiprocessing, sys
from resledger.schemas import JobStarted
from resledger.streams import Producer

async def publish(log):
    async with Producer(log) as producer:
        await producer.publish(*(JobStarted(1, "n1", str(n), {}) for n in range(12_000)))

asyncio.run(publish("parent.db"))
child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(publish("child.db")))
child.start()
child.join(30)
child.kill()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert len(ask("jobs", tmp_path / "child.db")) == 12_000


async def test_a_file_that_was_published_one_by_one_is_not_stored_again_in_bulk(tmp_path):
    events, log, file = starts(15_000), tmp_path / "log.db", tmp_path / "events.jsonl"
    async with Producer(log) as producer:
        for first in range(0, len(events), 100):
            await producer.publish(*events[first : first + 100])
    file.write_bytes(b"\n".join(msgspec.json.encode(to_json(one)) for one in events))
    assert "already held 15,000" in run("publish", "--from", file, "--to", log).stdout


def test_a_line_that_is_too_large_is_named_among_many(tmp_path):
    events, log, file = starts(15_000), tmp_path / "log.db", tmp_path / "events.jsonl"
    devices = {"gpu": [f"{n:0500}" for n in range(avro.MAX_RECORD_BYTES // 500)]}
    events[12_344] = event("job_started", 1, job="a", reserved={}, devices=devices)
    file.write_bytes(b"\n".join(msgspec.json.encode(to_json(one)) for one in events))
    refusal = run("publish", "--from", file, "--to", log, status=2).stderr
    assert "line 12345: the job_started event takes" in refusal
    assert ask("jobs", log) == []
