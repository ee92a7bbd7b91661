"""An embedded log's file: its journal, users who may only read it, and logs in WAL mode."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from resledger.streams import Producer

from support import RESLEDGER, ROOT, SCENARIOS, ask, event, run

RELEASED = ROOT / "tests" / "stored" / "25f5a68" / "ledger.db"
IS_ROOT = os.geteuid() == 0
# Root may write anything, unless it gives that right up.
AS_READER = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] * IS_ROOT
needs_root = pytest.mark.skipif(not IS_ROOT, reason="only root can write what it may only read")
KILLED_WRITER = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
db.executescript(sys.argv[2])
os._exit(0)
"""
# With so small a cache, the file itself is changed before the commit.
UNFINISHED = """
PRAGMA cache_size = 1; BEGIN; DELETE FROM events; INSERT INTO outputs VALUES (1, 1, zeroblob(1e6))
"""


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    yield folder / "ledger.db"
    folder.chmod(0o755)


def forbid_writing(path, folder_mode=0o555):
    for file in path.parent.iterdir():
        file.chmod(0o444)
    path.parent.chmod(folder_mode)


def as_reader(*arguments, status=0):
    command = [*AS_READER, *RESLEDGER, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == status, done.stderr
    return done


def exported(path):
    return as_reader("publish", "--from", path, "--to", "-").stdout.splitlines()


def contents(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


def journal_mode(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA journal_mode").fetchone()[0]


def kill_a_writer(path, script):
    subprocess.run([sys.executable, "-c", KILLED_WRITER, path, script], check=True)


def start(job):
    return event("job_started", 1, "newcomer", job=str(job), reserved={"cpu": 1})


@pytest.mark.parametrize("before", ["nothing", "an empty file", "a released log"])
async def test_writers_that_start_together_share_no_memory_and_lose_nothing(path, before):
    if before == "an empty file":
        path.touch()
    elif before == "a released log":
        shutil.copy(RELEASED, path)

    async def write(job):
        async with Producer(path) as producer:
            await producer.publish(start(job))
            assert not Path(f"{path}-shm").exists()

    await asyncio.gather(*map(write, range(6)))
    assert (journal_mode(path), list(contents(path))) == ("delete", [path.name])
    assert len(ask("jobs", path, "--worker", "newcomer")) == 6


@pytest.mark.parametrize("folder_mode", [0o555, 0o755], ids=["closed folder", "open folder"])
@pytest.mark.parametrize("kind", ["new", "released", "unfinished"])
def test_a_user_who_may_only_read_gets_every_event_and_leaves_no_trace(path, kind, folder_mode):
    if kind == "released":
        shutil.copy(RELEASED, path)
    else:
        run("publish", "--from", SCENARIOS[0], "--to", path)
    events, pools = exported(path), run("pools", "--from", path).stdout
    if kind == "unfinished":
        kill_a_writer(path, UNFINISHED)
        assert Path(f"{path}-journal").exists()
    forbid_writing(path, folder_mode)
    before = contents(path)
    assert exported(path) == events != []
    assert as_reader("pools", "--from", path).stdout == pools
    assert contents(path) == before


@needs_root
async def test_a_user_who_may_only_read_keeps_up_with_a_busy_writer(path, workers):
    async with Producer(path) as producer:
        await producer.publish(start(0))
        worker, written = workers.start(path, "--checkpoint-every", 0.1), 1
        forbid_writing(path)
        for _ in range(3):
            least, reading = written, asyncio.create_task(asyncio.to_thread(exported, path))
            while not reading.done():
                await producer.publish(start(written))
                written += 1
            assert least <= len(reading.result()) <= written
    assert len(exported(path)) == written
    run("verify", "--from", path, "--service", worker.url)
    worker.stop()


@pytest.mark.parametrize("with_index", [True, False])
async def test_what_a_killed_writer_left_in_its_wal_file_is_kept(path, with_index):
    shutil.copy(RELEASED, path)
    count = len(exported(path)) + 1
    repeat = "SELECT (SELECT max(offset) + 1 FROM events), appended_ms, key, value FROM events"
    kill_a_writer(path, f"INSERT INTO events {repeat} LIMIT 1")
    if not with_index:
        Path(f"{path}-shm").unlink()
    forbid_writing(path)
    assert len(exported(path)) == count
    for each in path.parent, *path.parent.iterdir():
        each.chmod(0o755)
    async with Producer(path) as producer:
        await producer.publish(start(0))
    assert (journal_mode(path), len(exported(path))) == ("delete", count + 1)


async def test_a_released_log_is_converted_once_the_release_has_let_go(path, caplog):
    shutil.copy(RELEASED, path)
    count = len(exported(path))
    assert contents(path) == {path.name: RELEASED.read_bytes()}
    with closing(sqlite3.connect(path)) as older_producer:
        older_producer.execute("SELECT count(*) FROM events").fetchone()
        async with Producer(path) as producer:
            await producer.publish(start(0))
        assert "stays in WAL mode" in caplog.text
        assert len(exported(path)) == count + 1
    async with Producer(path):
        assert journal_mode(path) == "delete"
    assert len(exported(path)) == count + 1


async def test_a_write_waits_out_a_slow_reader_and_is_made_once(path):
    async with Producer(path) as producer:
        with closing(sqlite3.connect(path)) as reader:
            reader.executescript("BEGIN; SELECT count(*) FROM events")
            writing = asyncio.create_task(producer.publish(start(0)))
            await asyncio.sleep(1.5)
            assert not writing.done()
        assert await writing == {0: 1}


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "words"),
    [(0o444, 0o755, "to write to"), (0o644, 0o555, "to write in")],
)
def test_a_missing_permission_is_named(path, file_mode, folder_mode, words):
    run("publish", "--from", SCENARIOS[0], "--to", path)
    path.chmod(file_mode)
    path.parent.chmod(folder_mode)
    done = as_reader("publish", "--from", SCENARIOS[0], "--to", path, status=2)
    assert f"no permission {words}" in done.stderr
