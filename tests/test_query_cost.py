"""Queries at sizes where a cost that grows with the square would exceed the tests' time limit."""

from resledger.projections import ACCOUNTS, FINDINGS, PARTITIONS, Ledger
from resledger.projections.tables.fit import FIT, FitRequest

from support import event

NAMES = [f"x{number:05}" for number in range(50_000)]


def job(name, worker="n1", account="a", devices=()):
    fields = {"reserved": {"cpu": 1}, "account": account, "devices": {"gpu": devices}}
    return event("job_started", 2, worker, job=name, **fields)


def reservation(name, workers, devices):
    fields = {"workers": workers, "accounts": ["admin"], "devices": {"gpu": devices}}
    return event("reservation_defined", 1, reservation=name, start=0, end=9, **fields)


def partition(name, workers, accounts=None):
    return event("partition_defined", 1, partition=name, workers=workers, accounts=accounts)


def test_devices_that_are_shared_and_reserved():
    names = [name + suffix for name in NAMES for suffix in "abcd"]
    events = reservation("r", ["n1"], names), job("a", devices=names), job("b", devices=names)
    shared, *reserved = Ledger().fold(events).rows(FINDINGS)
    assert (shared.jobs, shared.detail.count("2 jobs hold")) == (("a", "b"), 10)
    assert [row.detail.count("gpu") for row in reserved] == [len(names)] * 2


def test_a_reservation_for_each_job_of_one_worker():
    events = (e for n in NAMES for e in (reservation(n, ["n1"], [n]), job(n, devices=[n])))
    assert [row.detail for row in Ledger().fold(events).rows(FINDINGS)] == [
        f"reservation {name} holds gpu {name}, not for a" for name in NAMES
    ]


def test_one_reservation_of_every_workers_devices():
    jobs = (job("a", name, devices=[name]) for name in NAMES)
    ledger = Ledger().fold([partition("p", NAMES), reservation("r", NAMES, NAMES), *jobs])
    assert [row.worker for row in ledger.rows(FINDINGS)] == NAMES
    rows = ledger.answer(FIT.query({}, arguments=FitRequest("a", "p", {"gpu": 1}, 5)))
    assert [row.worker for row in rows if row.reason.endswith("49999 held by r")] == NAMES


def test_a_partition_for_each_account_beside_one_for_all():
    own = (e for n in NAMES for e in (partition(n, [n], [n]), job("a", n, account=n)))
    ledger = Ledger().fold([partition("p", NAMES[::2]), *own])
    assert [row.workers for row in ledger.rows(PARTITIONS)] == [25_000] + [1] * 50_000
    assert [row.free["cpu"] for row in ledger.rows(ACCOUNTS)] == [-25_000, -25_001] * 25_000
