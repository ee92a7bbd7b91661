"""Times, host lists, array ids and amounts as admins type them, and filters that match nothing."""

import json
import os
import time
from zoneinfo import ZoneInfo

import pytest

from resledger.schemas import BadInput, micros, now
from resledger.schemas.times import HOUR, SECOND
from resledger.schemas.typed_times import parse_duration, parse_time

from support import SCENARIOS, ask, run

OSLO = ZoneInfo("Europe/Oslo")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(
            (one, "2026-12-31T23:00:00Z")
            for one in ("2027-01-01", "20270101", "1 Jan 2027", "2027/01/01")
        ),
        ("2026-07-01 09:30", "2026-07-01T07:30:00Z"),
        ("2026-07-01t09:30:00z", "2026-07-01T09:30:00Z"),
        ("2026-07-01T09:30:00-04:00", "2026-07-01T13:30:00Z"),
        ("1789462800.5", "2026-09-15T09:00:00.5Z"),
    ],
)
def test_a_time_with_no_zone_is_local(typed, meant):
    assert parse_time(typed, OSLO) == micros(meant)


@pytest.mark.parametrize("typed", ["now-2hours", "-2h", "2h", "120 minutes ago", "now-7200"])
def test_a_relative_time(typed):
    assert abs(parse_time(typed) - (now() - 2 * HOUR)) < 60 * SECOND


def test_days_by_name_begin_at_midnight():
    today = int(time.time()) // 86400 * 24 * HOUR
    told = [parse_time(one, ZoneInfo("UTC")) for one in ("Yesterday", "today", "9:00")]
    assert told == [today - 24 * HOUR, today, today + 9 * HOUR]


@pytest.mark.parametrize(
    "typed", ["01/02/2027", "March", "2027-02-30", "2 months ago", "2027-01-01 9:00 XYZ", ""]
)
def test_a_time_that_is_unclear_is_refused(typed):
    with pytest.raises(BadInput):
        parse_time(typed)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("30", 1800),
        ("1:30", 90),
        ("2:00:05", 7205),
        ("1-2", 93600),
        ("1-0:30", 88200),
        ("2h", 7200),
    ],
)
def test_a_time_limit_as_sbatch_takes_it(typed, seconds):
    assert parse_duration(typed) == seconds


@pytest.fixture
def events(tmp_path):
    def job(worker, id_, **more):
        fields = {"worker": worker, "job": id_, "reserved": {"cpu": 1}, "account": "physics"}
        return {"type": "job_started", "at": "2026-12-01T00:30:00Z", **fields, **more}

    declared = {"type": "worker_declared", "at": 1, "capacity": {"cpu": 4, "mem": "64G"}}
    lines = [
        *({**declared, "worker": name} for name in ("n01", "n02", "n03")),
        {"type": "partition_defined", "at": 1, "partition": "p", "workers": "n[01-03]"},
        *(job("n01", "2", alias="2_6"), job("n02", "7", alias="2_5"), job("n03", "25")),
        job("n02", "25"),
    ]
    (path := tmp_path / "events.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


def test_a_date_is_in_the_machines_zone(events):
    def running(zone):
        asked = "jobs", "--from", events, "--at", "2026-12-01 01:00", "--format", "json"
        return len(json.loads(run(*asked, env={**os.environ, "TZ": zone}).stdout))

    assert (running("UTC"), running("Europe/Oslo")) == (4, 0)


@pytest.mark.parametrize(
    ("asked", "wanted"),
    [
        (("--job", "2_5"), "n02/7"),
        (("--job", "2"), "n01/2 n02/7"),
        (("--worker", "n[01,03]"), "n01/2 n03/25"),
        (("--worker", "n01,n03", "--job", "25"), "n03/25"),
    ],
)
def test_array_ids_and_host_lists(events, asked, wanted):
    assert [
        f"{row['worker']}/{row['job']}" for row in ask("jobs", events, *asked)
    ] == wanted.split()


def test_a_job_on_two_workers_is_one_job_of_its_account(events, log):
    run("publish", "--from", events, "--to", log)
    assert [row["jobs"] for row in ask("accounts", log)] == [3]


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (("jobs", "--account", "Physics"), "Did you mean physics?"),
        (("jobs", "--job", "2_9"), "There is no job '2_9'"),
        (("findings", "--worker", "gpu[1-2]"), "There is no worker 'gpu[1-2]'"),
        (("findings", "--kind", "device-share"), "Did you mean device-shared?"),
        (("drift", "--cause", "leak"), "There is no cause 'leak'"),
        (("audit", "--worker", "n1"), "Did you mean n0"),
    ],
)
def test_a_filter_that_can_match_nothing_says_so(events, asked, words):
    assert words in run(*asked, "--from", events, status=4 * (asked[0] == "audit")).stderr


def test_a_filter_that_only_happens_to_match_nothing_is_quiet(events):
    assert (
        run("findings", "--from", events, "--worker", "n01", "--kind", "long-freeze").stderr == ""
    )
    assert ask("pools", events, "--status", "closed") == []


def test_memory_needs_a_unit(events):
    asked = "fit", "--from", events, "--account", "a", "--partition", "p", "--need"
    assert "64000M as in Slurm" in run(*asked, "cpu=1,mem=64000", status=2).stderr
    assert "needs 68.4 GiB" in run(*asked, "mem=70000M").stdout
    assert "needs 128.0 GiB" in run(*asked, f"mem={128 << 30}").stdout


def test_a_name_that_is_not_utf_8_is_no_worker_of_a_file():
    assert ask("pools", SCENARIOS[0], "--worker", "\udcff") == []


def test_nor_of_a_log_with_several_partitions(kafka_log):
    run("publish", "--from", SCENARIOS[0], "--to", kafka_log)
    assert ask("pools", kafka_log, "--worker", "\udcff") == []
    assert ask("audit", kafka_log, "--worker", "\udcff", status=4)["episodes"] == []
