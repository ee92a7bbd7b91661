"""Writes that are repeated or cut short."""

import json
import signal
import subprocess
import time
from datetime import UTC
from random import Random

import pytest

from resledger.projections.history.usage import USAGE
from resledger.schemas import to_json
from resledger.streams import Producer
from resledger.streams.bridges.slurm.sacct import read_dump
from resledger.streams.bridges.slurm.sacct_import import ImportPlanner
from resledger.streams.log.address import parse_log
from resledger.streams.log.open import open_log
from resledger.streams.log.routing import to_messages
from resledger.streams.simulation.cluster import Workload, simulate

from histories import answer
from support import RESLEDGER, ask, event, eventually, run

AN_HOUR_OF_ONE_CPU = [
    event("job_started", 0, job="1", reserved={"cpu": 1}, account="a"),
    event("job_finished", 3600, job="1"),
    event("worker_status", 10800, status="OK"),
]


def usage(events):
    """Half of it from files, so that the past has to be read back."""
    return answer(USAGE, events, [len(events) // 2], by=("worker",))


def lines(events):
    return "".join(json.dumps(to_json(one)) + "\n" for one in events)


async def records(log):
    found = {}
    async with open_log(parse_log(log)) as opened:
        ends = await opened.ends()
        async for batch in opened.read(dict.fromkeys(ends, 0), ends):
            found.setdefault(batch.partition, []).extend((r.key, r.value) for r in batch.records)
    return found


async def append_some(log, events, random):
    """What a killed writer leaves: in each partition, some first part. Returns the whole."""
    async with open_log(parse_log(log), write=True) as opened:
        whole = {}
        for one in events:
            for message in to_messages(one, opened.partitions):
                whole.setdefault(message[0], []).append(message)
        await opened.append(
            [one for some in whole.values() for one in some[: random.randrange(len(some) + 1)]]
        )
    return {partition: [one[1:] for one in some] for partition, some in whole.items()}


def test_a_run_counts_once_however_often_the_log_holds_it():
    (row,) = usage(AN_HOUR_OF_ONE_CPU * 3)
    assert row.reserved_seconds == {"cpu": 3600}


@pytest.mark.parametrize("seed", range(3))
def test_hours_of_events_sent_again_change_no_usage(seed):
    workload = Workload(workers=3, steps=900, burst_chance=0.01, rejoin_chance=0.02, tick_every=9)
    events = list(simulate(workload, seed))
    cut = Random(seed).randrange(len(events) // 2, len(events))
    assert usage(events * 2) == usage(events[:cut] + events) == usage(events) != []


def test_a_lost_job_whose_start_is_sent_again_is_not_billed_again():
    lost = [AN_HOUR_OF_ONE_CPU[0], event("resync", 60, complete=True, jobs=[])]
    later = [event("resync", at, complete=True, jobs=[]) for at in (7200, 9000)]
    partial = event("resync", 8000, complete=False, jobs=[])
    (row,) = usage([*lost, later[0], *lost, partial, later[1]])
    assert row.reserved_seconds == {"cpu": 60}


def start(at):
    return event("job_started", at, job="1", reserved={"cpu": 1})


def finish(at):
    return event("job_finished", at, job="1")


def listed(at):
    return event("resync", at, complete=False, jobs=[{"job": "1", "reserved": {"cpu": 1}}])


LATER = event("worker_declared", 9000, capacity={})
REMOVED = event("worker_status", 200, status="REMOVED")


@pytest.mark.parametrize(
    ("events", "seconds"),
    [
        ([start(500), finish(600), LATER, start(100), finish(110)], 110),
        ([REMOVED, LATER, start(10000), REMOVED, finish(20000)], 10000),
        ([start(100), finish(200), listed(10000), start(100), finish(200), finish(20000)], 10100),
        ([start(100), finish(200), LATER, start(100), listed(10000), finish(10100)], 200),
        ([listed(1000), finish(2000), LATER, start(0), finish(2000)], 2000),
    ],
)
def test_the_past_neither_hides_a_run_nor_counts_one_twice(events, seconds):
    (row,) = usage(events)
    assert row.reserved_seconds == {"cpu": seconds}


@pytest.mark.parametrize("source", ["events.jsonl", "events.avro", "events.db", "-"])
async def test_a_publish_goes_on_where_it_was_cut_short(log, tmp_path, source):
    text, path = lines(simulate(Workload(workers=20, steps=30), 1)), tmp_path / source
    if source != "-":
        run("publish", "--from", "-", "--to", path, stdin=text)
        text = run("publish", "--from", path, "--to", "-").stdout
    events = [event(one.pop("type"), **one) for one in map(json.loads, text.splitlines())]
    whole = await append_some(log, events, Random(source))
    for _ in range(2):
        said = run("publish", "--from", source, "--to", log, stdin=text, cwd=tmp_path).stdout
        assert await records(log) == whole
    assert f"already held {sum(map(len, whole.values())):,} records" in said


async def test_a_publish_passes_over_what_others_wrote_meanwhile(embedded_log):
    other = event("worker_status", 5, "n2", status="CLOSED")
    async with Producer(embedded_log) as producer:
        await producer.publish(other, AN_HOUR_OF_ONE_CPU[0], other, AN_HOUR_OF_ONE_CPU[1], other)
    said = run("publish", "--from", "-", "--to", embedded_log, stdin=lines(AN_HOUR_OF_ONE_CPU))
    assert "up to position 0:6\nThe log already held 2 records" in said.stdout


def test_repeats_within_one_file_are_kept(embedded_log):
    twice = lines([AN_HOUR_OF_ONE_CPU[0], *AN_HOUR_OF_ONE_CPU[1:2] * 2])
    run("publish", "--from", "-", "--to", embedded_log, stdin=twice)
    assert run("publish", "--from", embedded_log, "--to", "-").stdout.count("job_finished") == 2


def test_a_change_and_its_reversal_within_one_second_are_both_news(embedded_log):
    run("publish", "--from", "-", "--to", embedded_log, stdin=lines(AN_HOUR_OF_ONE_CPU[:1]))
    for cpu in 8, 2, 8:
        resize = event("job_resized", 5, job="1", reserved={"cpu": cpu})
        run("publish", "--from", "-", "--to", embedded_log, stdin=lines([resize]))
    assert ask("pools", embedded_log)[0]["in_use"] == {"cpu": 8}


def test_events_that_are_dated_ahead_are_found_too(embedded_log):
    ahead = lines([event("worker_status", time.time() + 1800, status="OK")])
    said = [run("publish", "--from", "-", "--to", embedded_log, stdin=ahead) for _ in range(2)]
    assert ["already held" in one.stdout for one in said] == [False, True]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "large.db"
    run("simulate", "--to", path, "--workers", 300, "--minutes", 10, "--fault", "missed-release")
    return path


async def test_a_killed_publish_run_again_equals_a_clean_one(log, large, tmp_path):
    async with open_log(parse_log(log), write=True) as opened:

        async def has_begun():
            return any((await opened.ends()).values())

        with subprocess.Popen([*RESLEDGER, "publish", "--from", large, "--to", log]) as process:
            await eventually(has_begun)
            process.kill()
    assert "already held" in run("publish", "--from", large, "--to", log).stdout
    for table in "jobs", "counts":
        assert ask(table, log) == ask(table, large)
    assert ask("usage", log, "--by", "account") == ask("usage", large, "--by", "account")


@pytest.mark.parametrize(
    ("name", "ending"), [("backup.avro", signal.SIGKILL), ("backup.jsonl", signal.SIGINT)]
)
async def test_a_backup_appears_whole_or_not_at_all(large, tmp_path, name, ending):
    backup, draft = tmp_path / name, tmp_path / f"{name}.resledger-draft"

    async def has_begun():
        return draft.exists() and draft.stat().st_size

    with subprocess.Popen([*RESLEDGER, "publish", "--from", large, "--to", backup]) as process:
        await eventually(has_begun)
        process.send_signal(signal.SIGSTOP)
        rival = run("publish", "--from", large, "--to", backup, status=1)
        process.send_signal(ending)
        process.send_signal(signal.SIGCONT)
    assert "another process is writing" in rival.stderr
    assert not backup.exists()
    run("publish", "--from", large, "--to", backup)
    assert list(tmp_path.iterdir()) == [backup]
    assert ask("pools", backup) == ask("pools", large)


def test_an_empty_file_keeps_its_mode_and_its_links(tmp_path):
    real, link, more = (tmp_path / f"{name}.jsonl" for name in ("real", "link", "more"))
    more.write_text(lines(AN_HOUR_OF_ONE_CPU))
    real.touch(0o600)
    link.symlink_to(real)
    run("publish", "--from", more, "--to", link)
    assert len(real.read_text().splitlines()) == 3
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)


def test_a_scheduler_may_go_on_writing_a_file_that_is_added_to(tmp_path):
    theirs, more = tmp_path / "theirs.jsonl", tmp_path / "more.jsonl"
    more.write_text(lines(AN_HOUR_OF_ONE_CPU[1:2]))
    with theirs.open("a", buffering=1) as scheduler:
        scheduler.write(lines(AN_HOUR_OF_ONE_CPU[:1]))
        run("publish", "--from", more, "--to", theirs)
        scheduler.write(lines(AN_HOUR_OF_ONE_CPU[2:]))
    assert len(theirs.read_text().splitlines()) == 3


@pytest.mark.parametrize(("at", "retried"), [(2, False), (2, True), (9, False)])
async def test_a_round_that_missed_a_partition_is_not_restored(kafka_log, tmp_path, at, retried):
    def starts(at, job):
        return [event("job_started", at, f"n{n}", job=job, reserved={"cpu": 1}) for n in range(20)]

    async with open_log(parse_log(kafka_log), write=True) as log:

        def messages(*events):
            return [message for one in events for message in to_messages(one, log.partitions)]

        cut_short = messages(event("round", at, round=1))
        later = messages(*starts(3, "later"), event("round", 4, round=2))
        await log.append(messages(*starts(1, "early")) + cut_short[:1] + later)
        await log.append(cut_short if retried else [])
    backup = tmp_path / "backup.avro"
    assert "Left out 1 round that" in run("publish", "--from", kafka_log, "--to", backup).stdout
    assert "no round 1" in run("jobs", "--from", backup, "--at-round", 1, status=2).stderr
    assert ask("jobs", backup, "--at-round", 2) == ask("jobs", kafka_log, "--at-round", 2)


DUMP = """JobIDRaw|Account|Start|End|NodeList|AllocTRES
1|ml|2026-03-01T01:00:00|2026-03-01T02:00:00|n[1-4]|cpu=8
2|ml|2026-03-01T01:00:00|2026-03-01T03:00:00|n[1-2]|cpu=2
2|ml|2026-03-01T03:00:00|2026-03-01T04:00:00|n[2-3]|cpu=4
2|ml|2026-03-01T05:00:00|2026-03-01T06:00:00|n4|cpu=1
3|bio|2026-03-01T02:00:00|2026-03-01T03:00:00|n[1-2]|cpu=6
3|bio|2026-03-01T08:00:00|Unknown|n[2-4]|cpu=3
"""


@pytest.mark.parametrize("seed", range(40))
def test_an_import_that_is_cut_short_twice_ends_as_a_clean_one(seed):
    runs, random = read_dump(DUMP, None, None, UTC).runs, Random(seed)

    def planned(log):
        planner = ImportPlanner(runs)
        for offset, one in enumerate(log):
            planner.apply(0, offset, one)
        return planner.plan(runs[-1].start).events

    log, end = [], event("round", "2026-03-01T09:00:00Z", round=1)
    for _ in range(2):
        events = planned(log)
        for worker in "n1", "n2", "n3", "n4":
            own = [one for one in events if one.worker == worker]
            log += own[: random.randrange(len(own) + 1)]
    log += planned(log)
    assert planned(log) == []
    assert usage([*log, end]) == usage([*planned([]), end])
    assert sum(row.reserved_seconds["cpu"] for row in usage([*log, end])) == 26 * 3600
