"""Workers' drift equals the audit's, `verify` can tell, and derived state can be derived again."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import replace

import msgspec

from resledger.api import Client
from resledger.projections import DRIFT, POOLS
from resledger.schemas import avro, encode
from resledger.streams import Producer

from faults import BUSY, faulty_log
from support import ask, event, eventually, output, run

EVENTS, _ = faulty_log(replace(BUSY, workers=20, steps=100), seed=5)
HALF = len(EVENTS) // 2


def by_key(episodes):
    return {tuple(one[column] for column in DRIFT.key): one for one in episodes}


async def topic_holds(log, wanted):
    records = await output(log, "drift")
    found = {
        tuple(msgspec.json.decode(key)): msgspec.to_builtins(avro.unpack(value)[1])
        for key, value in records.items()
    }
    return found == wanted


async def test_live_drift_equals_the_audit_across_a_kill(log, workers):
    service = workers.service(log, "--checkpoint-every", 0.5)
    async with Producer(log) as producer, Client(service[0].url) as client:
        for start in range(0, HALF, 200):
            await producer.publish(*EVENTS[start : min(HALF, start + 200)])
            await client.page(DRIFT, min_position=producer.position)
            await asyncio.sleep(0.1)
        still_open = by_key(ask("audit", log, status=3)["episodes"])
        assert any(one["resolved_at"] is None for one in still_open.values())
        await eventually(lambda: topic_holds(log, still_open))
        service[-1].kill()
        await producer.publish(*EVENTS[HALF:])
    restarted = workers.start(log)
    audit = ask("audit", log, status=3)
    assert len(audit["episodes"]) > 50
    async with Client(restarted.url) as client:
        rows = await client.rows(DRIFT, min_position=producer.position)
    assert by_key(msgspec.json.decode(msgspec.json.encode(rows))) == by_key(audit["episodes"])
    assert ask("audit", restarted.url, status=3) == audit
    await eventually(lambda: topic_holds(log, by_key(audit["episodes"])))


async def test_verify_agrees_while_events_keep_arriving(log, workers):
    url = workers.service(log)[0].url
    async with Producer(log) as producer:
        await producer.publish(*EVENTS[:HALF])
        verifying = asyncio.create_task(
            asyncio.to_thread(run, "verify", "--from", log, "--service", url)
        )
        for one in EVENTS[HALF:]:
            if verifying.done():
                break
            await producer.publish(one)
            await asyncio.sleep(0.005)
    said = (await verifying).stdout
    assert "rows equal the replay" in said
    assert int(said.split()[1].replace(",", "")) > 200


async def test_verify_names_the_first_difference_and_reset_puts_it_right(embedded_log, workers):
    starts = [event("job_started", 1, f"n{n}", job="a", reserved={"cpu": 2}) for n in (1, 2, 3)]
    async with Producer(embedded_log) as producer:
        await producer.publish(*starts)
    worker = workers.start(embedded_log)
    run("verify", "--from", embedded_log, "--service", worker.url)
    altered = encode(event("job_started", 1, "n2", job="a", reserved={"cpu": 5}))
    with closing(sqlite3.connect(embedded_log)) as db, db:
        db.execute("UPDATE events SET value = ? WHERE offset = 1", [altered])
    worker.stop()
    worker = workers.start(embedded_log)
    said = run("verify", "--from", embedded_log, "--service", worker.url, status=3).stdout
    assert "pools row n2, at position 0:3,topology:0" in said
    assert 'in_use: the service has {"cpu":2}, the replay {"cpu":5}' in said
    worker.stop()
    run("reset", "--from", embedded_log)
    run("verify", "--from", embedded_log, "--service", workers.start(embedded_log).url)


async def test_reset_discards_what_is_derived_and_workers_derive_it_again(log, workers):
    async def derive():
        worker = workers.start(log)
        async with Client(worker.url) as client:
            await client.page(POOLS, min_position=producer.position)
        assert "stop them first" in run("reset", "--from", log, status=1).stderr
        worker.stop()
        assert "is restored" not in worker.output
        return [await output(log, name) for name in ("pools", "drift")]

    async with Producer(log) as producer:
        await producer.publish(*EVENTS[:HALF])
    run("publish", "--from", "-", "--to", log, stdin="oops\n", status=2)
    first = await derive()
    assert all(first)
    run("reset", "--from", log)
    assert [await output(log, name) for name in ("pools", "drift", "checkpoints")] == [{}] * 3
    assert len(ask("rejected", log)) == 1
    assert await derive() == first
