"""Time travel, `audit` and `explain`, through the command line."""

import csv
import json
import os
import pty
import subprocess
import termios
from contextlib import suppress

import pytest

from resledger.projections import JOBS
from resledger.projections.ledger import Ledger
from resledger.schemas import to_json
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.topics import admin_client
from resledger.streams.log.open import open_log
from resledger.streams.replay.reader import open_source
from resledger.streams.replay.replay import replay

from support import RESLEDGER, SCENARIOS, ask, event, run

NAMED = {path.stem: path for path in SCENARIOS}
INCIDENT = NAMED["tick-while-frozen"]


def write(path, events):
    path.write_text("".join(json.dumps(to_json(one)) + "\n" for one in events))
    return path


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    path = tmp_path_factory.mktemp("audit") / "faulty.jsonl"
    faults = ["--fault", "missed-release", "--fault", "tick-while-frozen", "--fault-rate", 0.3]
    run("simulate", "--to", path, "--workers", 12, "--minutes", 20, *faults)
    return path


@pytest.mark.parametrize("kind", ["file", "embedded_log", "kafka_log"])
def test_time_travel(request, kind, tmp_path):
    source = write(
        tmp_path / "events.jsonl",
        [
            event("job_started", 1, "n1", job="a", reserved={"cpu": 1}),
            event("round", 2, round=1),
            event("job_started", 9, "n2", job="ahead", reserved={"cpu": 1}),
            event("round", 4, round=1),  # The scheduler has restarted.
            event("job_started", 3, "n3", job="late", reserved={"cpu": 1}),
            event("round", 4, round=1),
            event("partition_removed", 4, partition="p"),
            event("partition_removed", 3, partition="p"),
            event("partition_removed", 6, partition="p"),
            event("partition_removed", 5, partition="p"),
        ],
    )
    if kind != "file":
        run("publish", "--from", source, "--to", source := request.getfixturevalue(kind))
    assert [job["job"] for job in ask("jobs", source, "--at", 3)] == ["a", "late"]
    assert [job["job"] for job in ask("jobs", source, "--at-round", 1)] == ["a", "ahead"]
    assert ask("counts", source, "--at-round", 1) == [{"reason": "stale-partition", "count": 1}]


async def test_a_replay_joins_no_group_and_stops_at_the_end_that_it_saw(kafka_log):
    async with Producer(kafka_log) as producer, admin_client(parse_log(kafka_log)) as admin:
        groups = await admin.list_consumer_groups()
        await producer.publish(event("job_started", 1, job="a", reserved={}))
        async with open_source(parse_log(kafka_log)) as source:
            await producer.publish(event("job_started", 2, job="b", reserved={}))
            await replay(source, (ledger := Ledger(source.partitions)).apply)
            assert [row.job for row in ledger.rows(JOBS)] == ["a"]
        assert set(await admin.list_consumer_groups()) <= set(groups)


def test_a_long_replay_shows_progress_on_a_terminal_only(tmp_path):
    source = tmp_path / "long.jsonl"
    source.write_text(INCIDENT.read_text() * 20_000)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [*RESLEDGER, "counts", "--from", source]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # Read to the end, or a full terminal would block the command.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert process.returncode == 0
    assert b"Replaying" in shown
    assert run("counts", "--from", INCIDENT).stderr == ""


def test_the_table_is_one_plain_line_a_fault():
    _, row, _, summary = run("audit", "--from", INCIDENT, status=3).stdout.splitlines()
    assert " ".join(row.split()) == (
        "n1 mem +4.0 GiB 2026-09-15T09:00:21Z 20 seconds tick-while-frozen The scheduler applied "
        "a sample of job a to the frozen pool (rusage at 2026-09-15T09:00:15Z)."
    )
    assert summary == "Compared 4 reports: 1 episode, 0 unconfirmed runs."


