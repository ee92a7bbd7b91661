"""Saved snapshots and accounting dumps. tests/slurm holds captures of Slurm 22.05.8."""

import csv
import io
import json
import os
from datetime import UTC

import pytest

from resledger.projections import DRIFT, FINDINGS, JOBS, POOLS, REPORTS, Ledger
from resledger.schemas import BadInput, JobStarted, micros
from resledger.schemas.times import SECOND
from resledger.streams.bridges.slurm import json_reader
from resledger.streams.bridges.slurm.sacct import read_runs
from resledger.streams.bridges.slurm.snapshot_files import read_snapshot
from resledger.streams.bridges.slurm.translate import Translator

from support import ROOT, ask, run

CAPTURES = ROOT / "tests" / "slurm"
AT = micros("2027-01-01T02:32:00Z")
MIB = 1 << 20


def snapshot(name):
    return read_snapshot(CAPTURES / f"{name}.nodes.txt", CAPTURES / f"{name}.jobs.txt", UTC)


def folded(*snapshots):
    ledger = Ledger()
    for number, one in enumerate(snapshots):
        ledger.fold(Translator().translate(one, AT + number * SECOND, everything=True))
    return ledger


@pytest.mark.parametrize(
    "names",
    [
        ["mixed/running"],
        [
            "suspend/1-running",
            "suspend/2-suspended",
            "suspend/3-second-job",
            "suspend/4-resumed-overlap",
        ],
        ["preempt-suspend/1-preempted"],
        ["oversubscribe/running"],
        ["completing/1-epilog"],
        [
            "requeue/1-running",
            "requeue/2-requeued-and-shrunk",
            "requeue/3-restarted",
            "requeue/4-ended",
        ],
    ],
    ids=lambda names: names[0].partition("/")[0],
)
def test_no_false_alarms(names):
    rows = folded(*map(snapshot, names)).rows(REPORTS)
    assert any(row.reported for row in rows) or "ended" in names[-1] or "epilog" in names[-1]
    assert [
        (row.worker, row.resource) for row in rows if row.reported != row.ledger or row.unconfirmed
    ] == []


def runs_told(name, *times):
    translator = Translator()
    told = (translator.translate(snapshot(name), micros(at), everything=False) for at in times)
    return [event.job for events in told for event in events if isinstance(event, JobStarted)]


@pytest.mark.parametrize("at", ["2027-01-02T05:42:45Z", "2027-01-02T05:43:05Z"])
def test_the_planned_run_of_a_requeued_job_is_no_run(at):
    assert runs_told("completing/requeued", at) == []


@pytest.mark.parametrize(
    ("name", "ended"),
    [("requeue/4-ended", "2027-01-01T02:19:37Z"), ("completing/1-epilog", "2027-01-01T02:19:03Z")],
)
def test_a_run_that_ends_just_after_the_snapshot_began_is_told_and_only_once(name, ended):
    early = (micros(ended) - 2 * SECOND) // SECOND
    assert runs_told(name, early) == runs_told(name, early, ended) == runs_told(name, ended) != []


def test_two_jobs_on_one_core_are_still_shown():
    ledger = folded(snapshot("oversubscribe/running"))
    assert ledger.rows(POOLS, worker="cpu2")[0].in_use["cpu"] == 12
    assert {row.kind for row in ledger.rows(FINDINGS)} == {"device-shared", "over-capacity"}


def test_lost_cores_from_saved_snapshots():
    names = "3-second-job", "4-resumed-overlap", "5-second-ended", "5-second-ended"
    (episode,) = folded(*(snapshot(f"suspend/{name}") for name in names)).rows(DRIFT)
    assert (episode.worker, episode.resource, episode.peak) == ("gpu1", "cpu", -8)
    assert (episode.cause, episode.job) == ("shared-release", "16")


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("controller-restart/2-just-after", {"RECONCILING"}),
        ("node-states/powering-down", {"OK", "UNAVAIL"}),
        ("drain/down-fail-reboot", {"OK", "RECONCILING", "UNAVAIL"}),
    ],
)
def test_statuses_and_no_report_for_a_frozen_node(name, wanted):
    ledger = folded(snapshot(name))
    assert {pool.status for pool in ledger.rows(POOLS)} == wanted
    unfrozen = {pool.worker for pool in ledger.rows(POOLS, frozen=False)}
    assert {row.worker for row in ledger.rows(REPORTS)} == unfrozen


