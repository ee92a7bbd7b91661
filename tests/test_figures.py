"""A worker's figures for a chart: no peak is hidden, and no gap is bridged."""

from collections import Counter
from itertools import accumulate, pairwise
from random import Random

import pytest

from resledger.projections import FIGURES, POOLS, Ledger
from resledger.schemas import from_json, micros
from resledger.schemas.times import SECOND
from resledger.streams.simulation.cluster import Workload, simulate

from histories import answer
from support import event


def start(at, job, cpu, **more):
    return event("job_started", at, job=job, reserved={"cpu": cpu}, **more)


def finish(at, job):
    return event("job_finished", at, job=job)


def reports(times, peak_at=None):
    return [event("pool_reported", at, in_use={"cpu": 69 * (at == peak_at)}) for at in times]


def series(events, basis, writes=(), worker="n1", **asked):
    return answer(FIGURES, events, writes, where={"worker": (worker,), "basis": (basis,)}, **asked)


def seconds(row):
    return micros(row.first_at) / SECOND, micros(row.last_at) / SECOND


def drawn(rows):
    return [(*seconds(row), row.ledger_min, row.ledger_max, row.after_gap) for row in rows]


def test_thinned_reports_hide_no_peak():
    times = range(10, 2000, 10)
    rows = series(reports(times, peak_at=530), "charged", [60], points=20)
    assert sum(row.reports for row in rows) == len(times)
    assert Counter((row.difference_min, row.difference_max) for row in rows) == {
        (0, 69): 1,
        (0, 0): 19,
    }


@pytest.mark.parametrize("points", [1, 3, 1000])
@pytest.mark.parametrize(
    ("intervals", "gap"),
    [
        ([10] * 50 + [100] + [10] * 30, 600),
        ([10, 10, 600], 620),
        ([600], None),
        ([901], 901),
        ([10] * 40 + [60] * 15, None),  # The pace changes.
        ([1, 1, 28] * 30, None),  # They come in bursts,
        ([5, 25, 12, 40, 8, 19] * 5 + [300, 7], 845),  # or unevenly.
    ],
)
def test_a_gap_is_a_silence_that_is_long_for_the_reports_around_it(intervals, gap, points):
    rows = series(reports(accumulate(intervals, initial=0)), "charged", points=points)
    assert [seconds(row)[0] for row in rows if row.after_gap] == [0, gap][: 1 + bool(gap)]
    assert sum(row.reports for row in rows) == len(intervals) + 1


def test_a_close_view_has_the_same_gap_and_many_gaps_are_thinned_too():
    events = reports([*range(0, 101, 10), *range(400, 500, 10)])
    close = series(events, "charged", since=95 * SECOND, until=405 * SECOND)
    assert [row.after_gap for row in close] == [True, True]
    hourly = series(reports(range(0, 360_000, 3600)), "charged", points=5)
    assert len(hourly) <= 10
    assert all(row.after_gap for row in hourly)


@pytest.mark.parametrize("writes", [(), range(12)])
def test_a_level_needs_no_report_and_lasts_only_while_something_is_known(writes):
    events = [
        event("worker_declared", 0, capacity={"cpu": 8}),
        start(10, "a", 2),
        start(21, "b", 4),
        finish(22, "b"),
        event("rusage", 30, usage={"cpu": {"a": 3}}),
        finish(40, "a"),
        event("worker_status", 52, status="REMOVED"),
        event("worker_status", 57, status="OK"),
        start(70, "c", 1),
        event("job_accounted", 80, job="b", start=21, end=23, reserved={"cpu": 5}),
    ]
    rows = series(events, "usage_reserved", writes, points=8)
    assert drawn(rows) == [
        (0, 10, 0, 0, True),
        (10, 20, 2, 2, False),
        (20, 30, 2, 7, False),
        (30, 40, 2, 2, False),
        (40, 52, 0, 0, False),
        (57, 70, 0, 0, True),
        (70, 80, 1, 1, False),
    ]
    charged = series(events, "usage_charged", writes, points=8)
    assert drawn(charged) == [*drawn(rows[:3]), (30, 40, 3, 3, False), *drawn(rows[4:])]
    ahead = series(events, "usage_reserved", writes, since=75 * SECOND, until=900 * SECOND)
    assert drawn(ahead) == [(75, 80, 1, 1, True)]


def test_a_level_shows_a_freeze_and_a_counter_has_none():
    events = [
        start(0, "a", 2),
        event("worker_status", 10, status="UNAVAIL"),
        event("round", 20, round=1),
    ]
    rows = series(events, "usage_reserved", points=2)
    assert [(row.ledger_max, row.frozen) for row in rows] == [(2, False), (2, True)]
    counter = from_json(
        {"type": "worker_declared", "at": 0, "worker": "n1", "capacity": {}, "kind": "queue"}
    )
    assert series([counter, *events], "usage_reserved") == []


@pytest.mark.parametrize("seed", range(3))
def test_a_level_has_the_extremes_that_a_replay_of_the_pool_goes_through(seed):
    events = list(
        simulate(Workload(2, 60, rejoin_chance=0, burst_rejoin_chance=0, burst_chance=0.2), seed)
    )
    ledger, pools = Ledger(), {}
    for one in events:
        if found := ledger.fold([one]).rows(POOLS, worker="n1"):
            pools[one.at] = found[0]
    steps, points = list(pairwise(sorted(pools))), Random(seed).randint(5, 40)
    for basis, figure in ("usage_reserved", "reserved"), ("usage_charged", "in_use"):
        rows = series(events, basis, [200, 400], resource="mem", points=points)
        assert (micros(rows[0].first_at), micros(rows[-1].last_at)) == (min(pools), max(pools))
        assert all(one.last_at == after.first_at for one, after in pairwise(rows))
        assert any(row.ledger_min < row.ledger_max for row in rows)
        for row in rows:
            first, last = micros(row.first_at), micros(row.last_at)
            seen = [
                getattr(pools[a], figure).get("mem", 0) for a, b in steps if a < last and b > first
            ]
            assert (row.ledger_min, row.ledger_max) == (min(seen), max(seen))
