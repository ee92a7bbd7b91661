"""Events that are as wide as they may be."""

import json
import os

import msgspec

from resledger.projections import COUNTS, JOBS, Ledger
from resledger.projections.shard.state import save_shard

from support import event, run


def names(batch):
    return [f"r{batch}-{n}" for n in range(256)]


def test_ticks_cannot_give_a_job_over_256_resources():
    ticks = [event("rusage", 2 + k, usage={r: {"a": 1} for r in names(k)}) for k in range(3)]
    ledger = Ledger().fold([event("job_started", 1, job="a", reserved={"cpu": 1}), *ticks])
    assert [len(job.charge) for job in ledger.rows(JOBS)] == [256]
    assert [(row.reason, row.count) for row in ledger.rows(COUNTS)] == [
        ("ignored-sample-too-many", 513)
    ]


def test_nor_can_resyncs_that_keep_its_samples():
    events = []
    for k in range(3):
        listed = {"job": "a", "reserved": dict.fromkeys(names(k), 1)}
        events.append(event("resync", 2 * k, complete=True, jobs=[listed]))
        events.append(event("rusage", 2 * k + 1, usage={r: {"a": 2} for r in names(k)}))
    assert [job.charge for job in Ledger().fold(events).rows(JOBS)] == [dict.fromkeys(names(2), 2)]


def test_the_widest_job_ends_without_damage_to_memory(tmp_path):
    """Python's debugging allocator stops at a write outside a block."""
    job = {"worker": "n1", "job": "a"}
    sampled, reserved = names(0)[:128], names(1)[:128]
    events = [
        {"type": "job_started", "at": 1, **job, "reserved": dict.fromkeys(reserved, 1)},
        {"type": "rusage", "at": 2, "worker": "n1", "usage": {one: {"a": 2} for one in sampled}},
        {"type": "job_finished", "at": 5, **job},
    ]
    (path := tmp_path / "wide.jsonl").write_text("\n".join(map(json.dumps, events)))
    env = {**os.environ, "PYTHONMALLOC": "debug"}
    (row,) = json.loads(run("usage", "--from", path, "--format", "json", env=env).stdout)
    assert row["charged_seconds"] == dict.fromkeys(sampled, 6) | dict.fromkeys(reserved, 4)


def test_wide_reports_take_room_in_proportion_to_their_width():
    def saved(width):
        reports = [
            event("pool_reported", 1 + k / 100, in_use=dict.fromkeys(names(0)[:width], k + 1))
            for k in range(10)
        ]
        return len(msgspec.json.encode([*save_shard(Ledger().fold(reports).shards[0])]))

    assert saved(256) < 10 * saved(32) < 550_000
