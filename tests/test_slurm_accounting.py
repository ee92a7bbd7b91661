"""Dumps of sacct. tests/slurm holds captures of Slurm 22.05.8."""

import csv
import io
import os
from collections import Counter
from datetime import UTC
from itertools import permutations
from pathlib import Path

import pytest

from resledger.schemas import BadInput
from resledger.streams.bridges.slurm.sacct import read_dump

from support import ROOT, ask, run

CAPTURES = ROOT / "tests" / "slurm"
MIB = 1 << 20
HEADER = "JobID|JobName|Account|Start|End|Elapsed|NodeList|AllocTRES"
FIXED = (CAPTURES / "dumps" / "fixed-width.sacct.txt").read_text()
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
        (f"[root@login ~]# sacct -P\n{DUMP}", None),
        ("\n".join(sorted(DUMP.splitlines())), None),
        (DUMP.replace("JobID|", "Job ID|").replace("NodeList", "node_list"), None),
        (DUMP.replace("2026-03-01T", "2026/03/01 "), None),
        (DUMP.replace("2026-03-01T", "1 Mar 2026 "), None),
        (f"$ sacct -P -o JobID,Start\n{DUMP}", None),
        *((as_a_spreadsheet_saves_it(delimiter), None) for delimiter in ",;\t"),
        ("\n".join(ROWS).replace("|", "☃"), HEADER.split("|")),
    ],
)
def test_a_dump_reads_the_same_however_it_is_laid_out(text, columns):
    clean = read_dump(DUMP, None, None, UTC).runs
    assert [one.id for one in clean] == ["1", "3"]
    assert sorted(read_dump(text, columns, None, UTC).runs[:2], key=lambda one: one.id) == clean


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
        (DUMP.replace("|01:00:00|", "|0.0417|"), "line 2: '0.0417' is not a duration"),
        (FIXED.replace("       lab", "laborator+"), "line 3: sacct cut its Account"),
        (DUMP.replace("Account", "Account|Comment").replace("|ml|", "|ml|x|y|"), "line 2 has 10"),
    ],
)
def test_a_bad_dump_is_refused_with_its_cause(text, words):
    with pytest.raises(BadInput, match=words):
        read_dump(text, None, None, UTC)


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
    for rows in *dumps, *[[WIDE, SHRUNK, REQUEUED]] * 2:
        (dump := tmp_path / "dump.txt").write_text("\n".join([HEADER, *rows]))
        said = run("import", "sacct", dump, "--to", embedded_log).stdout
    assert "Published 0 events" in said
    assert cpu_seconds(embedded_log) == {"ml": 8 * 3600}


def test_an_array_task_under_its_other_spelling_is_refused(embedded_log, tmp_path):
    for id_, status in ("24", 0), ("23_1", 2):
        (dump := tmp_path / "dump.txt").write_text(f"{HEADER}\n{row(id_, 1, 2)}")
        said = run("import", "sacct", dump, "--to", embedded_log, status=status).stderr
    assert "job 23_1 may be the log's 24" in said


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


def imported(log, dump, status=0):
    if isinstance(dump, str):
        (path := Path(f"{log}.txt")).write_text(dump)
        dump = path
    done = run("import", "sacct", dump, "--to", log, "--zone", "UTC", status=status)
    return done.stdout + done.stderr


def usage(log, by, resource="cpu", *more):
    rows = ask("usage", log, "--by", by, *more)
    return {row[by]: row["reserved_seconds"].get(resource, 0) for row in rows}


@pytest.mark.parametrize(
    ("name", "by", "resource", "wanted", "words"),
    [
        ("suspended.sacct.txt", "worker", "cpu", {"cpu1": 18, "cpu2": 152}, "3 new"),
        # As sacct and sreport of 22.05 have it.
        (
            "shrunk.sacct.txt",
            "worker",
            "cpu",
            {"cpu1": 2 * 8 + 3 * 25, "cpu2": 2 * 8},
            "both parts",
        ),
        ("ended-without-end.sacct.txt", "account", "cpu", {"art": 3600, "lab": 36000}, "no End"),
        (
            "no-alloctres.sacct.txt",
            "account",
            "mem",
            dict.fromkeys(("art", "lab"), 3600 << 33),
            "ReqMem: 2",
        ),
        (
            "pipe-in-constraints.sacct.txt",
            "user",
            "cpu",
            {"ann": 4 * 3600, "bob": 2 * 3600},
            "2 new",
        ),
        ("fixed-width.sacct.txt", "account", "cpu", {"lab": 4 * 3600}, "1 new"),
        ("one-job.sacct.json", "account", "cpu", {"lab": 4 * 3600}, "1 new"),
    ],
)
def test_a_dump_is_billed_as_slurm_bills_it(embedded_log, name, by, resource, wanted, words):
    assert words in imported(embedded_log, CAPTURES / "dumps" / name)
    assert "Published 0 events" in imported(embedded_log, CAPTURES / "dumps" / name)
    assert usage(embedded_log, by, resource) == wanted
    assert ask("jobs", embedded_log) == []


