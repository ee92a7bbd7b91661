"""Partitions, accounts, reservations and the findings about them."""

import asyncio
from datetime import datetime

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resledger.api import Client
from resledger.projections import ACCOUNTS, FINDINGS, PARTITIONS, POOLS, Ledger
from resledger.projections.tables.fit import FIT, FitRequest, parse_need
from resledger.schemas import BadInput, micros
from resledger.schemas.json_form import parse_line
from resledger.streams import Producer

from support import SCENARIOS, ask, event, expected, run

GROWING = next(path for path in SCENARIOS if path.stem == "growing-topology")
EVENTS = [parse_line(line) for line in GROWING.read_text().splitlines()]
GPUS = {"capacity": {"cpu": 8, "gpu": 2}, "devices": {"gpu": ["GPU-5f1c", "MIG-1/2"]}}


def fits(ledger, account, partition, need, at):
    request = FitRequest(account, partition, parse_need(need), micros(at))
    return {row.worker: row.reason for row in ledger.answer(FIT.query({}, arguments=request))}


@pytest.mark.parametrize("case", expected(GROWING)["fit"])
def test_the_scenarios_fit_from_a_file(case):
    asked = [
        part
        for name in ("at", "account", "partition", "need")
        for part in (f"--{name}", case[name])
    ]
    rows = ask("fit", GROWING, *asked)
    assert {row["worker"]: row["fits"] for row in rows} == case["fits"]
    assert all((row["reason"] is None) == row["fits"] for row in rows)


async def test_the_scenarios_fit_and_totals_from_running_workers(log, workers):
    service, waiting = workers.service(log), list(EVENTS)
    async with Producer(log) as producer:
        for case in expected(GROWING)["fit"]:
            while waiting and waiting[0].at <= micros(case["at"]):
                await producer.publish(waiting.pop(0))
            for worker in service:
                async with Client(worker.url) as client:
                    rows = await client.fit(
                        *(case["account"], case["partition"], parse_need(case["need"])),
                        at=datetime.fromisoformat(case["at"]),
                        min_position=producer.position,
                    )
                    assert {row.worker: row.fits for row in rows} == case["fits"]
                    with pytest.raises(BadInput, match="no partition 'old'"):
                        await client.fit("a", "old", {"cpu": 1})
    url, now = service[0].url, ["--account", "owner", "--partition", "new", "--need", "gpu=4"]
    for command in ["partitions"], ["accounts"], ["usage"], ["changes"], ["fit", *now]:
        assert ask(command[0], url, *command[1:]) == ask(command[0], GROWING, *command[1:]) != []
    assert ask("pools", url, "--at-round", 1) == ask("pools", GROWING, "--at-round", 1)
    async with aiohttp.ClientSession() as session, session.get(url + "/v1/fit?need=x") as response:
        assert (await response.json())["detail"] == "fit needs account and partition"


def test_every_reason_that_a_worker_does_not_fit():
    def reservation(name, workers, **more):
        fields = {"workers": workers, "accounts": ["admin"], "start": 0, "end": 100, **more}
        return event("reservation_defined", 1, reservation=name, **fields)

    ledger = Ledger().fold(
        [
            event("partition_defined", 1, partition="p", workers="n[1-9]", accounts=["ml"]),
            *(event("worker_declared", 1, f"n{n}", **GPUS) for n in range(1, 8)),
            event("worker_status", 2, "n2", status="CLOSED"),
            event("job_started", 2, "n3", job="a", reserved={"cpu": 7}),
            reservation("whole", ["n4"]),
            reservation("one", ["n5", "n6"], devices={"gpu": ["MIG-1/2", "absent"]}),
            reservation("same", ["n6"], devices={"gpu": ["MIG-1/2"]}),
            event(
                "job_started", 2, "n6", job="b", reserved={"gpu": 1}, devices={"gpu": ["MIG-1/2"]}
            ),
            event("worker_status", 2, "n7", status="REMOVED"),
        ]
    )
    assert fits(ledger, "ml", "p", "cpu=2,gpu=2", 99) == {
        "n1": None,
        "n2": "it is CLOSED",
        "n3": "cpu needs 2 and has 1 free",
        "n4": "reservation whole holds it",
        "n5": "gpu needs 2 and has 1 free, and 1 held by one",
        "n6": "gpu needs 2 and has 1 free",
    }
    assert fits(ledger, "ml", "p", "gpu=1", 99)["n6"] is None
    assert fits(ledger, "ml", "p", "gpu=2", 100)["n4"] is None
    assert fits(ledger, "bio", "p", "cpu=1", 100)["n1"] == "partition p does not admit account bio"


