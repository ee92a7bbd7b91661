"""A replay on several cores gives what one core does, and fails if one of its processes dies."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from resledger.schemas import avro
from resledger.schemas.position import TOPOLOGY
from resledger.streams.log.address import parse_log
from resledger.streams.log.files import json_line
from resledger.streams.log.open import open_log

from support import RESLEDGER, event, run

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture(scope="module")
def large_log(broker):
    log = f"kafka://{broker}/test-{uuid.uuid4().hex[:8]}"
    run("simulate", "--to", log, "--workers", 800, "--partitions", 2)
    return log


@pytest.fixture(scope="module")
def one_partition(tmp_path_factory):
    """A file and an embedded log, each long enough to be shared, with the oddest of each."""
    folder = tmp_path_factory.mktemp("shared")
    file, log = folder / "events.jsonl", folder / "ledger.db"
    faults = "--fault", "missed-release", "--fault", "reset-while-frozen", "--fault-rate", 0.01
    run("simulate", "--to", file, "--workers", 300, "--minutes", 18, *faults)
    with file.open("a") as lines:
        for worker in "7", '"\\u006e002"', '"n003"':
            fields = f'"at": "2026-01-01T00:18:00Z", "Worker": {worker}, "status": "closed"'
            print(f'{{"type": "worker_status", {fields}}}', file=lines)
    run("publish", "--from", file, "--to", log)
    keyed_round = avro.encode(event("round", 1_767_226_700, round=99))

    async def append():
        async with open_log(parse_log(log), write=True) as opened:
            keys = None, b"", b"n001", b"n004"
            await opened.append(
                [(0, key, value) for key in keys for value in (b"?", keyed_round[:-1])]
            )
            await opened.append([(TOPOLOGY, None, b"?"), (0, b"n001", keyed_round)])

    asyncio.run(append())
    return folder


def on_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


@pytest.mark.parametrize(
    ("source", "command"),
    [
        *(("ledger.db", one) for one in ("audit", "findings --at-round 9", "accounts", "rounds")),
        *(("events.jsonl", one) for one in ("audit", "pools")),
    ],
)
def test_one_partition_gives_the_same_on_any_number_of_cores(one_partition, source, command):
    arguments = *command.split(), "--from", one_partition / source, "--format", "json"
    status = 3 * (command == "audit")
    alone, shared = (
        run(*arguments, status=status, preexec_fn=on_one_core),
        run(*arguments, status=status),
    )
    assert (shared.stdout, shared.stderr) == (alone.stdout, alone.stderr)
    assert len(alone.stdout) > 500
    assert ("9 rejected" in shared.stderr) == (source == "ledger.db" and "--at" not in command)


@pytest.mark.parametrize("source", ["ledger.db", "events.jsonl"])
def test_one_partition_is_shared(one_partition, source):
    with started(*RESLEDGER, "pools", "--from", one_partition / source) as (parent, child):
        child.kill()
        assert "was killed" in parent.communicate(timeout=60)[1]


def test_what_is_appended_meanwhile_is_in_no_share(one_partition, tmp_path):
    file = shutil.copy(one_partition / "events.jsonl", tmp_path)
    late = [event("worker_declared", 1, f"late{n}", capacity={}) for n in range(8)]
    with started(*RESLEDGER, "pools", "--from", file) as (parent, _):
        with Path(file).open("ab") as lines:
            lines.writelines(map(json_line, late))
        answer, _ = parent.communicate(timeout=60)
    assert (parent.returncode, "n300" in answer, "late" in answer) == (0, True, False)


def test_a_working_folder_that_is_gone_does_not_matter(one_partition, tmp_path):
    log = one_partition / "ledger.db"
    assert "n300" in run("pools", "--from", log, cwd=tmp_path, preexec_fn=tmp_path.rmdir).stdout


@pytest.mark.parametrize("workers", [("n001", "n004"), ("n004", "n001")])
def test_the_first_bad_line_is_named_whichever_share_has_it(one_partition, tmp_path, workers):
    lines = (one_partition / "events.jsonl").read_text().splitlines()
    lines[5:5] = [f'{{"type": "job_finished", "worker": "{worker}"}}' for worker in workers]
    (file := tmp_path / "bad.jsonl").write_text("\n".join(lines))
    assert "bad.jsonl: line 6: " in run("pools", "--from", file, status=2).stderr


def until(check):
    deadline = time.monotonic() + 60
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def started(*command):
    """A replay, and its child as soon as that exists."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen(command, text=True, start_new_session=True, **pipes) as parent:
        try:
            (child,) = until(
                lambda: [one for one in parent.children() if "spawn_main" in str(one.cmdline())]
            )
            yield parent, child
        finally:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


@pytest.fixture
def replay(large_log):
    with started(*RESLEDGER, "audit", "--from", large_log) as both:
        yield both


def wait_until_it_reads(child):
    until(lambda: child.net_connections("tcp"))


@pytest.mark.parametrize("reading", [False, True], ids=["starting", "reading"])
@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "lack of memory"), (signal.SIGTERM, "signal 15")]
)
def test_a_child_that_dies_is_one_line_and_no_answer(replay, number, words, reading):
    parent, child = replay
    if reading:
        wait_until_it_reads(child)
    child.send_signal(number)
    answer, errors = parent.communicate(timeout=60)
    assert (parent.returncode, answer, len(errors.splitlines())) == (1, "", 1), errors
    assert words in errors


def test_ctrl_c_ends_even_a_child_that_is_stuck(replay):
    parent, child = replay
    wait_until_it_reads(child)
    child.suspend()
    os.killpg(parent.pid, signal.SIGINT)
    _, errors = parent.communicate(timeout=60)
    assert (parent.returncode, errors.strip()) == (130, "")
    assert has_ended(child)


ENDLESS = """
import asyncio, os, sys
from resledger.streams.log.address import parse_log
from resledger.streams.replay.parallel import run_in_parallel
from resledger.streams.replay.reader import open_log_source

async def work(source):
    os.write(1, b"working\\n")
    await asyncio.Event().wait()

async def main():
    async with open_log_source(parse_log(sys.argv[1])) as source:
        await run_in_parallel(source, work)

if __name__ == "__main__":
    asyncio.run(main())
"""


@pytest.mark.parametrize("victim", ["parent", "child"])
def test_neither_side_finishes_its_share_once_the_other_is_dead(large_log, tmp_path, victim):
    (script := tmp_path / "endless.py").write_text(ENDLESS)
    with started(sys.executable, script, large_log) as (parent, child):
        assert [parent.stdout.readline() for _ in range(2)] == ["working\n"] * 2
        family = [parent, *parent.children()]
        (parent if victim == "parent" else child).kill()
        until(lambda: all(map(has_ended, family)))
        assert ("was killed" in parent.stderr.read()) == (victim == "child")
