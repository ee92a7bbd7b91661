import csv
import json
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resledger.projections.history.usage import USAGE
from resledger.schemas import micros, to_json
from resledger.schemas.times import SECOND
from resledger.streams.simulation.cluster import Workload, simulate

import model
from histories import answer
from strategies import logs
from support import event, run


def rows(events, by="account", **asked):
    return answer(USAGE, events, by=(by,), **asked)


def sums(some_rows, by="account"):
    totals = Counter()
    for row in some_rows:
        for figure in "reserved_seconds", "charged_seconds":
            for resource, seconds in getattr(row, figure).items():
                totals[getattr(row, by), figure, resource] += Fraction(seconds) * 10**6
    return totals


def start(at, job="a", cpu=2, **more):
    return event("job_started", at, job=job, reserved={"cpu": cpu}, **{"account": "ml", **more})


def finish(at):
    return event("job_finished", at, job="a")


def tick(at, cpu):
    return event("rusage", at, usage={"cpu": {"a": cpu}})


def push(at, **job):
    jobs = [{"job": "a", "reserved": {"cpu": 2}, "account": "ml", **job}] if job else []
    return event("resync", at, complete=True, jobs=jobs)


LATER = event("round", 100, round=1)
FREEZE = event("worker_status", 12, status="UNAVAIL")


@pytest.mark.parametrize(
    ("events", "reserved", "charged"),
    [
        pytest.param([start(10), tick(15, 5), finish(20), LATER], 20, 35, id="a sample"),
        pytest.param([start(10), LATER], 180, 180, id="running until the latest event"),
        pytest.param([start(10), tick(11, 3), FREEZE, tick(15, 9), finish(20)], 20, 29, id="frozen"),
        pytest.param([start(10), push(20), LATER], 20, 20, id="lost"),
        pytest.param([push(10, user="u"), finish(20)], 20, 20, id="adopted"),
        pytest.param([push(15, started_at=10), finish(20)], 20, 20, id="adopted with a start"),
        pytest.param([start(10), push(12), push(15, started_at=10), finish(20)], 20, 20, id="found again"),
        pytest.param([start(10), tick(30, 9), finish(20)], 20, 20, id="an end that came late"),
        pytest.param([start(10), start(10), finish(20), finish(20), start(10)], 20, 20, id="repeats"),
        pytest.param([start(10), start(15, cpu=4), finish(20)], 30, 30, id="a new run"),
        pytest.param([start(10), finish(10.000001)], Decimal("0.000002"), Decimal("0.000002"), id="exact"),
    ],
)  # fmt: skip
def test_usage_is_exact_to_the_event(events, reserved, charged):
    (row,) = rows(events)
    assert (row.reserved_seconds, row.charged_seconds) == ({"cpu": reserved}, {"cpu": charged})


def test_a_period_clips_and_a_running_job_counts_to_its_end():
    assert rows([start(10)], since=15 * SECOND, until=25 * SECOND)[0].reserved_seconds == {
        "cpu": 20
    }


@pytest.mark.parametrize("by", ["account", "user", "partition", "worker"])
def test_usage_is_the_models_jobs_integrated_over_time(by):
    events = list(simulate(Workload(workers=4, steps=30, burst_tasks=5, rejoin_chance=0.1), seed=1))
    naive, wanted = model.Model(), Counter()
    for one, following in pairwise(events):
        naive.apply(msgspec.to_builtins(one))
        for name, worker in naive.workers.items():
            for job in worker.jobs.values():
                for figure, held in ("reserved", job["reserved"]), ("charged", model.charge(job)):
                    for resource, amount in held.items():
                        key = {**job, "worker": name}[by], f"{figure}_seconds", resource
                        wanted[key] += amount * (following.at - one.at)
    assert sums(rows(events, by), by) == wanted


@settings(max_examples=40)
@given(
    logs(),
    st.lists(st.integers(0, 7300 * SECOND) | st.integers(0, 7 * SECOND), min_size=3, max_size=5),
)
def test_adjoining_periods_and_buckets_add_up_exactly(events, edges):
    edges.sort()
    whole = sums(rows(events, since=edges[0], until=edges[-1]))
    parts = [rows(events, since=a, until=b) for a, b in pairwise(edges)]
    assert sums(row for part in parts for row in part) == whole
    assert sums(rows(events, since=edges[0], until=edges[-1], bucket="hour")) == whole


def test_a_day_follows_the_zones_clock():
    events = [start("2026-10-24T00:00:00+02:00", cpu=1), finish("2026-10-26T01:00:00+01:00")]
    days = rows(events, bucket="day", zone="Europe/Oslo")
    assert [row.reserved_seconds["cpu"] / 3600 for row in days] == [24, 25, 1]
    assert micros(days[2].bucket) == micros("2026-10-26T00:00:00+01:00")
    assert len(rows(events, bucket="hour", zone="Europe/Oslo")) == 50


def test_the_command_in_each_format():
    reserved = {"cpu": 4, "mem": "8G", "gpu": 1}
    events = [
        event("job_started", 0, job="a", reserved=reserved, account="=cmd()"),
        event("rusage", 1800, usage={"mem": {"a": "16G"}}),
        event("job_finished", 3600.5, job="a"),
    ]

    def usage(*arguments):
        lines = "".join(json.dumps(to_json(one)) + "\n" for one in events)
        return run("usage", "--from", "-", *arguments, stdin=lines).stdout

    header, row = usage("--until", 3600).splitlines()
    assert header.split()[:5] == ["ACCOUNT", "CORE-HOURS", "RESERVED", "CORE-HOURS", "CHARGED"]
    assert row.split() == ["=cmd()", "4.00", "4.00", "1.00", "1.00", "8.00", "12.00"]
    (answer,) = json.loads(usage("--format", "json"))
    assert (answer["account"], answer["reserved_seconds"]["gpu"]) == ("=cmd()", 3600.5)
    cells = list(csv.DictReader(usage("--format", "csv", "--bucket", "hour").splitlines()))
    assert [(one["bucket"], one["account"], one["reserved_seconds.gpu"]) for one in cells] == [
        ("1970-01-01T00:00:00Z", "'=cmd()", "3600"),
        ("1970-01-01T01:00:00Z", "'=cmd()", "0.5"),
    ]
