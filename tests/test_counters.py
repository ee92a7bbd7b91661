"""A counter is audited as a machine is, and never counted as one."""

from urllib.request import urlopen

import pytest
from msgspec.structs import replace

from resledger.api.client import Client
from resledger.projections import (
    ACCOUNTS,
    DRIFT,
    FINDINGS,
    JOBS,
    PARTITIONS,
    POOLS,
    ROUNDS,
    Ledger,
    assert_no_drift,
    audit_events,
)
from resledger.projections.tables.fit import FIT, FitRequest
from resledger.schemas import avro
from resledger.streams import Producer
from resledger.streams.outputs import episode_message, pool_message

from support import event


def declare(worker, kind, at=0, **capacity):
    return replace(event("worker_declared", at, worker, capacity=capacity), kind=kind)


def start(at, worker, job="a", **more):
    return event("job_started", at, worker, job=job, reserved={"cpu": 5437}, **more)


def reports(worker, *figures, since=10, every=10, **more):
    return [
        event("pool_reported", since + every * n, worker, in_use={"cpu": figure}, **more)
        for n, figure in enumerate(figures)
    ]


def by_time(*events):
    return sorted(events, key=lambda one: one.at)


CLUSTER = [
    event("partition_defined", 0, partition="p", workers=["n1", "ml"], accounts=["ml"]),
    declare("n1", "machine", cpu=6000),
    declare("ml", "account", cpu=9000),
    *(start(1, worker, account="ml", partition="p") for worker in ("n1", "ml")),
    event("worker_status", 2, "ml", status="RECONCILING"),
    event("round", 3, round=1),
]


def test_only_machines_count_in_partitions_accounts_fit_and_rounds():
    ledger = Ledger(2).fold(CLUSTER)
    [partition], [account], [marker] = map(ledger.rows, (PARTITIONS, ACCOUNTS, ROUNDS))
    for row in partition, account:
        assert (row.capacity, row.in_use, row.frozen) == ({"cpu": 6000}, {"cpu": 5437}, {})
    assert (partition.workers, partition.frozen_workers, marker.workers, marker.frozen) == (
        1,
        0,
        1,
        0,
    )
    query = FIT.query({}, arguments=FitRequest("ml", "p", {"cpu": 1}, 0))
    assert [row.worker for row in ledger.answer(query)] == ["n1"]
    for table in POOLS, JOBS:
        assert [(row.worker, row.kind) for row in ledger.rows(table)] == [
            ("ml", "account"),
            ("n1", "machine"),
        ]


async def test_metrics_count_them_apart(embedded_log, workers):
    async with Producer(embedded_log) as producer:
        position = await producer.publish(*CLUSTER)
    async with Client(url := workers.start(embedded_log).url) as client:
        assert len(await client.rows(JOBS, kind="machine", min_position=position)) == 1
    lines = set(urlopen(f"{url}/metrics").read().decode().splitlines())
    assert {
        "resledger_workers 1.0",
        "resledger_counters 1.0",
        "resledger_frozen_workers 0.0",
    } <= lines


def test_of_counters_only_a_license_is_over_capacity_and_only_if_it_declares_one():
    ledger = Ledger().fold([declare("q", "license", gpu=1), start(1, "q")])
    assert ledger.rows(FINDINGS) == []
    for at, (kind, capacity, found) in enumerate(
        [
            ("license", {"cpu": 0}, ["cpu in use is 5437 of 0"]),
            ("quota", {"cpu": 0}, []),
            ("license", {}, []),
            ("machine", {}, ["cpu in use is 5437 of 0"]),
        ]
    ):
        ledger.fold([declare("q", kind, 2 + at, **capacity)])
        assert [one.detail for one in ledger.rows(FINDINGS)] == found


@pytest.mark.parametrize(
    ("kind", "found"),
    [
        (
            "machine",
            {"account-not-admitted", "device-shared", "device-undeclared", "reserved-for-others"},
        ),
        ("queue", set()),
    ],
)
def test_where_a_job_runs_is_judged_only_on_its_machine(kind, found):
    placed = {"account": "bio", "partition": "p", "devices": {"gpu": ["0"]}}
    events = [
        event("partition_defined", 0, partition="p", workers=["w"], accounts=["ml"]),
        event(
            "reservation_defined",
            0,
            reservation="r",
            workers=["w"],
            accounts=["ml"],
            start=0,
            end=99,
        ),
        declare("w", kind, cpu=20_000),
        *(start(1, "w", job, **placed) for job in "ab"),
    ]
    assert {one.kind for one in Ledger().fold(events).rows(FINDINGS)} == found


def test_a_counter_drifts_as_a_machine_does_and_the_topics_say_which_it_is():
    leak = by_time(
        start(1, "w"), event("job_finished", 15, "w", job="a"), *reports("w", *[5437] * 4)
    )
    ledger = Ledger().fold([declare("w", "license"), *leak])
    [episode] = ledger.rows(DRIFT)
    assert (episode.kind, episode.cause, episode.job) == ("license", "missed-release", "a")
    for _, _, record in episode_message(0, episode), pool_message(ledger.shards[0], "w"):
        assert avro.unpack(record)[1]["kind"] == "license"


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize(
    ("kinds", "paired"),
    [(("machine", "machine"), True), (("account", "account"), True), (("machine", "quota"), False)],
)
def test_only_workers_of_one_kind_are_mistaken_for_each_other(kinds, paired, is_moved):
    events = by_time(
        *map(declare, "xy", kinds),
        start(1, "x"),
        event("job_finished", 14, "x", job="a"),
        *[start(14, "y")] * is_moved,
        *reports("x", *[5437] * 4),
        *reports("y", 0, *[0 if is_moved else -5437] * 3),
    )
    episodes = audit_events(events).episodes
    assert [one.cause == "wrong-worker" for one in episodes] == [paired] * 2
    if paired and is_moved:
        with pytest.raises(AssertionError, match="when job a moved from x to y"):
            assert_no_drift(events)


def test_reports_that_are_in_order_get_no_benefit_of_lag():
    """The counter is one job behind as equal jobs end, just as a report that lags would be."""

    def audit(**more):
        events = [start(1, "w", job) for job in "abcd"]
        events += [event("job_finished", 2 + n / 10, "w", job=job) for n, job in enumerate("abcd")]
        figures = [5437 * jobs for jobs in (4, 4, 3, 2, 1)]
        return audit_events(
            by_time(*events, *reports("w", *figures, since=1.95, every=0.1, **more))
        )

    assert audit().episodes == []
    [episode] = audit(in_order=True).episodes
    assert (episode.cause, episode.job, episode.peak) == ("missed-release", "a", 5437)
