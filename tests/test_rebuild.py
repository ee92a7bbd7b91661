"""Damage to the live fold, which no event can cause, and what the next round does about it."""

from dataclasses import fields
from inspect import isdatadescriptor
from types import NoneType

import pytest

from resledger.projections import FINDINGS, JOBS, POOLS, ROUNDS, Ledger
from resledger.projections.fold.facts import Job, Worker
from resledger.projections.fold.log_point import LogPoint
from resledger.projections.fold.pool import Pool

from support import event

LOG = [
    event("job_started", 1, "n1", job="a", reserved={"cpu": 2, "mem": 10}),
    event("job_started", 1, "n2", job="b", reserved={"cpu": 4}),
    event("rusage", 2, "n1", usage={"mem": {"a": 15}}),
    event("round", 3, round=1),
]
FACTS = {
    **dict.fromkeys(["started_at", "changed_at", "placed_offset", "placed_at"], 77),
    **dict.fromkeys(["suspended_at", "resumed_at"], 77),
    "labels": ("2_5", None, None, None, None),
    "devices": {"gpu": ("0",)},
    "first_hold": None,
    "billed": {"billing": 1},
    **dict.fromkeys(["is_rerun", "suspended", "double_booked", "estimated"], True),
}
ROUND = event("round", 9, round=2)


def corrections(ledger):
    return [found for found in ledger.rows(FINDINGS) if found.kind.endswith("-corrected")]


def tables(ledger):
    return ledger.rows(POOLS), ledger.rows(JOBS)


def corrupt_pool(shard):
    shard.pools["n1"].shift("mem", 7)


def corrupt_reserved(shard):
    shard.pools["n1"].shift("cpu", 0, 97_000_000)


def corrupt_job(shard):
    shard.pools["n1"].worker.jobs["a"].hold("cpu").reserved = 99


def corrupt_sample(shard):
    shard.pools["n1"].worker.jobs["a"].hold("mem").sample = 0


def lose_worker(shard):
    del shard.pools["n1"]


def invent_worker(shard):
    shard.pools["n0"] = Pool(Worker(), {"cpu": 1_000_000}, shard.counts)


@pytest.mark.parametrize(
    ("damage", "finding", "detail"),
    [
        (corrupt_pool, ("n1", "pool-corrected", ()), "in_use mem was off by +7"),
        (corrupt_reserved, ("n1", "pool-corrected", ()), "reserved cpu was off by +97"),
        (corrupt_job, ("n1", "job-corrected", ("a",)), "jobs differed"),
        (corrupt_sample, ("n1", "job-corrected", ("a",)), "jobs differed"),
        (lose_worker, ("n1", "job-corrected", ("a",)), "in_use cpu was off by -2"),
        (invent_worker, ("n0", "pool-corrected", ()), "in_use cpu was off by +1"),
    ],
)
def test_a_round_heals_a_worker_that_has_had_no_event_since_the_last(damage, finding, detail):
    ledger, healthy = Ledger().fold(LOG), tables(Ledger().fold(LOG))
    damage(ledger.shards[0])
    assert tables(ledger) != healthy
    assert tables(ledger.fold([ROUND])) == healthy
    (found,) = ledger.rows(FINDINGS)
    assert (found.worker, found.kind, found.jobs, found.offset) == (*finding, 4)
    assert detail in found.detail
    ledger.fold([event("round", 10, round=3)])
    assert [row.corrected for row in ledger.rows(ROUNDS)] == [0, 1, 0]


@pytest.mark.parametrize("fact", FACTS)
def test_a_round_compares_every_fact_of_a_job(fact):
    ledger = Ledger().fold(LOG)
    setattr(ledger.shards[0].pools["n1"].worker.jobs["a"], fact, FACTS[fact])
    assert [found.kind for found in corrections(ledger.fold([ROUND]))] == ["job-corrected"]


def test_that_is_every_fact_of_a_job():
    views = {"placed", "reserved", "samples", "alias", "account", "user", "partition", "qos"}
    views.add("holds")
    stored = {name for name, kind in vars(Job).items() if isdatadescriptor(kind)} - views
    assert stored == FACTS.keys()


@pytest.mark.parametrize("fact", [one.name for one in fields(Worker) if one.name != "jobs"])
def test_a_round_compares_every_fact_of_a_worker(fact):
    ledger, point = Ledger().fold(LOG), LogPoint(0, 0)
    worker = ledger.shards[0].pools["n1"].worker
    others = {int: 77, str: "CLOSED", dict: {"cpu": 1}, NoneType: point}
    setattr(worker, fact, "other" if fact == "reason" else others[type(getattr(worker, fact))])
    (found,) = corrections(ledger.fold([ROUND]))
    assert (found.kind, f"{fact} differed" in found.detail) == ("worker-corrected", True)


def test_the_healed_state_is_a_copy_so_the_same_damage_is_healed_again():
    ledger = Ledger().fold(LOG)
    for number in 2, 3:
        corrupt_job(ledger.shards[0])
        assert tables(ledger.fold([event("round", 9, round=number)])) == tables(Ledger().fold(LOG))


@pytest.mark.parametrize(
    "hidden",
    [
        event("job_finished", 4, job="a"),
        event("job_started", 4, job="c", reserved={"cpu": 1}),
        event("job_started", 4, "n3", job="c", reserved={"cpu": 1}),
        event("rusage", 4, usage={"mem": {"a": 40}}),
        event("worker_declared", 4, capacity={"cpu": 8}),
        event("worker_status", 4, status="RECONCILING"),
        event("worker_status", 4, status="REMOVED"),
    ],
)
def test_a_round_heals_an_event_hidden_from_the_live_fold(hidden):
    later = event("job_started", 5, job="d", reserved={"cpu": 16})
    ledger, healthy = Ledger().fold(LOG), tables(Ledger().fold([*LOG, hidden, later]))
    ledger.shards[0].rebuild.apply(len(LOG), hidden)
    ledger.shards[0].offset += 1
    assert tables(ledger.fold([later])) != healthy
    assert tables(ledger.fold([ROUND])) == healthy
    assert [found.worker for found in corrections(ledger)] == [hidden.worker]


def test_a_frozen_worker_is_left_alone_until_it_thaws():
    ledger = Ledger().fold(LOG)
    corrupt_pool(ledger.shards[0])
    corrupt_job(ledger.shards[0])
    damaged = tables(ledger.fold([event("worker_status", 4, status="UNAVAIL")]))
    assert tables(ledger.fold([ROUND])) == damaged
    assert ledger.rows(FINDINGS) == []
    assert ledger.rows(ROUNDS)[-1].frozen == 1
    ledger.fold([event("worker_status", 10, status="OK"), event("round", 11, round=3)])
    assert tables(ledger) == tables(Ledger().fold(LOG))
    assert len(ledger.rows(FINDINGS)) == 1


def test_a_round_sums_only_the_workers_that_changed():
    ledger = Ledger().fold(LOG)
    derived = ledger.shards[0].rebuild.workers
    before = {name: one.sums for name, one in derived.items()}
    ledger.fold([event("rusage", 4, usage={"mem": {"a": 40}}), ROUND])
    assert [name for name in derived if derived[name].sums is not before[name]] == ["n1"]
