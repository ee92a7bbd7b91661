"""A replay on several cores, when one of its processes dies."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest

from support import RESLEDGER, run

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture(scope="module")
def large_log(broker):
    log = f"kafka://{broker}/test-{uuid.uuid4().hex[:8]}"
    run("simulate", "--to", log, "--workers", 800, "--partitions", 2)
    return log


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