def test_text_and_json_give_the_same_tables(tmp_path):
    mixed, tables = CAPTURES / "mixed", []
    lined = tmp_path / "lined.txt"
    text = (mixed / "running.jobs.txt").read_text()
    for field in "UserId", "Priority", "JobState", "Partition", "MinCPUsNode":
        text = text.replace(f" {field}=", f"\n   {field}=")
    lined.write_text(text, "utf-8-sig", newline="\r\n")
    for nodes, jobs in (
        ("running.nodes.txt", "running.jobs.txt"),
        ("sinfo.json", "squeue.json"),
        ("sinfo.json", lined),
    ):
        log = tmp_path / f"{len(tables)}.db"
        files = "--nodes", mixed / nodes, "--jobs", mixed / jobs
        run("import", "slurm", *files, "--to", log, "--zone", "UTC", "--at", "2026-01-01T00:00:00Z")
        tables.append([ask(table, log) for table in ("pools", "jobs", "reports")])
    assert tables[0] == tables[1] == tables[2]
    named = next(job for job in tables[0][1] if job["job"] == "5")  # "x JobState=FAILED Mem=1|y"
    assert named["reserved"] == {"cpu": 4, "mem": 100 * MIB}


def test_json_of_later_api_versions():
    def number(value):
        return {"set": True, "infinite": False, "number": value}

    node = {"name": "n1", "state": ["MIXED", "DRAIN"], "gres": "gpu:h100:4(S:0-1),shard:8"}
    node |= {
        "cpus": 8,
        "effective_cpus": 6,
        "cores": 2,
        "threads": 2,
        "slurmd_start_time": number(1),
    }
    node |= {"real_memory": 900, "specialized_memory": 100, "alloc_cpus": 2, "alloc_memory": 50}
    nodes = json_reader.read_nodes(
        json.dumps({"nodes": [node | {"gres_used": "gpu:h100:2(IDX:0,3)"}]})
    )
    assert (nodes["n1"].status, nodes["n1"].capacity) == (
        "CLOSED",
        {"cpu": 6, "mem": 800 * MIB, "gpu": 4},
    )
    cores = [
        {"index": 0, "status": ["UNALLOCATED"]},
        {"index": 1, "status": ["ALLOCATED", "IN_USE"]},
    ]
    share = {"name": "n1", "cpus": {"count": 2}, "memory": {"allocated": 50}}
    job = {"job_id": 7, "job_state": ["RUNNING"], "gres_detail": ["gpu:h100:2(IDX:0,3)"]}
    job |= {"priority": number(1), "start_time": number(5), "end_time": number(9)}
    job["job_resources"] = {
        "nodes": {"allocation": [share | {"sockets": [{"index": 1, "cores": cores}]}]}
    }
    found = json_reader.read_jobs(json.dumps({"jobs": [job]}), nodes)["7"].shares["n1"]
    assert found.reserved == nodes["n1"].allocated
    assert found.devices == {"cpu": ("6", "7"), "gpu": ("0", "3")}


JOB_TEXT = (CAPTURES / "mixed" / "running.jobs.txt").read_text()


@pytest.mark.parametrize(
    ("jobs", "words"),
    [
        ('{"errors": [{"source": "slurm_load_jobs"}], "jobs": []}', "reported an error"),
        ("slurm_load_jobs error: Unable to contact slurm controller", "there are no jobs"),
        ("", "there are no jobs"),
        ("No jobs in the system\n", "PrivateData"),
        (JOB_TEXT[:1500], "cut short"),
        (JOB_TEXT.replace(" CPU_IDs=", " X="), "needs -d"),
    ],
    ids=["json", "error", "empty", "hidden", "cut", "no details"],
)
def test_a_failed_or_partial_listing_is_never_no_jobs(tmp_path, jobs, words):
    (tmp_path / "jobs").write_text(jobs)
    with pytest.raises(BadInput, match=words):
        read_snapshot(CAPTURES / "mixed" / "running.nodes.txt", tmp_path / "jobs", UTC)


def test_a_record_forged_in_a_name_is_not_read(tmp_path, caplog):
    first = JOB_TEXT.splitlines()[0]
    forged = first[first.index(" UserId") :].replace("Mem=1000", "Mem=1")
    (tmp_path / "jobs").write_text(JOB_TEXT.replace("JobName=wrap", f"JobName={forged}", 1))
    ledger = folded(read_snapshot(CAPTURES / "mixed" / "running.nodes.txt", tmp_path / "jobs", UTC))
    assert ledger.rows(JOBS, job="1") == ledger.rows(REPORTS, worker="cpu1") == []
    assert "job 1 can be read in two ways" in caplog.text