def test_a_partition_follows_its_pools_and_an_account_its_jobs():
    ledger = Ledger().fold(
        [
            event("partition_defined", 1, partition="all", workers="n[1-3]"),
            event(
                "partition_defined", 1, partition="some", workers=["n2", "n2"], accounts=["idle"]
            ),
            *(event("worker_declared", 1, name, capacity={"cpu": 8}) for name in ("n1", "n2", "x")),
            event("job_started", 2, "n1", job="a", reserved={"cpu": 1}, account="ml"),
            event("job_started", 2, "n2", job="b", reserved={"cpu": 8}),
            event("rusage", 3, "n1", usage={"cpu": {"a": 2}}),
            event("worker_status", 4, "n2", status="RECONCILING"),
            event("job_started", 5, "n2", job="c", reserved={"cpu": 4}, account="ml"),
        ]
    )

    def cpus(row, *figures):
        return [getattr(row, figure).get("cpu") for figure in figures]

    whole, some = ledger.rows(PARTITIONS)
    assert (whole.workers, whole.unknown_workers, whole.frozen_workers) == (2, 1, 1)
    assert cpus(whole, "capacity", "in_use", "free", "frozen", "frozen_capacity") == [
        16,
        10,
        6,
        8,
        8,
    ]
    assert cpus(some, "capacity", "in_use", "free") == [8, 8, 0]
    figures = "reserved", "in_use", "frozen", "capacity", "free"
    assert {row.account: cpus(row, *figures) for row in ledger.rows(ACCOUNTS)} == {
        None: [8, 8, 8, 16, 6],
        "idle": [None, None, None, 16, 6],
        "ml": [5, 6, 4, 16, 6],
    }


def start(at, job, **more):
    return event("job_started", at, job=job, **{"reserved": {"cpu": 1}, **more})


def push(at, *jobs):
    return event(
        "resync", at, complete=True, jobs=[{"job": j, "reserved": {"cpu": 1}} for j in jobs]
    )


MIG = {"gpu": ["MIG-1/2"]}
ADMIN = {"workers": ["n1"], "accounts": ["admin"], "start": 0, "end": 50}


@pytest.mark.parametrize(
    ("kind", "jobs", "causing", "clearing"),
    [
        ("device-shared", ("a", "b"), [start(2, "b", devices=MIG)], event("job_finished", 9, job="a")),
        ("device-undeclared", ("b",), [start(2, "b", devices={"gpu": ["7"]})],
            event("worker_declared", 9, capacity={"cpu": 8}, devices={"gpu": ["7", "MIG-1/2"]})),
        ("over-capacity", ("a",), [event("rusage", 2, usage={"cpu": {"a": 9}, "io": {"a": 1}})],
            event("rusage", 9, usage={"cpu": {"a": 8}})),
        ("account-not-admitted", ("b",),
            [event("partition_defined", 1, partition="p", workers=[], accounts=["ml"]),
             start(2, "b", account="bio", partition="p")],
            event("partition_defined", 9, partition="p", workers=[])),
        ("reserved-for-others", ("b",),
            [event("reservation_defined", 1, reservation="r", devices={"gpu": ["GPU-5f1c"]}, **ADMIN),
             start(2, "b", account="ml", devices={"gpu": ["GPU-5f1c"]})],
            event("round", 50, round=1)),
        ("jobs-lost", ("a",), [push(2)], event("job_finished", 9, job="a")),
        ("jobs-lost", ("a",), [push(2)], push(9)),
        ("jobs-adopted", ("b",), [push(2, "a", "b")], event("job_finished", 9, job="b")),
        ("long-freeze", ("a",),
            [event("worker_status", 2, status="UNAVAIL"), event("round", 603, round=1)],
            event("worker_status", 700, status="OK")),
    ],
)  # fmt: skip
def test_a_finding_says_where_it_began_and_goes_when_it_no_longer_holds(
    kind, jobs, causing, clearing
):
    ledger = Ledger().fold([event("worker_declared", 0, **GPUS), start(1, "a", devices=MIG)])
    assert ledger.rows(FINDINGS) == []
    ledger.fold([*causing, event("worker_declared", 3, **GPUS)])
    (found,) = ledger.rows(FINDINGS)
    assert (found.worker, found.kind, found.jobs) == ("n1", kind, jobs)
    assert (found.offset, found.at.timestamp()) == (2, 2)
    assert ledger.fold([clearing]).rows(FINDINGS) == []


