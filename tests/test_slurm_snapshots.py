"""Saved snapshots. tests/slurm holds captures of Slurm 22.05.8."""

import json
import re
from datetime import UTC

import pytest

from resledger.projections import DRIFT, FINDINGS, JOBS, POOLS, REPORTS, WITHHELD, Ledger
from resledger.schemas import BadInput, JobStarted, micros
from resledger.schemas.times import SECOND
from resledger.streams.bridges.slurm.snapshot_files import read_snapshot
from resledger.streams.bridges.slurm.translate import Translator

from support import ROOT, ask, run

CAPTURES = ROOT / "tests" / "slurm"
AT = micros("2027-01-01T02:32:00Z")
MIB = 1 << 20


def snapshot(name):
    return read_snapshot(CAPTURES / f"{name}.nodes.txt", CAPTURES / f"{name}.jobs.txt", UTC)


def saved(folder, nodes, jobs):
    for name, text in ("nodes", nodes), ("jobs", jobs):
        (folder / name).write_text(text)
    return read_snapshot(folder / "nodes", folder / "jobs", UTC)


def texts(name):
    return [(CAPTURES / f"{name}.{what}.txt").read_text() for what in ("nodes", "jobs")]


def folded(*snapshots, times=None):
    ledger = Ledger()
    for number, one in enumerate(snapshots):
        at = micros(f"2027-01-01T{times[number]}Z") if times else AT + number * SECOND
        ledger.fold(Translator().translate(one, at, everything=True))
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
        ["ordinary/cpu-list-cut"],
        ["ordinary/cores-and-specialization"],
        [
            "requeue/1-running",
            "requeue/2-requeued-and-shrunk",
            "requeue/3-restarted",
            "requeue/4-ended",
        ],
    ],
    ids=lambda names: names[0].replace("/", " "),
)
def test_no_false_alarms(names):
    ledger = folded(*map(snapshot, names))
    rows = ledger.rows(REPORTS)
    assert bool(ledger.rows(FINDINGS)) == names[0].startswith(("oversubscribe", "suspend"))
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


def test_two_jobs_on_one_core_are_shown_while_no_partition_is_known_to_allow_it():
    ledger = folded(snapshot("oversubscribe/running"))
    assert ledger.rows(POOLS, worker="cpu2")[0].in_use["cpu"] == 12
    assert {row.kind for row in ledger.rows(FINDINGS)} == {"device-shared", "over-capacity"}


def test_lost_cores_from_saved_snapshots():
    names = "3-second-job", "4-resumed-overlap", "5-second-ended", "5-second-ended"
    (episode,) = folded(*(snapshot(f"suspend/{name}") for name in names)).rows(DRIFT)
    assert (episode.worker, episode.resource, episode.peak) == ("gpu1", "cpu", -8)
    assert (episode.cause, episode.job) == ("shared-release", "16")
    (victim,) = episode.steps[0].victims
    assert victim.job == "14"
    assert victim.suspended_at < victim.resumed_at


def test_lost_cores_stay_lost_when_a_third_job_is_given_them():
    names = ["1-cores-lost"] * 2 + ["3-double-booked"] * 2
    times = "02:20:59", "02:22:22", "02:22:25.2", "02:22:25.4", "02:22:27", "02:22:28"
    ledger = folded(*(snapshot(f"lost-cores/{name}") for name in names), times=times)
    (episode,) = ledger.rows(DRIFT)
    assert (episode.peak, episode.reports, episode.resolved_at) == (-8, 4, None)
    assert "device-shared" in {row.kind for row in ledger.rows(FINDINGS)}
    names += "4-third-ended", "5-after-reconfigure"
    (episode,) = folded(*(snapshot(f"lost-cores/{name}") for name in names), times=times).rows(
        DRIFT
    )
    assert (episode.reports, len(episode.steps), bool(episode.resolved_at)) == (5, 1, True)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("controller-restart/2-just-after", {"RECONCILING"}),
        ("node-states/powering-down", {"OK"}),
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


def test_json_of_later_api_versions(tmp_path):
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
    node["gres_used"] = "gpu:h100:2(IDX:0,3)"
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
    job |= {"array_job_id": number(5), "array_task_id": number(0), "qos": "high"}
    ledger = folded(saved(tmp_path, json.dumps({"nodes": [node]}), json.dumps({"jobs": [job]})))
    (pool,), (row,) = ledger.rows(POOLS), ledger.rows(JOBS)
    assert (pool.status, pool.capacity) == (
        "CLOSED",
        {"cpu": 6, "mem": 800 * MIB, "gpu": 4, "gpu:h100": 4},
    )
    assert row.reserved == {one.resource: one.reported for one in ledger.rows(REPORTS)}
    assert row.devices == {"cpu": ("6", "7"), "gpu": ("0", "3")}
    assert (row.alias, row.qos) == ("5_0", "high")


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
    assert "cpu1, because job 1 is unreadable: its text can be read in two ways" in caplog.text


