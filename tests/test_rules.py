"""Cases that pin one rule each, with the reason under which an event is counted."""

import pytest

from resledger.projections import COUNTS, HISTORY, JOBS, POOLS, ROUNDS, Ledger
from resledger.schemas import InvalidEvent, JobStarted

from support import event

START = event("job_started", 10, job="a", reserved={"mem": 5})
RERUN = event("job_started", 20, job="a", reserved={"mem": 5})
LATE_START = event("job_started", 30, job="b", reserved={"mem": 5})
FREEZE = event("worker_status", 10, status="RECONCILING")


def tick(at, amount, job="a"):
    return event("rusage", at, usage={"mem": {job: amount}})


def push(at, *jobs, complete=True):
    return event("resync", at, complete=complete, jobs=list(jobs))


def in_use(*events):
    return Ledger().fold(events).rows(POOLS)[0].in_use


@pytest.mark.parametrize(
    ("reason", "earlier", "late"),
    [
        ("stale-declaration", event("worker_declared", 10, capacity={"cpu": 1}),
            event("worker_declared", 9, capacity={"cpu": 2})),
        ("stale-status", FREEZE, event("worker_status", 9, status="OK")),
        ("stale-start", START, event("job_started", 10, job="a", reserved={"mem": 6})),
        ("stale-start", event("job_finished", 11, job="b"),
            event("job_started", 11, job="b", reserved={"mem": 6})),
        ("stale-finish", RERUN, event("job_finished", 19, job="a")),
        ("stale-finish", LATE_START, event("job_finished", 19.9, job="b")),
        ("stale-resize", START, event("job_resized", 9, job="a", reserved={})),
        ("stale-resync", push(9), push(8, {"job": "b", "reserved": {"mem": 1}})),
        ("stale-report", event("pool_reported", 10, in_use={}),
            event("pool_reported", 10, in_use={"mem": 1})),
        ("stale-partition", event("partition_removed", 10, partition="p"),
            event("partition_defined", 9, partition="p", workers=[])),
        ("stale-reservation", event("reservation_removed", 10, reservation="r"),
            event("reservation_removed", 9, reservation="r")),
        ("skipped-tick-frozen", FREEZE, tick(11, 9)),
        ("ignored-resize-untracked", START, event("job_resized", 11, job="b", reserved={"mem": 1})),
        ("ignored-sample-untracked", START, tick(11, 9, "b")),
        ("ignored-sample-before-start", RERUN, tick(19, 9)),
        ("ignored-sample-before-start", LATE_START, tick(19.9, 9, "b")),
        ("ignored-sample-not-measured", START, tick(11, 2**53)),
        ("ignored-sample-not-measured", START, tick(11, None)),
        ("ignored-round-repeated", event("round", 11, round=1), event("round", 11, round=1)),
    ],
)  # fmt: skip
def test_a_refused_event_changes_nothing_and_is_counted(reason, earlier, late):
    ledger = Ledger().fold([START] if earlier is START else [START, earlier])
    before = [ledger.rows(table) for table in (POOLS, JOBS, ROUNDS)]
    ledger.fold([late])
    assert [ledger.rows(table) for table in (POOLS, JOBS, ROUNDS)] == before
    assert [(row.reason, row.count) for row in ledger.rows(COUNTS)] == [(reason, 1)]


@pytest.mark.parametrize("status", ["OK", "RECONCILING"])
def test_no_number_of_resyncs_and_ticks_adds_an_overage_again(status):
    storm = [push(20, {"job": "a", "reserved": {"mem": 5}}), tick(20, 8)] * 50
    freeze = event("worker_status", 12, status=status)
    assert in_use(START, tick(11, 8), freeze, *storm) == {"mem": 8}


def test_a_finish_or_a_sample_may_be_dated_ten_seconds_before_a_first_run():
    assert in_use(LATE_START, event("job_finished", 20, job="b")) == {}
    assert in_use(LATE_START, event("job_finished", 20, job="b"), LATE_START) == {}
    assert in_use(LATE_START, tick(20, 9, "b")) == {"mem": 9}