def test_one_workers_fast_clock_ages_no_other_workers_freeze():
    frozen = event("worker_status", 2, status="UNAVAIL")
    ledger = Ledger().fold([frozen, event("job_finished", 3000, "n2", job="x")])
    assert ledger.rows(FINDINGS) == []
    ledger.fold([event("job_finished", 603, "n3", job="x")])
    assert [(one.worker, one.kind) for one in ledger.rows(FINDINGS)] == [("n1", "long-freeze")]


def test_changes_lists_what_each_definition_changed():
    rows = ask(
        "changes", GROWING, "--since", "2026-09-15T09:00:02Z", "--until", "2026-09-15T09:00:07Z"
    )
    assert [(row["kind"], row["name"], row["change"], row["detail"]) for row in rows] == [
        ("partition", "new", "added", "accounts +owner; workers +g[1-2,5]"),
        ("worker", "g1", "added", "cpu 32; gpu 4; gpu devices +0,1,2,3"),
        ("worker", "g2", "added", "cpu 32; gpu 4; gpu devices +0,1,2,3"),
        ("partition", "new", "changed", "accounts +admin"),
    ]
    later = [
        '{"type": "worker_declared", "at": 1, "worker": "n1", "capacity": {"mem": "1G"}}',
        '{"type": "worker_declared", "at": 2, "worker": "n1", "capacity": {"mem": "1G"}}',
        '{"type": "worker_declared", "at": 4, "worker": "n1", "capacity": {"mem": "2G"}}',
        '{"type": "worker_declared", "at": 3, "worker": "n1", "capacity": {"mem": "9G"}}',
        '{"type": "worker_status", "at": 5, "worker": "n1", "status": "REMOVED"}',
    ]
    table = run("changes", "--from", "-", stdin="\n".join(later)).stdout.splitlines()
    assert [" ".join(line.split()[3:]) for line in table[1:]] == [
        "added mem 1.0 GiB",
        "changed mem 1.0 GiB -> 2.0 GiB",
        "removed mem 2.0 GiB -> none",
    ]


def unrelated(random):
    name, at = random.choice(["a0", "g0", "g3", "g50", "z"]), 1789462800 + random.randint(0, 20)
    everyone = [name, "g1", "g5"]
    return random.choice(
        [
            event("worker_declared", at, name, capacity={"gpu": 4}, devices={"gpu": ["0", "1"]}),
            event("worker_status", at, name, status="REMOVED"),
            event("job_started", at, name, job="a", reserved={"gpu": 1}, account=name),
            event("partition_defined", at, partition=name, workers=everyone, accounts=[name]),
            event("partition_removed", at, partition=name),
            event(
                "reservation_defined",
                at,
                reservation=name,
                **{**ADMIN, "workers": [name], "end": at + 99},
            ),
            event("reservation_removed", at, reservation=name),
        ]
    )


def untouched(ledger):
    pools = [ledger.rows(POOLS, worker=name) for name in ("g1", "g2", "g5")]
    answers = [
        fits(ledger, who, "new", "gpu=3", "2026-09-15T09:00:30Z") for who in ("owner", "admin")
    ]
    return pools, answers, ledger.rows(PARTITIONS, partition="new")