@pytest.mark.parametrize("form", ["table", "json", "csv"])
def test_with_no_reports_it_says_that_nothing_could_be_compared(form):
    for arguments in (
        [NAMED["resync-races"]],
        [INCIDENT, "--worker", "n9"],
        [INCIDENT, "--resource", "cpu"],
    ):
        done = run("audit", "--from", *arguments, "--format", form, status=4)
        assert "Nothing could be compared" in done.stdout + done.stderr


def test_open_episodes_come_first_and_then_the_largest(faulty):
    midway = "--at", "2026-01-01T00:10:45Z"
    episodes = ask("audit", faulty, "--resource", "mem", *midway, status=3)["episodes"]
    order = [(one["resolved_at"] is not None, -abs(one["peak"])) for one in episodes]
    assert order == sorted(order)
    assert {resolved for resolved, _ in order} == {True, False}


def test_filters(faulty):
    everything = ask("audit", faulty, status=3)
    since, until = "2026-01-01T00:05:00Z", "2026-01-01T00:10:00Z"
    for arguments, keep, compared in [
        (["--worker", "n03"], lambda one: one["worker"] == "n03", 120),
        (["--resource", "cpu"], lambda one: one["resource"] == "cpu", 12 * 120),
        (
            ["--since", since, "--until", until],
            lambda one: (
                one["first_seen"][:19] < until[:19]
                and (one["resolved_at"] or "9")[:19] >= since[:19]
            ),
            12 * 30,
        ),
    ]:
        some = ask("audit", faulty, *arguments, status=3)
        assert sorted(some["episodes"], key=str) == sorted(
            filter(keep, everything["episodes"]), key=str
        )
        assert some["reports_compared"] == compared


def test_awaiting_a_rebuild_is_listed_and_is_not_drift(tmp_path):
    source = write(
        tmp_path / "events.jsonl",
        [
            event("job_started", 1, job="a", reserved={"cpu": 2}),
            event("worker_status", 2, status="UNAVAIL"),
            event("job_finished", 3, job="a"),
            event("worker_status", 4, status="OK"),
            *(event("pool_reported", at, in_use={"cpu": 2}) for at in (5, 6)),
            event("round", 7, round=1),
            event("pool_reported", 8, in_use={"cpu": 0}),
        ],
    )
    assert [one["cause"] for one in ask("audit", source)["episodes"]] == ["awaiting-rebuild"]


def test_the_audit_goes_back_to_the_log_for_evidence_that_workers_do_not_keep(tmp_path):
    jobs = range(1, 9001)
    source = write(
        tmp_path / "events.jsonl",
        [
            event("pool_reported", 1, in_use={"mem": 0}),
            *(event("job_started", 2, job=str(n), reserved={"mem": 10**6 + n}) for n in jobs),
            *(
                event("pool_reported", at, in_use={"mem": sum(10**6 + n for n in jobs) + 10**6 + 7})
                for at in (3, 4)
            ),
        ],
    )
    assert [one["cause"] for one in ask("drift", source)] == ["unexplained"]
    (episode,) = ask("audit", source, status=3)["episodes"]
    assert (episode["cause"], episode["job"]) == ("double-charge", "7")


async def test_no_audit_hides_that_records_were_rejected(log):
    run("publish", "--from", INCIDENT, "--to", log)
    async with open_log(parse_log(log), write=True) as opened:
        await opened.append([(0, b"n1", b"rubbish")])
    run("publish", "--from", "-", "--to", log, stdin="oops\n", status=2)
    assert "lacks 1 rejected record" in run("audit", "--from", log, status=3).stdout
    assert ask("audit", log, status=3)["rejected_records"] == 1
    listed = [(one["source"], one["reason"], one["value"]) for one in ask("rejected", log)]
    assert listed == [
        ("events", "undecodable", "cnViYmlzaA=="),
        ("stdin", "undecodable", "b29wcwo="),
    ]


