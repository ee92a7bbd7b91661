"""Each cause in its smallest form, the cases that must stay vague, and then a thousand at once."""

from dataclasses import replace
from random import Random

import pytest

from resledger.projections import DRIFT, REPORTS, Ledger, audit_events
from resledger.projections.drift.mistakes import MISTAKES
from resledger.streams.simulation.cluster import STEP, simulate
from resledger.streams.simulation.faulty_scheduler import DeltaScheduler

from faults import BUSY, faulty_log, score
from support import ROOT, event


def start(job, mem, **more):
    return "job_started", {"job": job, "reserved": {"mem": mem, **more}}


def finish(job):
    return "job_finished", {"job": job}


def resize(job, mem):
    return "job_resized", {"job": job, "reserved": {"mem": mem}}


def tick(**samples):
    return "rusage", {"usage": {"mem": samples}}


def push(**jobs):
    listed = [{"job": job, "reserved": {"mem": mem}} for job, mem in jobs.items()]
    return "resync", {"complete": True, "jobs": listed}


def says(mem, basis="charged", **more):
    return "pool_reported", {"in_use": {"mem": mem, **more}, "basis": basis}


FREEZE = "worker_status", {"status": "RECONCILING"}
THAW = "worker_status", {"status": "OK"}
ROUND = "round", {"round": 1}
# a reserves 10 and uses 17, b reserves 100, and the scheduler agrees: 117. Seconds 0 to 3.
OPENING = [start("a", 10), start("b", 100), tick(a=17), says(117)]
TASKS = [f"t{n}" for n in range(300)]


def log(*steps):
    return [event(kind, second, **fields) for second, (kind, fields) in enumerate(steps)]


def blame(*steps):
    """The one episode's cause and job, and which of the steps it blames."""
    (episode,) = Ledger().fold(log(*OPENING, *steps)).rows(DRIFT)
    return episode.cause, episode.job, episode.event and episode.event.offset - len(OPENING)


