"""The questions about a period, other than usage."""

import io
import json
from datetime import datetime
from decimal import Decimal
from subprocess import run as run_process

import pyarrow.parquet as pq
import pytest

from resledger.projections import (
    EFFICIENCY,
    FIGURES,
    NAMES,
    RUNS,
    STATUSES,
    USAGE,
    UTILIZATION,
)
from resledger.projections.history.rates import parse_rates
from resledger.schemas import BadInput, from_json, micros, to_json
from resledger.schemas.events import MAX_AMOUNT
from resledger.schemas.times import SECOND
from resledger.streams.simulation.cluster import Workload, simulate

from histories import answer
from support import RESLEDGER, ask, event, run

GIB = 1 << 30
HOUR = 3600


def start(at, job="a", worker="n1", reserved=None, **more):
    return event("job_started", at, worker, job=job, reserved=reserved or {"cpu": 2}, **more)


def status(at, name, reason=None, worker="n1"):
    return event("worker_status", at, worker, status=name, reason=reason)


def report(at, cpu):
    return event("pool_reported", at, in_use={"cpu": cpu})


A_NODES_DAY = [
    event("worker_declared", 0, capacity={"cpu": 8}),
    start(10),
    status(20, "CLOSED", "bad disk"),
    status(25, "RECONCILING"),
    event("job_finished", 30, job="a"),
    status(40, "UNAVAIL", "not responding"),
    status(50, "OK", "powered down"),
    status(70, "OK"),
    status(80, "REMOVED"),
]


@pytest.mark.parametrize("writes", [(), range(9)])
def test_utilization_says_where_the_capacity_went(writes):
    rows = answer(UTILIZATION, A_NODES_DAY, writes, until=100 * SECOND)
    assert [(row.state, row.reason, row.seconds["cpu"]) for row in rows] == [
        ("allocated", None, 40),
        ("idle", None, 220),
        ("idle", "powered down", 160),
        ("drained", "bad disk", 140),
        ("down", "not responding", 80),
    ]
    assert rows[0].share == {"cpu": 0.0625}


def test_a_forgotten_workers_events_count_once_if_they_are_sent_again():
    once = [*A_NODES_DAY, from_json({"type": "round", "at": 2 * HOUR, "round": 1})]
    assert answer(UTILIZATION, once * 2) == answer(UTILIZATION, once)


@pytest.mark.parametrize("at_a_time", [1, 100])
def test_holding_too_much_hides_no_idleness_at_another_time(monkeypatch, at_a_time):
    monkeypatch.setattr("resledger.projections.history.utilization._ROWS_AT_A_TIME", at_a_time)
    jobs = [start(0, reserved={"cpu": 7}), start(10, "b", reserved={"cpu": 5})]
    events = [A_NODES_DAY[0], *jobs, event("job_finished", 30, job="a"), status(40, "REMOVED")]
    seconds = {row.state: row.seconds["cpu"] for row in answer(UTILIZATION, events)}
    assert seconds == {"allocated": 7 * 30 + 5 * 30, "idle": 1 * 10 + 3 * 10}