@pytest.mark.parametrize("loss", [push(15), event("worker_status", 15, status="REMOVED")])
def test_a_lost_job_comes_back_only_as_a_new_run(loss):
    back = event("worker_status", 16, status="OK")
    assert in_use(START, loss, back, START) == {}
    assert in_use(START, loss, back, RERUN, event("job_finished", 14, job="a")) == {"mem": 5}


def test_a_start_in_the_future_does_not_keep_a_job_alive():
    ahead = push(11, {"job": "a", "reserved": {"mem": 5}, "started_at": 10**9})
    assert in_use(ahead, event("job_finished", 12, job="a")) == {}
    assert in_use(START, ahead, tick(12, 9)) == {"mem": 9}


def test_a_pool_cannot_be_written_from_outside():
    pool = Ledger().fold([START, FREEZE]).shards[0].pools["n1"]
    pool.shift("mem", 100)
    pool.thaw()
    with pytest.raises(AttributeError):
        pool.in_use = {}
    assert pool.in_use == {"mem": 5}


def test_an_end_is_remembered_for_exactly_an_hour():
    end = event("job_finished", 20, job="a")
    assert in_use(end, push(3620, complete=False), START) == {}
    assert in_use(end, push(3620.000001, complete=False), START) == {"mem": 5}


def test_suspending_drops_the_samples_of_what_is_no_longer_reserved():
    start = event("job_started", 1, job="a", reserved={"cpu": 2, "mem": 5})
    used = event("rusage", 2, usage={"cpu": {"a": 3}, "mem": {"a": 8}, "io": {"a": 1}})
    suspend = event("job_resized", 3, job="a", reserved={"mem": 5})
    assert in_use(start, used, suspend) == {"mem": 8, "io": 1}


def test_a_removed_worker_is_forgotten_by_a_round_over_an_hour_later():
    removed = event("worker_status", 10, status="REMOVED")
    late = event("worker_status", 9, status="CLOSED")
    assert Ledger().fold([removed, event("round", 3610, round=1), late]).rows(POOLS) == []
    pools = Ledger().fold([removed, event("round", 3611, round=1), late]).rows(POOLS)
    assert [pool.status for pool in pools] == ["CLOSED"]


def test_sums_pass_a_long_exactly():
    starts = [event("job_started", 1, job=str(n), reserved={"mem": 2**53 - 1}) for n in range(2000)]
    assert in_use(*starts) == {"mem": 2000 * (2**53 - 1)}


def test_folding_in_memory_checks_events_as_a_log_does():
    with pytest.raises(InvalidEvent, match="reserved"):
        Ledger().fold([JobStarted(1, "n1", "a", {"mem": 1.5})])


def test_history_keeps_the_last_24_reports_and_freezes_exactly():
    figures = [*range(28), -(2**63), 2**63 - 1, 0]
    reports = [event("pool_reported", 11 + n, in_use={"mem": one}) for n, one in enumerate(figures)]
    agreeing = [event("pool_reported", 50 + n, in_use={"mem": 5}) for n in range(30)]
    freeze = event("worker_status", 90, status="RECONCILING")

    def points(*events):
        rows = Ledger().fold([START, *events]).rows(HISTORY)
        return [(row.ledger, row.reported, row.frozen) for row in rows]

    assert points(*agreeing, freeze) == [(5, 5, False)] * 23 + [(5, None, True)]
    assert points(*reports)[-3:] == [(5, figure, False) for figure in figures[-3:]]


def test_history_keeps_the_lead_up_and_beginning_of_the_latest_episode():
    def times(*figures):
        reports = [event("pool_reported", n, in_use={"mem": one}) for n, one in enumerate(figures)]
        return [row.at.timestamp() for row in Ledger().fold(reports).rows(HISTORY)]

    episode = [0] * 50 + [7] * 150  # Its second report confirms it.
    assert times(*episode) == [*range(27, 123), *range(176, 200)]
    assert times(*episode, *episode) == [*range(227, 323), *range(376, 400)]
