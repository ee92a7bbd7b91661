"""No query's cost grows with the square of the cluster's size."""

import time

import pytest

from resledger.projections import ACCOUNTS, FINDINGS, PARTITIONS, Ledger
from resledger.projections.tables.fit import FIT, FitRequest

from support import event


def job(name, worker="n1", account="a", devices=()):
    fields = {"reserved": {"cpu": 1}, "account": account, "devices": {"gpu": devices}}
    return event("job_started", 2, worker, job=name, **fields)


def reservation(name, workers, devices):
    fields = {"workers": workers, "accounts": ["admin"], "devices": {"gpu": devices}}
    return event("reservation_defined", 1, reservation=name, start=0, end=9, **fields)


def partition(name, workers, accounts=None):
    return event("partition_defined", 1, partition=name, workers=workers, accounts=accounts)


def shared_devices(names):
    return [reservation("r", ["n1"], names), job("a", devices=names), job("b", devices=names)]


def a_reservation_for_each_job(names):
    return [e for n in names for e in (reservation(n, ["n1"], [n]), job(n, devices=[n]))]


def one_reservation_of_every_device(names):
    jobs = (job("a", n, devices=[n]) for n in names)
    return [partition("p", names), reservation("r", names, names), *jobs]


def a_partition_for_each_account(names):
    own = (e for n in names for e in (partition(n, [n], [n]), job("a", n, account=n)))
    return [partition("p", names[::2]), *own]


def cost(events, table):
    """CPU time, which other processes do not add to."""
    ledger, times = Ledger().fold(events), []
    query = table.query({}, arguments=FitRequest("a", "p", {"gpu": 1}, 5))
    for _ in range(3):
        began = time.process_time()
        assert ledger.answer(query)
        times.append(time.process_time() - began)
    return min(times)


@pytest.mark.parametrize(
    ("cluster", "table"),
    [
        (shared_devices, FINDINGS),
        (a_reservation_for_each_job, FINDINGS),
        (one_reservation_of_every_device, FINDINGS),
        (one_reservation_of_every_device, FIT),
        (a_partition_for_each_account, PARTITIONS),
        (a_partition_for_each_account, ACCOUNTS),
    ],
    ids=lambda one: getattr(one, "name", None),
)
def test_forty_times_the_size_costs_far_less_than_its_square(cluster, table):
    small, large = (cost(cluster([f"x{n}" for n in range(size)]), table) for size in (250, 10_000))
    assert large / small < 40**2 / 5