@pytest.mark.parametrize(
    ("steps", "wanted"),
    [
        ([FREEZE, tick(a=20), says(120), says(120)], ("tick-while-frozen", "a", 1)),
        ([FREEZE, push(a=10, b=100), tick(a=17), says(124), says(124)], ("tick-while-frozen", "a", 2)),
        ([FREEZE, tick(a=20), says(117), tick(a=25), says(125), says(125)], ("tick-while-frozen", "a", 3)),
        ([FREEZE, start("c", 4), says(121), says(121)], ("charge-while-frozen", "c", 1)),
        ([FREEZE, finish("a"), says(100), says(100)], ("charge-while-frozen", "a", 1)),
        ([FREEZE, ROUND, says(0), says(0)], ("reset-while-frozen", None, 1)),
        ([FREEZE, finish("a"), says(117), ROUND, says(100), says(100)], ("reset-while-frozen", None, 3)),
        ([tick(a=2**60), says(117 + 2**60), says(117 + 2**60)], ("sentinel-charged", "a", 0)),
        ([tick(a=2**60), says(100 + 2**60), says(100 + 2**60)], ("sentinel-charged", "a", 0)),
        ([tick(b=2**64 - 1), tick(b=2**64 - 1), says(2**65), says(2**65)], ("sentinel-charged", "b", 0)),
        ([push(a=10, b=100), says(110), says(110)], ("usage-reset-by-resync", "a", 0)),
        ([push(a=10, b=100), says(117), ROUND, says(110), says(110)], ("usage-reset-by-resync", "a", 0)),
        ([FREEZE, push(a=10, b=100), THAW, says(110), says(110)], ("usage-reset-by-resync", "a", 1)),
        ([tick(b=101), push(a=10, b=100), says(110), says(110)], ("usage-reset-by-resync", None, 1)),
        ([tick(a=2**53), tick(b=2**64 - 1), says(2**65), says(2**65)], ("sentinel-charged", "b", 1)),
        ([tick(a=2**64), ROUND, tick(b=2**64), says(2**65), says(2**65)], ("sentinel-charged", None, None)),
        ([tick(a=None), says(2**64 - 1), says(2**64 - 1)], ("sentinel-charged", "a", 0)),
        ([push(a=10, b=100), tick(a=10, b=107), push(a=10, b=100), says(110), says(110)], ("usage-reset-by-resync", None, None)),
        ([start("c", 4), says(117), says(117)], ("missed-charge", "c", 0)),
        ([start("c", 4), says(125), says(125)], ("double-charge", "c", 0)),
        ([finish("a"), says(117), says(117)], ("missed-release", "a", 0)),
        ([finish("a"), says(83), says(83)], ("double-release", "a", 0)),
        ([finish("a"), says(100), finish("a"), says(83), says(83)], ("double-release", "a", 2)),
        ([says(110, "reserved"), finish("a"), *[says(110, "reserved")] * 2], ("missed-release", "a", 1)),
        ([FREEZE, finish("a"), THAW, says(117), says(117), ROUND, says(100)], ("awaiting-rebuild", None, 2)),
        ([FREEZE, finish("a"), THAW, says(117), says(117)], ("awaiting-rebuild", None, 2)),
        ([FREEZE, finish("a"), THAW, says(117), ROUND, says(117), says(117)], ("missed-release", "a", 1)),
        ([FREEZE, finish("a"), finish("b"), THAW, ROUND, says(17), says(17)], ("missed-release", "a", 1)),
        ([push(b=100), says(117), says(117)], ("missed-release", "a", 0)),
        ([finish("a"), *[says(117)] * 8, says(100)], ("late-release", "a", 0)),
        ([resize("b", 160), says(117), says(117)], ("missed-resize", "b", 0)),
        ([resize("b", 160), says(237), says(237)], ("double-resize", "b", 0)),
        ([resize("b", 160), says(177), finish("b"), says(77), says(77)], ("old-size-released", "b", 2)),
        ([push(a=10, b=100), says(217), says(217)], ("recounted-at-resync", "b", 0)),
        ([push(a=10, b=100), says(17), says(17)], ("dropped-at-resync", "b", 0)),
        ([finish("a"), says(107), says(107)], ("reservation-released", "a", 0)),
        ([start("c", 2000 << 20), *[says(117 + 2 * 10**9)] * 2], ("wrong-unit", "c", 0)),
        ([push(a=10, b=100), says(0), says(0)], ("counter-reset", None, 0)),
        ([FREEZE, finish("a"), THAW, says(117), ROUND, says(117), says(100)], ("awaiting-rebuild", None, 2)),
        ([says(0), says(0)], ("counter-reset", None, None)),
        ([ROUND, says(234), says(234)], ("counter-doubled", None, 0)),
        ([says(17), says(17)], ("early-release", "b", None)),
        ([start("c", 4), says(121), finish("c"), says(0), says(0)], ("freed-others", "c", 2)),
        ([start("c", 4, gpu=1), says(121, gpu=1), finish("c"), *[says(117, gpu=1)] * 2], ("partial-release", "c", 2)),
        ([says(117, gpu=0), start("c", 4, gpu=1), *[says(121, gpu=0)] * 2], ("partial-charge", "c", 1)),
    ],
)  # fmt: skip
def test_each_cause(steps, wanted):
    assert blame(*steps) == wanted


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([says(150), says(150)], id="nothing fits"),
        pytest.param([finish("a"), start("c", 17), says(134), says(134)], id="two causes fit"),
        pytest.param(
            [finish("a"), finish("b"), start("c", 117), says(234), says(234)],
            id="one, or two others",
        ),
        pytest.param([start("c", 200), says(217), says(217)], id="a running job's size, by chance"),
        pytest.param([tick(a=None), says(116), says(116)], id="null is no amount"),
        pytest.param([FREEZE, start("c", 4), says(113), says(113)], id="missed only unfrozen"),
        pytest.param([finish("a"), says(117), says(105), says(105)], id="lag, then something else"),
    ],
)
def test_no_blame_without_evidence(steps):
    assert blame(*steps) == ("unexplained", None, None)


