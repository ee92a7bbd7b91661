import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from resledger.cli.main import cli
from resledger.schemas import to_json

from support import RESLEDGER, SCENARIOS, ask, event, run

INCIDENT = next(path for path in SCENARIOS if path.stem == "tick-while-frozen")


@pytest.mark.parametrize("arguments", [[], ["--kafka"]], ids=["embedded", "kafka"])
def test_the_demo_shows_the_scheduler_drifting_while_the_ledger_holds(request, arguments):
    if arguments:
        request.getfixturevalue("can_launch_kafka")
    lines = [" ".join(line.split()) for line in run("demo", *arguments).stdout.splitlines()]
    assert "n2 RECONCILING 1 3.0 GiB 5.0 GiB +2.0 GiB" in lines
    assert "n2 RECONCILING 1 3.0 GiB 7.0 GiB +4.0 GiB" in lines
    assert "tick-while-frozen The scheduler applied a sample of job 4242" in lines[-3]
    assert "(rusage at 2026-09-15T09:00:12Z)" in lines[-3]


@pytest.mark.usefixtures("can_launch_kafka")
def test_the_local_broker_keeps_its_topics_between_runs(tmp_path):
    command = [*RESLEDGER, "kafka", "--port", "0", "--data", tmp_path]
    in_background = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]
    for first in True, False:
        started = command if first else in_background
        with subprocess.Popen(started, stdout=subprocess.PIPE, text=True) as kafka:
            try:
                log = kafka.stdout.readline().split()[4].replace("NAMESPACE,", "mine")
                assert log.startswith("kafka://127.0.0.1:")
                if first:
                    run("publish", "--from", INCIDENT, "--to", log)
                    run("reset", "--from", log)  # Before the broker has any group coordinator.
                assert ask("pools", log) == ask("pools", INCIDENT)
            finally:
                kafka.terminate()
        assert kafka.returncode == 0


def test_the_table_has_human_units():
    assert run("pools", "--from", INCIDENT).stdout.splitlines()[1].split("  ")[0] == "n1"
    assert "cpu 2, mem 4.0 GiB" in run("pools", "--from", INCIDENT).stdout


def test_names_stay_text_in_a_terminal_and_a_spreadsheet():
    names = ["=1+1", "@x", "a\x1b[2Jb", 'c,"d"']
    lines = "".join(json.dumps(to_json(event("job_finished", 1, n, job="a"))) + "\n" for n in names)
    table = run("pools", "--from", "-", stdin=lines).stdout
    assert "a\\x1b[2Jb" in table
    assert "\x1b" not in table
    rows = csv.DictReader(
        run("pools", "--from", "-", "--format", "csv", stdin=lines).stdout.splitlines()
    )
    assert [row["worker"] for row in rows] == ["'=1+1", "'@x", "a\\x1b[2Jb", 'c,"d"']


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["pools", "--from", "absent.jsonl"], "cannot read absent.jsonl"),
        (["pools", "--from", "absent.db"], "absent.db does not exist"),
        (["pools", "--from", "events.csv"], "cannot tell what 'events.csv' is"),
        (["pools", "--from", "kafka://host"], "is not kafka://HOST:PORT/NAMESPACE"),
        (["pools", "--from", INCIDENT, "--at", "noon"], "is not a time"),
        (["pools", "--from", INCIDENT, "--at", "1", "--at-round", "1"], "not both"),
        (["pools", "--from", INCIDENT, "--at-round", "9"], "no round 9"),
        (["pools", "--from", INCIDENT, "--status", "ASLEEP"], "not a value of status"),
        (["worker", "--from", INCIDENT], "is a file, not a log"),
        (["publish", "--from", INCIDENT, "--to", INCIDENT], "are both"),
        (["publish", "--from", INCIDENT, "--to", "absent/x.db"], "absent does not exist"),
    ],
)
def test_bad_usage_says_what_is_wrong(tmp_path, arguments, words):
    assert words in run(*arguments, status=2, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == []


def commands(group=cli, path=()):
    yield path
    for name in group.list_commands(None) if hasattr(group, "commands") else ():
        yield from commands(group.get_command(None, name), (*path, name))


@pytest.mark.parametrize("path", [*commands()], ids=" ".join)
def test_every_help_has_an_example(path):
    text = CliRunner().invoke(cli, [*path, "--help"]).output
    assert f"resledger {' '.join(path)}" in text.partition("Example")[2]


def test_settings_may_come_from_the_environment():
    settings = {
        "RESLEDGER_FROM": str(INCIDENT),
        "RESLEDGER_FORMAT": "json",
        "RESLEDGER_JOBS_AT": "1",
    }
    assert run("jobs", env={**os.environ, **settings}).stdout == "[]\n"


def test_bash_completes_a_command():
    script = (
        'eval "$(resledger completion bash)"; COMP_WORDS=(resledger au); COMP_CWORD=1;'
        '_resledger_completion resledger; echo "${COMPREPLY[@]}"'
    )
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout == "audit\n"


def test_a_closed_pipe_is_quiet():
    command = [*RESLEDGER, "simulate", "--to", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as writer:
        writer.stdout.readline()
        writer.stdout.close()
        assert writer.stderr.read() == b""


def test_reading_a_file_loads_no_kafka_client_or_web_server():
    command = [sys.executable, "-X", "importtime", *RESLEDGER[1:], "pools", "--from", INCIDENT]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "click" in imports
    assert not {"faust", "aiokafka", "aiohttp"} & set(imports)