@given(st.randoms(use_true_random=True), st.integers(1, 60))
def test_unrelated_changes_in_any_order_change_no_pool_and_move_no_reservation(random, count):
    events = list(EVENTS)
    for _ in range(count):
        events.insert(random.randint(0, len(events)), unrelated(random))
    assert untouched(Ledger().fold(events)) == untouched(Ledger().fold(EVENTS))


async def test_the_same_holds_growing_to_20_000_workers_under_load(kafka_log, workers):
    service, small = workers.service(kafka_log), Ledger().fold(EVENTS)
    at, size = datetime.fromisoformat("2026-09-15T09:00:30Z"), 0
    async with Producer(kafka_log) as producer, Client(service[0].url) as client:
        await producer.publish(*EVENTS)
        for grown in 1, 10, 1000, 5000, 12_000, 20_000:
            settled, names = await producer.publish(), [f"a{n}" for n in range(size, grown)]
            growing = asyncio.create_task(
                producer.publish(
                    event(
                        "partition_defined", grown, partition="big", workers=f"a[0-{grown - 1}],g5"
                    ),
                    *(event("worker_declared", 1, name, **GPUS) for name in names),
                    *(
                        event("job_started", 2, n, job="a", reserved={"gpu": 1}, account="x")
                        for n in names
                    ),
                    event("round", grown, round=grown),
                )
            )
            for position in settled, None:
                position = position or await growing
                rows = await client.fit("owner", "new", {"gpu": 3}, at=at, min_position=position)
                assert {row.worker: row.reason for row in rows} == fits(
                    small, "owner", "new", "gpu=3", at
                )
                for pool in small.rows(POOLS):
                    assert await client.row(POOLS, pool.worker) == pool
            big = await client.row(PARTITIONS, "big", min_position=position)
            assert (big.workers, big.free["gpu"]) == (grown + 1, grown + 4)
            size = grown
        assert len(await client.fit("x", "big", {"gpu": 1})) == 20_001


def test_a_reservation_accuses_no_job_that_another_admits_or_that_it_spares():
    def reserve(name, account, **more):
        return event(
            "reservation_defined",
            10,
            reservation=name,
            workers=["n1"],
            accounts=[account],
            start=10,
            end=99,
            **more,
        )

    def start(at, account):
        return event(
            "job_started", at, job=f"{account}{at}", reserved={}, account=account, partition="p"
        )

    ledger = Ledger().fold(
        [
            event("worker_declared", 1, capacity={"cpu": 1}),
            event(
                "partition_defined",
                10,
                partition="p",
                workers=["n1"],
                denied_accounts=["art"],
                spares_running=True,
            ),
            *(reserve(name, name, spares_running=True) for name in ("bio", "ml")),
            *(
                start(at, account)
                for at, account in ((5, "art"), (20, "art"), (21, "bio"), (22, "ml"))
            ),
        ]
    )
    accused = {(row.kind, *row.jobs) for row in ledger.rows(FINDINGS)}
    assert accused == {("account-not-admitted", "art20"), ("reserved-for-others", "art20")}
    assert fits(ledger, "bio", "p", "cpu=1", 30) == {"n1": None}


@pytest.mark.parametrize(
    ("second", "found"),
    [
        ({"partition": "shared"}, set()),
        ({"partition": "other"}, {"device-shared", "over-capacity"}),
        ({"partition": "shared", "double_booked": True}, {"device-shared", "over-capacity"}),
    ],
)
def test_only_jobs_that_may_oversubscribe_share_a_cpu_unaccused(second, found):
    core = {"reserved": {"cpu": 1}, "devices": {"cpu": ["0"]}}
    events = [
        event("worker_declared", 0, capacity={"cpu": 1}, devices=core["devices"]),
        event("partition_defined", 0, partition="shared", workers=["n1"], oversubscribed=["cpu"]),
        event("job_started", 1, job="a", partition="shared", **core),
        event("job_started", 2, job="b", **second, **core),
    ]
    assert {row.kind for row in Ledger().fold(events).rows(FINDINGS)} == found
