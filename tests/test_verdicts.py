"""The audit's verdict on logs that mislead, and on schedulers that know nothing of its code."""

import json
from collections import Counter

import pytest

from resledger.projections import DRIFT, TIMING, Ledger, assert_no_drift, audit_events
from resledger.schemas import to_json
from resledger.streams import Producer

from scoring import SCHEDULERS, trial
from support import ROOT, ask, event, eventually, output, run

VERDICTS = ROOT / "tests" / "verdicts"
ANSWERS = json.loads((VERDICTS / "answers.json").read_text())


def start(at, job, worker="n1", **reserved):
    return event("job_started", at, worker, job=job, reserved=reserved)


def finish(at, job, worker="n1"):
    return event("job_finished", at, worker, job=job)


def says(at, worker="n1", **in_use):
    return event("pool_reported", at, worker, in_use=in_use)


def table(command, events, *arguments, status=0):
    text = "".join(json.dumps(to_json(one)) + "\n" for one in events)
    done = run(command, "--from", "-", *arguments, stdin=text, status=status)
    return [" ".join(line.split()) for line in done.stdout.splitlines()]


LEAK = [
    start(0, "a", cpu=2, mem=5437),
    says(10, cpu=2, mem=5437),
    finish(12, "a"),
    *(says(at, cpu=2, mem=5437) for at in (20, 30)),
]


@pytest.mark.parametrize("name", ANSWERS)
def test_each_misleading_log(name):
    source, wanted = VERDICTS / f"{name}.jsonl", ANSWERS[name]
    episodes = ask("audit", source, status=wanted["status"])["episodes"]
    named = [
        {"cause": step["cause"], "job": job, "event": step["event"] and step["event"]["type"]}
        for episode in episodes
        for step in episode["steps"]
        for job in step["jobs"]
    ]
    for blame in wanted.get("names", ()):
        assert any(blame.items() <= one.items() for one in named), named
    assert not {one["job"] for one in named} & set(wanted.get("innocent", ()))
    if "in_use" in wanted:
        assert {one["worker"]: one["in_use"] for one in ask("pools", source)} == wanted["in_use"]


def test_the_example_that_opens_the_package():
    events = [start(0, "a", mem=4000), start(1, "b", mem=5437), says(10, mem=9437)]
    events += [says(20, mem=5437), finish(19.8, "a"), finish(27, "b")]
    audit = audit_events([*events, *(says(at, mem=5437) for at in (40, 50, 60, 70))])
    assert [(one.cause, one.job) for one in audit.episodes] == [("missed-release", "b")]
    assert [one.lag_seconds for one in audit.timing] == [0.2]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_poor_timing_alone_is_never_drift(scheduler):
    total = sum((trial(scheduler, "healthy", seed) for seed in range(20)), Counter())
    assert total["reports"] > 3000
    assert total["alarms"] == 0