@pytest.mark.parametrize("change", ["2026-04-04T15:00:00Z", "2026-10-03T15:30:00Z"])
def test_hours_follow_a_change_of_half_an_hour(change):
    at = int(datetime.fromisoformat(change).timestamp())
    events = [start(at - HOUR), event("job_finished", at + 3 * HOUR // 2, job="a")]
    rows = answer(USAGE, events, bucket="hour", zone="Australia/Lord_Howe")
    assert [row.reserved_seconds["cpu"] for row in rows] == [2 * HOUR, HOUR, 2 * HOUR]


def test_rates_that_no_worker_could_be_sent_are_refused():
    with pytest.raises(BadInput, match="nor from"):
        parse_rates("cpu = 1e999999999999999999999")
    with pytest.raises(BadInput, match="in an address"):
        parse_rates("\n".join(f'"{"ø" * 9}{n}" = 1' for n in range(150)))


def test_a_worker_counts_in_each_of_its_partitions_and_once_in_all():
    events = [
        event("partition_defined", 0, partition="a", workers=["n1", "n2"]),
        event("partition_defined", 0, partition="b", workers=["n2"]),
        *(event("worker_declared", 0, f"n{n}", capacity={"cpu": 10**n}) for n in (1, 2, 3)),
    ]

    def idle(**asked):
        rows = answer(UTILIZATION, events, until=SECOND, **asked)
        return {row.partition or None: row.seconds["cpu"] for row in rows}

    assert idle(by=("partition",)) == {None: 1000, "a": 110, "b": 100}
    assert idle(where={"partition": ("a", "b")}) == {None: 110}
    assert idle() == {None: 1110}


def test_what_is_allocated_is_what_usage_reserves():
    events = list(simulate(Workload(workers=4, steps=400, rejoin_chance=0.05, tick_every=50), 2))
    rows = answer(UTILIZATION, events, [500], bucket="hour")
    allocated = {row.bucket: row.seconds for row in rows if row.state == "allocated"}
    assert allocated == {r.bucket: r.reserved_seconds for r in answer(USAGE, events, bucket="hour")}
    assert {row.state for row in rows} == {"allocated", "idle", "down"}


def test_statuses_show_a_freeze_with_no_report():
    rows = answer(STATUSES, A_NODES_DAY[:4], since=22 * SECOND)
    assert [(row.status, row.frozen, row.ended_at is None) for row in rows] == [
        ("CLOSED", False, False),
        ("RECONCILING", True, True),
    ]


def test_efficiency_compares_samples_with_reservations(monkeypatch):
    monkeypatch.setattr("resledger.projections.history.efficiency._ROWS_AT_A_TIME", 1)
    events = [
        start(0, "a", reserved={"mem": 100}, user="ann"),
        start(0, "b", reserved={"mem": 50}, user="ann"),
        start(0, "c", reserved={"mem": 10}, user="bob", alias="2_5"),
        event("rusage", 0, usage={"mem": {"a": 10, "c": 20}}),
        event("rusage", 5, usage={"mem": {"a": 30}}),
        *(event("job_finished", 10, job=job) for job in "abc"),
    ]
    ann, bob = answer(EFFICIENCY, events, [4], by=("user",))
    assert (ann.reserved_seconds, ann.used_seconds, ann.peak_seconds) == (1000, 200, 300)
    assert (ann.unmeasured_seconds, ann.used_share, bob.peak_share) == (500, 0.2, 2)
    (worst,) = answer(EFFICIENCY, events, by=("job",), top=1)
    assert (worst.job, worst.worker) == ("a", "n1")
    assert [row.name for row in answer(NAMES, events, by=("job",), containing="_")] == ["2_5"]
    assert [row.name for row in answer(NAMES, events, by=("user",), containing="AN")] == ["ann"]


def test_runs_have_their_devices_and_a_record_keeps_them():
    events = [
        start(10, reserved={"gpu": 2}, devices={"gpu": ["0", "3"]}),
        event("job_resized", 20, job="a", reserved={"gpu": 1}, devices={"gpu": ["3"]}),
        start(30, "b", "n2", alias="2_5"),
        event("job_accounted", 40, job="a", start=10, end=20, reserved={"gpu": 2}, continued=True),
    ]
    first, second = answer(RUNS, events, range(4), where={"job": ("a",)})
    assert (first.source, first.devices, micros(first.ended_at)) == (
        "record",
        {"gpu": ("0", "3")},
        20 * SECOND,
    )
    assert (second.source, second.devices, second.ended_at) == ("events", {"gpu": ("3",)}, None)
    assert [row.job for row in answer(RUNS, events, until=15 * SECOND)] == ["a"]
    assert [row.worker for row in answer(RUNS, events, where={"job": ("2",)})] == ["n2"]


def test_usage_is_the_same_in_slices(monkeypatch):
    events = list(simulate(Workload(3, 90), seed=1, start=(HOUR - 400) * SECOND))
    whole = answer(USAGE, events, [200], by=("account",), bucket="hour")
    assert len({row.bucket for row in whole}) == 2
    assert any(row.charged_seconds != row.reserved_seconds for row in whole)
    monkeypatch.setattr("resledger.projections.history.usage._ROWS_AT_A_TIME", 100)
    assert answer(USAGE, events, [200], by=("account",), bucket="hour") == whole


@pytest.mark.parametrize("lots", [7, 1000])
def test_the_worst_jobs_are_the_first_of_all(monkeypatch, lots):
    events = list(simulate(Workload(5, 150), seed=lots))
    every = answer(EFFICIENCY, events, by=("job",))
    monkeypatch.setattr("resledger.projections.history.efficiency._ROWS_AT_A_TIME", 40)
    monkeypatch.setattr("resledger.projections.history.efficiency._LOTS", lots)
    for top in 1, 30, len(every) - 1:
        assert answer(EFFICIENCY, events, by=("job",), top=top) == every[:top]


@pytest.mark.parametrize("writes", [(), range(9)])
def test_fractions_and_the_largest_amounts_stay_exact(writes):
    most, third = MAX_AMOUNT - 1 + Decimal("0.5"), Decimal("0.333333")
    held = {"gpu": "0.333333", "odd": str(most), "mem": MAX_AMOUNT}
    events = [
        event("worker_declared", 0, capacity={"gpu": "1.5"}),
        start(0, reserved=held),
        event("rusage", 0, usage={"gpu": {"a": "0.5"}}),
        event("pool_reported", 0, in_use={"gpu": "0.75", "odd": 2**63 - 1}),
        event("job_finished", "0.000003", job="a"),
    ]
    length = Decimal("0.000003")
    (used,) = answer(USAGE, events, writes)
    assert used.reserved_seconds == {
        "gpu": third * length,
        "odd": most * length,
        "mem": MAX_AMOUNT * length,
    }
    assert used.charged_seconds["gpu"] == length / 2
    assert answer(RUNS, events, writes)[0].reserved == {
        "gpu": third,
        "odd": most,
        "mem": MAX_AMOUNT,
    }
    idle = answer(UTILIZATION, events, writes)[1]
    assert idle.seconds == {"gpu": (Decimal("1.5") - third) * length}
    gpu, odd = answer(FIGURES, events, writes, where={"worker": ("n1",), "basis": ("charged",)})
    assert (gpu.difference_max, odd.reported_max) == (Decimal("0.25"), 2**63 - 1)


def test_a_month_follows_the_zones_calendar():
    events = [start("2026-01-31T23:00:00+05:45", reserved={"cpu": 1})]
    until = micros("2026-04-01T00:00:01+05:45")
    rows = answer(USAGE, events, bucket="month", zone="Asia/Kathmandu", until=until)
    assert [row.reserved_seconds["cpu"] for row in rows] == [HOUR, 28 * 86400, 31 * 86400, 1]
    with pytest.raises(BadInput, match="over 100,000 hours"):
        answer(USAGE, events, bucket="hour", until=micros("2100-01-01T00:00:00Z"))


RATES = """
cpu = 0.02
mem = 0.5
[partition."big.mem"]
cpu = 1
[qos.free]
cpu = 0
"""


def test_a_price_comes_from_the_most_particular_rate():
    events = [
        start(0, "a", reserved={"cpu": 2, "mem": 2 * GIB, "gpu": 1}, user="ann"),
        event("rusage", 0, usage={"mem": {"a": 4 * GIB}}),
        start(0, "b", partition="big.mem", user="bob"),
        start(0, "c", partition="big.mem", qos="free", user="bob"),
    ]
    rates = parse_rates("\ufeff" + RATES)
    assert parse_rates(str(rates)) == rates
    rows = answer(USAGE, events, by=("user",), until=HOUR * SECOND, rates=rates)
    assert [(row.cost, row.charged_cost) for row in rows] == [
        (Decimal("1.04"), Decimal("2.04")),
        (2, 2),
    ]


def test_a_rolled_up_bill_has_each_jobs_own_price_in_each_local_month():
    def account(name, parent):
        return from_json({"type": "account_defined", "at": 0, "account": name, "parent": parent})

    evening = "2026-01-31T21:00:00Z"  # Two hours before February in Oslo.
    events = [
        account("hep", "phys"),
        account("phys", "sci"),
        start(evening, "a", account="hep", partition="big.mem"),
        start(evening, "b", reserved={"cpu": 4, "mem": GIB}, account="phys", qos="free"),
        start(evening, "c", reserved={"cpu": 8}, account="sci"),
    ]
    month = {"bucket": "month", "zone": "Europe/Oslo", "until": micros("2026-02-01T00:00:00Z")}
    rows = answer(USAGE, events, by=("account",), rollup=True, rates=parse_rates(RATES), **month)
    assert [(row.account, row.cost) for row in rows] == [
        *[("hep", 4), ("phys", 5), ("sci", Decimal("5.32"))],
        *[("hep", 2), ("phys", Decimal("2.5")), ("sci", Decimal("2.66"))],
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cpu,0.02", "not TOML"),
        ("", "name no resource"),
        ("cpu = '1'", "cpu is not a number"),
        ("CPU = 1", "small letters"),
        ("cpu = nan", "cpu is not a number"),
        ("cpu = -1", "cpu is not 0"),
        ("cpu = 1e-999999999", "cpu is not 0"),
        ("[account.ml]\ncpu = 1", r"\[account\] is not"),
        ("qos = 1", r"\[qos.NAME\]"),
    ],
)
def test_bad_rates_are_refused_with_their_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_rates(text)


@pytest.mark.parametrize("name", ["o'brien", "a\0b", "%", "x') OR true --"])
def test_a_name_in_a_filter_stays_text(name):
    events = [start(0, account=name), start(0, "b", account="other")]
    for others in [], [f"{n}" for n in range(20)]:
        where = {"account": (name, "\udcff", *others)}
        rows = answer(USAGE, events, by=("account",), until=SECOND, where=where)
        assert [row.account for row in rows] == [name]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("questions") / "day.jsonl"
    more = [report(11, 5), report(12, 5), event("rusage", 13, usage={"mem": {"a": 1}})]
    events = [*A_NODES_DAY[:2], *more, *A_NODES_DAY[2:8], start(75, "b", reserved={"cpu": 0.5})]
    path.write_text("".join(json.dumps(to_json(one), default=str) + "\n" for one in events))
    return path


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("utilization --by worker", "bad disk"),
        ("efficiency --by job", "UNMEASURED"),
        ("runs --sort -started_at", "cpu 0.5"),
        ("statuses", "RECONCILING"),
        ("figures n1", "+3"),
        ("usage --bucket month --zone Europe/Oslo", "\n1970-01 "),
        ("utilization --bucket hour --zone Asia/Kolkata", "1970-01-01T05:00+05:30"),
        ("runs --job b,c", "cpu 0.5"),
        ("audit", "1 episode"),
        ("explain n1", "pool_reported"),
        ("jobs --job b,c", "cpu 0.5"),
    ],
)
def test_each_query_prints_a_table_and_writes_parquet(source, command, shown):
    asked, status = [*command.split(), "--from", str(source)], 3 * (command == "audit")
    assert shown in run(*asked, status=status).stdout
    written = run_process([*RESLEDGER, *asked, "--format", "parquet"], capture_output=True)
    assert written.returncode == status, written.stderr
    assert pq.read_table(io.BytesIO(written.stdout)).num_rows > 0