def test_cores_lost_before_the_first_snapshot_blame_no_start():
    (episode,) = folded(*[snapshot("suspend/5-second-ended")] * 2).rows(DRIFT)
    assert (episode.cause, episode.peak) == ("unexplained", -8)


def judged(ledger):
    return {row.worker for row in ledger.rows(REPORTS)}


def withheld(ledger):
    return {row.worker: row.reason for row in ledger.rows(WITHHELD)}


def test_a_cut_list_of_cpus_is_counted_from_the_jobs_total():
    assert folded(snapshot("ordinary/cpu-list-cut")).rows(POOLS)[0].in_use["cpu"] == 63


def test_two_cut_lists_cost_their_nodes_a_report_and_the_audit_says_so(tmp_path):
    nodes, jobs = texts("ordinary/cpu-list-cut")
    idle = (
        nodes.replace("n1", "n3").replace("CPUAlloc=63", "CPUAlloc=0").replace("Mem=64000", "Mem=0")
    )
    saved(tmp_path, nodes + nodes.replace("n1", "n2") + idle, jobs.replace("=n1", "=n[1-2]"))
    files = "--nodes", tmp_path / "nodes", "--jobs", tmp_path / "jobs"
    run("import", "slurm", *files, "--to", log := tmp_path / "log.db")
    said = run("audit", "--from", log).stdout
    assert "Compared 2 reports: no episodes" in said
    assert "Not judged: n[1-2], because Slurm cut short a job's list of CPUs." in said
    assert [row["worker"] for row in ask("audit", log, "--worker", "n[2-3]")["withheld"]] == ["n2"]


@pytest.mark.parametrize("said", ["CoreSpec=1", "ThreadSpec=1"])
def test_specialization_takes_the_whole_node(tmp_path, said):
    nodes, jobs = texts("ordinary/cores-and-specialization")
    ledger = folded(saved(tmp_path, nodes, jobs.replace("=job-spec ", f"=job-spec {said} ", 1)))
    assert [pool.in_use["cpu"] for pool in ledger.rows(POOLS)] == [2, 8, 6]
    assert all(row.reported == row.ledger for row in ledger.rows(REPORTS))
    assert len(judged(ledger)) == 3


def test_a_leak_that_fills_a_node_is_not_taken_for_specialization(tmp_path):
    nodes, jobs = texts("ordinary/cores-and-specialization")
    plain = saved(tmp_path, nodes, jobs.replace("=job-spec ", "=job-spec CoreSpec=* ", 1))
    assert [(row.worker, row.peak) for row in folded(plain, plain).rows(DRIFT)] == [("job-spec", 1)]


def test_a_leak_with_an_empty_queue_is_drift():
    episodes = folded(*[snapshot("ordinary/leak-with-empty-queue")] * 2).rows(DRIFT)
    assert {row.resource: row.peak for row in episodes} == {"cpu": 8, "mem": 8000 * MIB}


@pytest.mark.parametrize(
    ("part", "good", "bad"),
    [
        (0, "CPUAlloc=", "CPUAlloc=x"),
        (1, " CPU_IDs=", " CPU_IDs=9-"),
        (1, " StartTime=", " StartTime=x"),
    ],
)
def test_what_cannot_be_read_costs_only_its_node(tmp_path, part, good, bad):
    both = texts("mixed/running")
    both[part] = both[part].replace(good, bad, 1)
    ledger = folded(saved(tmp_path, *both))
    assert (judged(ledger), list(withheld(ledger))) == ({"cpu2", "gpu1", "smt1"}, ["cpu1"])


def test_color_codes_change_nothing(tmp_path):
    colored = [
        re.sub(r"(JobId|NodeName)", "\x1b[01;31m\x1b[K\\1\x1b[m", one)
        for one in texts("mixed/running")
    ]
    assert saved(tmp_path, *colored) == snapshot("mixed/running")


def test_a_node_that_is_powered_down_is_not_frozen(tmp_path):
    nodes, jobs = texts("ordinary/leak-with-empty-queue")
    nodes = re.sub(r"SlurmdStartTime=\S+", "SlurmdStartTime=None", nodes)
    for state, wanted in (
        ("IDLE", ("OK", "powered down")),
        ("DOWN", ("UNAVAIL", "DOWN+POWERED_DOWN")),
    ):
        (pool,) = folded(
            saved(tmp_path, nodes.replace("MIXED", f"{state}+CLOUD+POWERED_DOWN"), jobs)
        ).rows(POOLS)
        assert (pool.status, pool.reason) == wanted


def test_a_held_job_that_is_preempted_is_not_taken_for_one_that_an_admin_suspended(tmp_path):
    nodes, jobs = texts("preempt-suspend/1-preempted")
    held = re.sub(
        r"Priority=\d+( .*JobState=SUSPENDED Reason=)\w+", r"Priority=0\1JobHeldAdmin", jobs
    )
    ledger = folded(*[saved(tmp_path, nodes, held)] * 2)
    assert ledger.rows(DRIFT) == []
    assert ["held and suspended" in one for one in withheld(ledger).values()] == [True]