HEADER = "JobID|JobName|Account|Start|End|Elapsed|NodeList|AllocTRES"
ROWS = [
    "1|a|ml|2026-03-01T10:00:00|2026-03-01T11:00:00|01:00:00|n[1-3]|cpu=7,mem=1.50G,gres/gpu=2,gres/gpu:a100=2",
    "1.batch|batch|ml|2026-03-01T10:00:00|2026-03-01T11:00:00|01:00:00|n1|cpu=3,mem=1G",
    "2|b|ml|None|2026-03-01T10:00:00|00:00:00|None assigned|",
    "3|c|bio|2026-03-01T10:30:00|Unknown|00:30:00|n1|cpu=1,mem=100M",
]  # fmt: skip
DUMP = "\n".join([HEADER, *ROWS]) + "\n"


def as_a_spreadsheet_saves_it(delimiter):
    saved = io.StringIO()
    rows = [
        ["Jobs in March"],
        [],
        *(line.replace("T1", " 1").split("|") for line in DUMP.splitlines()),
        [""] * 8,
    ]
    csv.writer(saved, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return saved.getvalue()


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (DUMP.replace("|", "☃"), None),
        (DUMP.replace("\n", "|\n"), None),
        (DUMP.replace(HEADER, HEADER.lower()), None),
        ("\n".join("|".join(reversed(line.split("|"))) for line in DUMP.splitlines()), None),
        (DUMP.replace("|a|", "|a|b\nc|"), None),
        (DUMP + DUMP, None),
        (DUMP.replace("JobID|", "Job ID|").replace("NodeList", "node_list"), None),
        (DUMP.replace("2026-03-01T", "2026/03/01 "), None),
        (DUMP.replace("2026-03-01T", "1 Mar 2026 "), None),
        (f"$ sacct -P -o JobID,Start\n{DUMP}", None),
        *((as_a_spreadsheet_saves_it(delimiter), None) for delimiter in ",;\t"),
        ("\n".join(ROWS).replace("|", "☃"), HEADER.split("|")),
    ],
)
def test_a_dump_reads_the_same_however_it_is_laid_out(text, columns):
    clean, _ = read_runs(DUMP, None, None, UTC)
    assert [one.id for one in clean] == ["1", "3"]
    assert read_runs(text, columns, None, UTC)[0][:2] == clean


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (DUMP.replace("NodeList", "Other"), "column NodeList is missing. This gives it: sacct -a"),
        ("\n".join(ROWS), "no header"),
        (DUMP.replace("2026-03-01T10:30", "01/03/2026 10:30"), "line 5: .* is not a time"),
        (DUMP.replace("2026-03-01T", ""), "line 2: .* is not a time"),
        (f"{HEADER}\n{ROWS[0].replace('1|', '1.0|', 1)}", "saved as decimals"),
        (DUMP.replace("T11:00", "T09:00"), "line 2: the job ends at"),
        (DUMP.replace("cpu=7", "cpu=1.02K"), "not an exact allocation"),
        (DUMP.replace(ROWS[2], "2|b|ml"), "line 4 has 3 fields and not 8"),
        (DUMP[:-30], "line 5 has 5 fields and not 8"),
        (DUMP.replace("|", "   "), "lined up with spaces"),
    ],
)
def test_a_bad_dump_is_refused_with_its_cause(text, words):
    with pytest.raises(BadInput, match=words):
        read_runs(text, None, None, UTC)


def cpu_seconds(log, *arguments):
    return {row["account"]: row["reserved_seconds"]["cpu"] for row in ask("usage", log, *arguments)}


def test_overlapping_dumps_count_nothing_twice(log, tmp_path):
    def imported(*rows):
        (dump := tmp_path / "dump.txt").write_text("\n".join([HEADER, *rows]))
        return run("import", "sacct", dump, "--to", log, "--zone", "UTC").stdout

    assert "1 ran on several nodes. Their even split is an estimate" in imported(*ROWS)
    ended = ROWS[3].replace("Unknown|00:30:00", "2026-03-02T10:30:00|1-00:00:00")
    assert "Jobs: 0 new, 2 already in the log" in imported(ROWS[0], ended)
    assert "Published 0 events" in imported(*ROWS)
    assert cpu_seconds(log) == {"ml": 7 * 3600, "bio": 86400}
    at = "--at", "2026-03-01T10:10:00Z"
    assert [job["reserved"].get("gpu") for job in ask("jobs", log, *at)] == [1, 1, None]
    assert sum(job["reserved"]["mem"] for job in ask("jobs", log, *at)) == 1536 * MIB
    assert ask("jobs", log) == []