def test_sql_reads_the_tables_and_does_nothing_else(source, tmp_path):
    every_kind = (
        "SELECT job, reserved, ended_at - started_at AS took, started_at, 1 AS job FROM runs"
    )
    assert ask("sql", source, f"{every_kind} WHERE resource = 'cpu' ORDER BY started_at") == [
        {"job": "a", "reserved": 2, "took": "00:00:20", "started_at": "1970-01-01T00:00:10Z", "job_1": 1},
        {"job": "b", "reserved": 0.5, "took": "00:00:00", "started_at": "1970-01-01T00:01:15Z", "job_1": 1},
    ]  # fmt: skip
    assert ask("sql", source, "SELECT peak, resolved_at FROM episodes") == [
        {"peak": 3, "resolved_at": None}
    ]
    assert "reserved" in run("sql", "--from", source, "DESCRIBE runs").stdout
    tables = [row["name"] for row in ask("sql", source, "SHOW TABLES")]
    assert tables == ["changes", "episodes", "overage", "reports", "runs", "states"]
    pivot = (
        "/* By job. */ PIVOT (FROM runs WHERE resource = 'cpu') ON '=' || job"
        " USING sum(reserved) GROUP BY worker"
    )
    written = run("sql", "--from", source, "--format", "csv", pivot).stdout
    assert written.splitlines() == ["worker,'=a,'=b", "n1,2,0.5"]
    assert len(run("sql", "--from", source, "explain FROM runs").stdout.splitlines()) > 5
    for statement, said in [
        (f"COPY runs TO '{tmp_path}/out.csv'", "only reads"),
        (f"EXPLAIN ANALYZE COPY runs TO '{tmp_path}/out.csv'", "only reads"),
        (f"WITH é AS (COPY runs TO '{tmp_path}/out.csv') FROM é", "only reads"),
        ("CREATE TABLE mine AS PIVOT runs ON job", "only reads"),
        ("SELECT 1; DROP VIEW runs", "only reads"),
        (f"FROM read_text('{source}')", "disabled"),
        ("SELECT nonsense FROM runs", "nonsense"),
    ]:
        assert said in run("sql", "--from", source, statement, status=2).stderr
    assert not list(tmp_path.iterdir())