def test_explain_marks_the_culprit_and_the_skipped_ticks(log):
    run("publish", "--from", INCIDENT, "--to", log)
    lines = [
        " ".join(line.split()) for line in run("explain", "n1", "--from", log).stdout.splitlines()
    ]
    for wanted in [
        "7 2026-09-15T09:00:15Z RECONCILING 3.0 GiB rusage a: mem 3.0 GiB <== CULPRIT "
        "skipped-tick-frozen",
        "11 2026-09-15T09:00:25Z RECONCILING 3.0 GiB rusage a: mem 3.0 GiB <== CULPRIT "
        "skipped-tick-frozen",
        "13 2026-09-15T09:00:31Z RECONCILING 3.0 GiB 7.0 GiB +4.0 GiB pool_reported",
    ]:
        assert wanted in lines


def test_explain_shows_the_figure_that_a_report_was_compared_with(tmp_path):
    events = [
        event("job_started", 1, job="a", reserved={"gpu": 0}, devices={"gpu": ["0"]}),
        event("pool_reported", 2, in_use={"gpu": 1}, basis="distinct"),
    ]
    timeline = ask("explain", write(tmp_path / "log.jsonl", events), "n1")["timeline"]
    assert timeline[-1]["ledger"] == {"gpu": 1}


def test_explain_a_moment_or_a_job():
    def offsets(source, *arguments):
        return [step["offset"] for step in ask("explain", source, "n1", *arguments)["timeline"]]

    assert offsets(INCIDENT, "--around", "2026-09-15T09:00:22Z", "--context", 2) == [
        8,
        9,
        10,
        11,
        12,
    ]
    assert offsets(INCIDENT, "--at-round", 2, "--context", 3) == [6, 7, 8]
    assert offsets(NAMED["missed-release"], "--job", "c") == [4, 6, 7]
    assert offsets(NAMED["resync-races"], "--job", "gone") == [1, 5]
    rows = csv.DictReader(
        run("explain", "n1", "--from", INCIDENT, "--format", "csv").stdout.splitlines()
    )
    assert [row["offset"] for row in rows if row["culprit"] == "true"] == ["7", "11"]
    assert (
        "no events of the worker 'n9'" in run("explain", "n9", "--from", INCIDENT, status=2).stderr
    )
    assert (
        "no episode 2" in run("explain", "n1", "--from", INCIDENT, "--episode", 2, status=2).stderr
    )


def test_an_export_is_small_and_reproduces_the_episode(faulty, tmp_path):
    def verdict(episode):
        steps = [(one["at"], one["amount"], one["cause"], one["jobs"]) for one in episode["steps"]]
        placeless = {**episode, "explanations": None, "steps": steps}
        return {**placeless, "event": episode["event"] and episode["event"]["at"]}

    whole = sum('"n03"' in line for line in faulty.read_text().splitlines())
    episodes = ask("audit", faulty, "--worker", "n03", status=3)["episodes"]
    for number, episode in list(enumerate(episodes, 1))[:4]:
        small = tmp_path / f"{number}.jsonl"
        run("explain", "n03", "--from", faulty, "--episode", number, "--export", small)
        assert verdict(episode) in map(verdict, ask("audit", small, status=3)["episodes"])
        assert len(small.read_text().splitlines()) < whole / 4
    assert (
        "does not exist yet"
        in run("explain", "n03", "--from", faulty, "--export", small, status=2).stderr
    )


def test_a_log_large_enough_for_several_processes_gives_the_same_answers(kafka_log):
    faults = "--fault", "double-charge", "--fault-rate", 0.01
    run("simulate", "--to", kafka_log, "--workers", 400, "--minutes", 16, *faults)
    for command, status in ("audit", 3), ("partitions", 0):
        arguments = command, "--from", kafka_log, "--format", "json"
        on_one_core = run(
            *arguments, status=status, preexec_fn=lambda: os.sched_setaffinity(0, [0])
        )
        assert run(*arguments, status=status).stdout == on_one_core.stdout