@pytest.mark.parametrize("mode", ["orderly", "flawed"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_drift_is_found_and_no_innocent_job_is_named(scheduler, mode):
    total = sum((trial(scheduler, mode, seed) for seed in range(16)), Counter())
    assert total["found"] >= 0.9 * total["drifting"] > 0
    assert (total["alarms"], total["innocent"]) == (0, 0)


@pytest.mark.parametrize(
    ("scheduler", "seed"),
    [("queue", 1428), ("agent", 190), ("queue", 10046), ("threaded", 20386)],
    ids=["a lost job reruns", "a resync undoes a resize", "the last is ahead", "a late tick"],
)  # fmt: skip
def test_rare_races_are_no_drift(scheduler, seed):
    assert trial(scheduler, "healthy", seed)["alarms"] == 0


def test_one_fault_is_one_row_with_all_its_resources():
    _, row, _, summary = table("audit", LEAK, status=3)
    assert row.startswith("n1 cpu +2, mem +5.3 KiB 1970-01-01T00:00:20Z still open missed-release")
    assert summary == "Compared 3 reports: 1 fault in 2 episodes, 0 unconfirmed runs."


def test_a_job_released_from_another_worker_is_one_fault():
    other = [start(0, "b", "n2", cpu=8, mem=9000), says(10, "n2", cpu=8, mem=9000)]
    other += [says(at, "n2", cpu=6, mem=9000 - 5437) for at in (21, 31)]
    _, row, _, _ = table("audit", [*LEAK, *other], status=3)
    assert row.startswith("n1, n2 cpu +2, mem +5.3 KiB on n1; cpu -2, mem -5.3 KiB on n2")
    assert "wrong-worker The scheduler charged job a to one worker and released it from" in row


def test_fractions_of_a_second_show_where_they_decide_the_order():
    events = [*LEAK[:2], finish(19.25, "a"), *(says(at, cpu=2, mem=5437) for at in (19.5, 30, 40))]
    row = table("audit", events, status=3)[1]
    assert "00:00:19.500Z still open" in row
    assert "job_finished at 1970-01-01T00:00:19.250Z" in row
    assert any(
        line.startswith("2 1970-01-01T00:00:19.250Z") for line in table("explain", events, "n1")
    )


def test_explain_shows_the_steps_and_folds_idle_rounds():
    rounds = [event("round", at, round=at) for at in range(31, 131)]
    second = [start(140, "b", cpu=64), *(says(at, cpu=130, mem=5437) for at in (150, 160))]
    lines = table("explain", [*LEAK, *rounds, *second], "n1")
    assert "cpu +2, mem +5.3 KiB. The scheduler never released job a" in lines[1]
    assert "cpu +64. The scheduler charged job b twice" in lines[2]
    assert [line.partition("OK 0 ")[2] for line in lines if "round" in line] == [
        "100 rounds, until 1970-01-01T00:02:10Z"
    ]
    assert sum("CULPRIT" in line for line in lines) == 2


def test_a_leak_shows_in_rare_reports_despite_a_flaw():
    events = [start(1, "z", cpu=4), start(0.99, "a", cpu=2), says(9, cpu=6), finish(14, "a")]
    audit = audit_events([*events, *(says(at, cpu=6) for at in (300, 600, 900))])
    assert [one.cause for one in audit.episodes] == ["missed-release"]


@pytest.mark.parametrize(
    ("scheduler", "mode", "seed"),
    [
        ("lease", "healthy", 30125),  # A task of the same size hides one that is in doubt.
        ("lease", "orderly", 30130),  # Two leaks are taken for lag, and then for one step.
        ("lease", "orderly", 30069),  # The difference keeps changing after a thaw.
        ("lease", "flawed", 30120),  # The same difference stands before a freeze and after it.
        ("threaded", "orderly", 40058),  # A restart comes just after a busy worker's first finish.
        ("queue", "orderly", 40000),  # A stray release cancels the charge of a job of its size.
        ("simulator", "flawed", 40017),  # A frozen figure swings both ways.
        ("simulator", "flawed", 50376),  # It moves in a freeze that comes before the rebuild.
        ("lease", "healthy", 60207),  # A lost job runs again, and its finish is dated too early.
        ("lease", "orderly", 60068),  # Another worker's task has the size of one that runs here.
        ("queue", "orderly", 60115),  # Identical tasks add up to the step, by chance.
        ("master", "healthy", 70277),  # A sample hides a resize that the ledger dropped.
        ("queue", "flawed", 40015),  # A late start, and then a lost one of the same size.
        ("queue", "flawed", 20024),  # Stale reports look like late releases.
        ("queue", "flawed", 20098),  # Tasks of stock sizes add up to two leaks by chance.
        ("threaded", "flawed", 20066),  # Hundreds of tasks, and a leak that never stands still.
    ],
)
def test_hard_logs_are_judged_rightly(scheduler, mode, seed):
    result = trial(scheduler, mode, seed)
    assert (result["alarms"], result["innocent"]) == (0, 0)
    assert result["found"] == result["drifting"]


def test_a_whole_job_may_come_after_the_reports_that_show_it():
    reports = [says(half / 2, cpu=int(3 <= half <= 11)) for half in range(40)]
    events = [
        *reports[:13],
        start(1.4, "a", cpu=1),
        *reports[13:22],
        finish(5.8, "a"),
        *reports[22:],
    ]
    assert audit_events(events).episodes == []


def test_unconfirmed_runs_can_be_listed():
    events = [says(1, cpu=0), says(10, cpu=5), says(20, cpu=0)]
    assert "n1 cpu charged 1970-01-01T00:00:10Z 1970-01-01T00:00:10Z 5 1" in table(
        "audit", events, "--unconfirmed"
    )
    assert len(table("audit", events, "--unconfirmed", "--format", "csv")) == 2


def late_events(lag, minutes=20):
    """A correct scheduler, whose starts and finishes reach the log late."""
    timed = [(at, says(at, cpu=1 + at // 30 % 7)) for at in range(5, 60 * minutes, 10)]
    for at in range(0, 60 * minutes, 30):
        timed.append((at + lag, start(at + 0.5, f"j{at}", cpu=1 + at // 30 % 7)))
        timed.append((at + 29.9 + lag, finish(at + 29.9, f"j{at}")))
    return [one for _, one in sorted(timed, key=lambda pair: pair[0])]


@pytest.mark.parametrize("lag", [6, 20, 45])
def test_a_long_lag_is_measured_and_is_no_drift(lag):
    (timing,) = assert_no_drift(late_events(lag)).timing
    assert lag - 10 < timing.lag_seconds <= lag


def test_timing_that_is_too_poor_to_judge_is_the_instrumentations_fault():
    said = table("audit", late_events(125), status=4)[-1]
    assert said.startswith("The instrumentation is at fault on n1: events came up to 12")
    with pytest.raises(AssertionError, match="instrumentation is at fault"):
        assert_no_drift(late_events(125))


def test_the_events_that_the_ledger_dropped_are_counted():
    events = [says(1, cpu=0), start(10, "a", cpu=1), finish(11, "a"), start(12, "a", cpu=1)]
    events += [finish(11.5, "a"), says(20, cpu=0), says(30, cpu=0), says(40, cpu=0)]
    assert [row.dropped for row in Ledger().fold(events).rows(TIMING)] == [{"stale-finish": 1}]
    assert "the ledger dropped 1 event (1 stale-finish)" in table("audit", events)[-1]


async def test_an_episode_that_late_events_account_for_is_withdrawn(log, workers):
    service = workers.service(log, "--checkpoint-every", 0.2)

    async def episodes(count):
        return len(await output(log, "drift")) == count

    async with Producer(log) as producer:
        await producer.publish(says(1, cpu=0), says(10, cpu=3), says(12, cpu=3))
        await eventually(lambda: episodes(1))
        await producer.publish(start(9, "a", cpu=3), says(20, cpu=3))
        await eventually(lambda: episodes(0))
    assert ask(DRIFT.name, service[0].url) == []
    assert ask("audit", service[0].url) == ask("audit", log)


def test_the_assertion_fails_with_the_explanation():
    with pytest.raises(AssertionError, match=r"n1 drifted by cpu \+2, .* never released job a"):
        assert_no_drift(map(to_json, LEAK))


def test_the_assertion_can_require_reports():
    assert assert_no_drift(LEAK[:2]).reports_compared == 1
    with pytest.raises(AssertionError, match="Compared 1 report, and the test needs at least 2"):
        assert_no_drift(LEAK[:2], min_reports=2)
    with pytest.raises(AssertionError, match="Nothing could be compared"):
        assert_no_drift([])