def test_a_dump_corrects_every_estimate_of_a_bridge_that_was_down(embedded_log):
    log, dump = embedded_log, CAPTURES / "dumps" / "bridge-outage.sacct.txt"
    run("publish", "--from", CAPTURES / "dumps" / "bridge-outage.jsonl", "--to", log)
    assert round(usage(log, "user")["daemon"]) == 1364
    imported(log, dump)
    wanted = {"cpu": Counter(), "billing": Counter(), "gres/gpu:a100": Counter()}
    for one in csv.DictReader(dump.read_text().splitlines(), delimiter="|"):
        _, minutes, seconds = map(int, one["Elapsed"].split(":"))
        for name, count in (part.split("=") for part in one["AllocTRES"].split(",") if part):
            if name in wanted:
                wanted[name][one["User"]] += int(count) * (minutes * 60 + seconds)
    assert wanted["cpu"]["daemon"] == 498
    for name, by_user in wanted.items():
        assert Counter(usage(log, "user", name.removeprefix("gres/"))) == by_user
    # The bridge saw that job 44 had one of its four CPUs on cpu2.
    assert usage(log, "worker", "cpu", "--job", "44")["cpu2"] == 8
    assert "Published 0 events" in imported(log, dump)


@pytest.mark.parametrize("order", list(permutations([(1, 2), (2, 3), (1, 3)]))[::2])
def test_the_pieces_that_sacct_cuts_at_a_periods_edge_are_not_billed_beside_the_whole(
    embedded_log, order
):
    for hours in order:
        imported(embedded_log, f"{HEADER}\n{row(8, *hours)}")
    assert cpu_seconds(embedded_log) == {"ml": 4 * 3600}


@pytest.mark.parametrize(
    ("asked", "gib"), [("2Gc", 8), ("2Gn", 4), ("3G", 3), ("2147484672Mn", 4), ("0?", 0)]
)
def test_each_spelling_of_requested_memory(asked, gib):
    text = f"JobID|Start|End|NodeList|NCPUS|ReqMem\n1|100|200|n[1-2]|4|{asked}"
    assert read_dump(text, None, None, UTC).runs[0].allocated == {"cpu": 4, "mem": gib << 30}


def test_a_delimiter_in_either_of_two_free_columns():
    head = "JobID|JobName|Start|End|NodeList|NCPUS|Constraints"
    dump = read_dump(f"{head}\n1|a|b|100|200|n1|4|x\n2|a|100|200|n1|2|x|y|z", None, None, UTC)
    assert [(one.id, one.allocated["cpu"]) for one in dump.runs] == [("1", 4), ("2", 2)]


def test_no_row_is_left_out_without_a_word(embedded_log):
    rows = (
        "\x1b[1m1\x1b[0m|COMPLETED|100|200|n1|cpu=1",
        "2|FAILED|100|Unknown|n1|cpu=1",
        "3.0|FAILED|1|2|n1|",
    )
    said = imported(embedded_log, "\n".join(["JobID|State|Start|End|NodeList|AllocTRES", *rows]))
    assert "Jobs: 1 new" in said
    assert "have no End or Elapsed: 2." in said
    assert "only their steps are in the dump: 3." in said


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("09/15/2026 08:00:00;E;1.head;user=ann queue=work\n", "PBS or Torque accounting log"),
        ('"JOB_FINISH" "10.1" 1789459200 1 1001\n', "LSF accounting file"),
        ("all.q:n1:lab:ann:run.sh:17:sge:0:1789459200:1789459201\n", "Grid Engine"),
        ('{"jobs": [{"job_id": 1, "job_state": "RUNNING"}]}', "the queue and not accounting"),
    ],
)
def test_another_format_is_named(embedded_log, text, words):
    assert words in imported(embedded_log, text, status=2)


def test_a_running_job_is_an_estimate_up_to_the_time_of_the_dump(embedded_log):
    imported(embedded_log, f"{HEADER}\n{ROWS[3]}")
    (bio,) = ask("usage", embedded_log)
    assert bio["reserved_seconds"]["cpu"] == bio["estimated_seconds"]["cpu"] == 1800


def test_json_under_the_command_that_printed_it():
    text = (CAPTURES / "dumps" / "one-job.sacct.json").read_text()
    titled = read_dump(f"[ann@login ~]$ sacct --json\n\n{text}", None, None, UTC)
    assert titled.runs == read_dump(text, None, None, UTC).runs != []


def test_pieces_that_overlap_are_billed_as_one(embedded_log):
    for hours in (0, 2), (1, 4):
        imported(embedded_log, f"{HEADER}\n{row(8, *hours)}")
    assert cpu_seconds(embedded_log) == {"ml": 2 * 4 * 3600}


def test_a_poorer_dump_adds_its_labels_and_takes_nothing_away(embedded_log):
    imported(
        embedded_log, "JobID|Start|End|Elapsed|NodeList|AllocTRES\n1|100|200|0:40|n1|cpu=2,mem=1M"
    )
    imported(embedded_log, "JobID|QOS|Start|End|NodeList|NCPUS\n1|high|100|200|n1|2")
    (row,) = ask("usage", embedded_log, "--by", "qos")
    assert (row["qos"], row["reserved_seconds"]) == ("high", {"cpu": 80, "mem": 40 * MIB})


def test_the_same_runs_in_another_zone_are_refused(embedded_log):
    dumps = [
        "\n".join([HEADER, *(row(id_, *hours) for id_ in (7, 8, 9))]) for hours in ((1, 2), (4, 5))
    ]
    imported(embedded_log, dumps[0])
    assert "shifted by -3 h" in imported(embedded_log, dumps[1], status=2)


def test_two_clusters_runs_are_not_taken_for_one():
    text = "JobID|Cluster|Start|End|NodeList|NCPUS\n1|a|100|200|n1|2\n1|b|100|300|n1|2"
    with pytest.raises(BadInput, match="two clusters"):
        read_dump(text, None, None, UTC)