def test_a_start_that_the_log_holds_twice_is_blamed_on_the_repeat():
    events = log(*OPENING, start("c", 4), says(121), says(125), says(125))
    events.insert(6, events[4])
    (episode,) = Ledger().fold(events).rows(DRIFT)
    assert (episode.cause, episode.job, episode.event.offset) == ("double-charge", "c", 6)


def test_lag_before_a_fault_is_not_blamed():
    assert blame(finish("a"), says(117), finish("b"), says(100), says(100)) == (
        "missed-release",
        "b",
        2,
    )


def test_the_other_resources_of_a_report_tell_jobs_of_one_size_apart():
    starts = [start("c", 4, cpu=1), start("d", 4, cpu=2), says(125, cpu=3)]
    events = log(*OPENING, *starts, finish("c"), finish("d"), *[says(121, cpu=2)] * 2)
    assert [(one.resource, one.job) for one in Ledger().fold(events).rows(DRIFT)] == [
        ("cpu", "d"),
        ("mem", "d"),
    ]


@pytest.mark.parametrize("missed", [1, 7, 300])
def test_missed_releases_among_identical_tasks_name_the_cause_and_the_group(missed):
    starts = [*(start(task, 3) for task in TASKS), says(117 + 900)]
    ends = [*map(finish, TASKS), *[says(117 + 3 * missed)] * 2]
    (episode,) = Ledger().fold(log(*OPENING, *starts, *ends)).rows(DRIFT)
    assert (episode.cause, episode.job, episode.peak) == ("missed-release", None, 3 * missed)
    (step,) = episode.steps
    assert (step.jobs if missed == 300 else step.suspects) == tuple(TASKS[:100])
    assert episode.candidates == 300


def test_a_mistake_that_is_not_on_the_list_gives_the_window_and_no_job():
    (episode,) = (
        Ledger().fold(log(*OPENING, start("c", 4), finish("a"), *[says(55)] * 2)).rows(DRIFT)
    )
    (step,) = episode.steps
    assert (step.cause, step.jobs, step.suspects) == ("unexplained", (), ())
    assert (step.since.timestamp(), step.at.timestamp()) == (3, 6)
    assert [one.offset for one in step.window] == [4, 5]


def test_the_manual_lists_every_cause():
    manual = (ROOT / "docs" / "rules.md").read_text()
    assert [cause for cause in MISTAKES if f"`{cause}`" not in manual] == []


def test_a_guard_missing_on_every_tick_of_hundreds_of_tasks_is_blamed_on_the_first():
    starts = [*(start(task, 3) for task in TASKS), says(1017), FREEZE]
    storm = [push(a=10, b=100, **dict.fromkeys(TASKS, 3)), tick(**dict.fromkeys(TASKS, 5))] * 3
    told = says(1017 + 3 * 300 * 2)
    assert blame(*starts, *storm, told, told) == ("tick-while-frozen", None, len(starts) + 1)


def test_over_a_thousand_faults_in_busy_traffic():
    events, faults = faulty_log(BUSY, seed=3)
    verdicts = score(audit_events(events).episodes, faults)
    print(sorted(verdicts.items()))
    distinct = {key: count for key, count in verdicts.items() if not key[0][1]}
    right = {kind[0]: count for (kind, verdict), count in distinct.items() if verdict == "right"}
    assert sum(distinct.values()) > 1000
    assert sum(right.values()) >= 0.93 * sum(distinct.values())
    assert len(right) == 10
    assert [key for key in verdicts if key[1] == "wrong"] == []


@pytest.mark.parametrize("lag", [None, Random(1)], ids=["healthy", "lagging"])
def test_a_healthy_or_lagging_scheduler_raises_nothing(lag):
    events = DeltaScheduler(lag=lag).report_on(simulate(replace(BUSY, steps=200), 4), STEP)
    ledger = Ledger().fold(events)
    assert ledger.rows(DRIFT) == []
    assert any(row.unconfirmed for row in ledger.rows(REPORTS)) == bool(lag)