def test_requeues_and_resizes_count_each_life_once(embedded_log, tmp_path):
    dump = tmp_path / "dump.txt"
    dump.write_text((CAPTURES / "requeue" / "sacct.txt").read_text().replace("2027-", "2026-"))
    for _ in range(2):
        run("import", "sacct", dump, "--to", embedded_log)
        assert cpu_seconds(embedded_log) == {"root": 2 * 7 + 4 * 8 + 2 * 14 + 14 + 2 * 6 + 2 * 9}


def row(id_, first_hour, last_hour, nodes="n1", cpus=2):
    start, end = (f"2026-03-01T{hour:02}:00:00" for hour in (first_hour, last_hour))
    return f"{id_}|a|ml|{start}|{end}||{nodes}|cpu={cpus}"


WIDE, SHRUNK, REQUEUED = row(8, 1, 2, "n[1-2]", 4), row(8, 2, 3), row(8, 5, 6)


@pytest.mark.parametrize(
    "dumps",
    [
        [[WIDE], [WIDE, SHRUNK], [REQUEUED, SHRUNK]],
        [[WIDE], [SHRUNK], [REQUEUED]],
        [[REQUEUED], [SHRUNK], [WIDE, SHRUNK, REQUEUED]],
    ],
)
def test_a_jobs_lives_may_come_in_any_dumps_and_order(embedded_log, tmp_path, dumps):
    for rows in *dumps, [WIDE, SHRUNK, REQUEUED]:
        (dump := tmp_path / "dump.txt").write_text("\n".join([HEADER, *rows]))
        said = run("import", "sacct", dump, "--to", embedded_log).stdout
    assert "Published 0 events" in said
    assert cpu_seconds(embedded_log) == {"ml": 8 * 3600}


def test_an_array_task_under_its_other_spelling_is_refused(embedded_log, tmp_path):
    for id_, status in ("24", 0), ("23_1", 2):
        (dump := tmp_path / "dump.txt").write_text(f"{HEADER}\n{row(id_, 1, 2)}")
        said = run("import", "sacct", dump, "--to", embedded_log, status=status).stderr
    assert "job 23_1 may be the log's 24" in said


def test_cores_lost_before_the_first_snapshot_blame_no_start():
    (episode,) = folded(*[snapshot("suspend/5-second-ended")] * 2).rows(DRIFT)
    assert (episode.cause, episode.peak) == ("unexplained", -8)


def test_times_are_local_and_the_repeated_hour_is_told_by_elapsed(embedded_log, tmp_path):
    row = "1|a|ml|2026-10-25T02:30:00|2026-10-25T02:40:00|01:10:00|n1|cpu=1"
    (dump := tmp_path / "dump.txt").write_text(f"{HEADER}\n{row}\n")
    run("import", "sacct", dump, "--to", embedded_log, env={**os.environ, "TZ": "Europe/Oslo"})
    assert cpu_seconds(embedded_log) == {"ml": 4200}
    assert cpu_seconds(embedded_log, "--until", "2026-10-25T00:31:00Z") == {"ml": 60}


@pytest.mark.parametrize(
    ("first", "at", "verdict"),
    [
        ("snapshot", "2026-03-01T10:50:00Z", "runaway"),
        ("accounting", "2026-03-01T10:50:00Z", "runaway"),
        ("snapshot", "2026-03-01T22:00:00Z", "may"),
    ],
)
def test_a_runaway_job_is_reported(embedded_log, tmp_path, first, at, verdict):
    (dump := tmp_path / "dump.txt").write_text(f"{HEADER}\n{ROWS[3].replace('|n1|', '|cpu1|')}\n")
    files = [CAPTURES / "drift-runaway" / f"after.{what}.txt" for what in ("nodes", "jobs")]
    controller = "slurm", "--nodes", files[0], "--jobs", files[1], "--at", at
    order = [controller, ("sacct", dump)][:: 1 if first == "snapshot" else -1]
    said = [run("import", *one, "--to", embedded_log, "--zone", "UTC").stdout for one in order]
    if first == "accounting":
        (found,) = ask("findings", embedded_log)
        assert found["detail"] == "3 is gone without finishing, last seen 2026-03-01T10:30:00Z"
        said.append(run("import", "sacct", dump, "--to", embedded_log, "--zone", "UTC").stdout)
    assert "the controller no longer knows them" in said[-1]
    assert said[-1].splitlines()[-1].split()[:6] == [
        "3",
        "bio",
        "cpu1",
        *["2026-03-01T10:30:00Z"] * 2,
        verdict,
    ]
    assert ask("jobs", embedded_log) == []
