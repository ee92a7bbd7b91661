"""Whatever befalls a run or an archive, a reader gets the whole log or an error."""

import asyncio
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import aclosing, closing
from pathlib import Path

import pytest
from aiokafka import TopicPartition

from resledger.schemas.errors import LedgerError
from resledger.streams.log.address import parse_log
from resledger.streams.log.archive import places
from resledger.streams.log.kafka.admin import admin_client, delete_records
from resledger.streams.log.open import open_log

from archives import FAR_FUTURE, files, first_live, move, publish, records, starts
from support import ROOT, eventually, run

ARCHIVE = "resledger.streams.log.archive"
STEPS = [
    ("before", "pathlib:Path.replace", 3),
    ("after", "pathlib:Path.replace", 3),
    ("after", f"{ARCHIVE}.log:WholeLog.note", 3),
    ("after", f"{ARCHIVE}.log:WholeLog.trim", 6),
]


@pytest.fixture
def place(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
async def whole(log, place):
    """The records of a log whose first three of ten are archived."""
    await publish(log, starts(range(10)))
    found = await records(log)
    await move(log, place, 3)
    return found


def kill(when, function, *arguments):
    program = [sys.executable, ROOT / "tests" / "crashing_archive.py", when, function]
    done = subprocess.run(map(str, [*program, "archive", *arguments]), timeout=90)
    assert done.returncode == -signal.SIGKILL


async def delete_by_hand(log, offset):
    if log.endswith(".db"):
        with closing(sqlite3.connect(log)) as db, db:
            db.execute("DELETE FROM events WHERE offset < ?", [offset])
    else:
        async with admin_client(address := parse_log(log)) as admin:
            await delete_records(admin, TopicPartition(address.topic("events"), 0), offset)


async def delete_events(log):
    """And leave the topology, which has the notes of the archive."""
    if log.endswith(".db"):
        return await delete_by_hand(log, 1 << 62)
    async with admin_client(address := parse_log(log)) as admin:
        await admin.delete_topics([topic := address.topic("events")])

        async def gone():
            return topic not in await admin.list_topics()

        return await eventually(gone)


async def test_a_run_is_killed_at_each_step_and_repeated(log, place, whole):
    for when, function, first in STEPS:
        kill(when, function, "--from", log, "--to", place, "--before", 6)
        assert (await first_live(log), await records(log)) == ([first], whole)
    await move(log, place, 6)
    assert [file.suffix for file in files(place)] == [".parquet"] * 2


async def test_a_killed_runs_file_is_not_trusted(log, place, whole, tmp_path):
    kill(*STEPS[2][:2], "--from", log, "--to", place, "--before", 8)
    files(place)[1].unlink()
    assert await records(log) == whole
    for before in 6, 8:
        await move(log, place, before)
        assert (await first_live(log), await records(log)) == ([before], whole)


async def test_a_log_that_starts_within_a_file_is_whole(log, place, whole):
    """As when a broker crashes, and brings back some of what was trimmed."""
    kill(*STEPS[2][:2], "--from", log, "--to", place, "--before", 8)
    await delete_by_hand(log, 5)
    assert await records(log) == whole
    await move(log, place, 7)
    assert (await first_live(log), await records(log)) == ([7], whole)


async def test_a_move_takes_a_file_that_only_another_replica_needs(log, place, whole, tmp_path):
    kill(*STEPS[2][:2], "--from", log, "--to", place, "--before", 8)
    await move(log, tmp_path / "second", check=True)
    shutil.rmtree(place)
    await delete_by_hand(log, 8)
    assert await records(log) == whole


async def test_runs_at_once_lose_nothing(log, place, whole, tmp_path):
    other = tmp_path / "other"
    runs = (place, 5), (place, 8), (place, 8), (other, 7), (other, FAR_FUTURE)
    await asyncio.gather(*(move(log, *one) for one in runs))
    assert (await first_live(log), await records(log)) == ([9], whole)
    await move(log, place, check=True)
    shutil.rmtree(other)
    assert await records(log) == whole


async def test_a_file_that_does_not_read_back_trims_nothing(log, place, whole, monkeypatch):
    write = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: write(path, data[:-1] + b"?"))
    with pytest.raises(LedgerError, match="cannot be read back"):
        await move(log, place, 6)
    assert (await first_live(log), await records(log)) == ([3], whole)


async def test_a_lost_or_damaged_file_is_an_error_until_it_is_put_back(log, place, whole):
    (file,) = files(place)
    good = file.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (0, 200, len(good) - 9)]
    for bad in b"", good[:-1], good + b"\0", *flipped:
        file.write_bytes(bad)
        for attempt in records(log), move(log, place, 6, check=len(bad) == len(good)):
            with pytest.raises(LedgerError, match=f"{file} is damaged"):
                await attempt
    shutil.rmtree(place)
    for command in ["usage"], ["worker", "--port", 0], ["archive", "--to", place, "--before", 6]:
        done = run(*command, "--from", log, status=1)
        assert (done.stdout, f"{file} is missing" in done.stderr) == ("", True)
    assert (await first_live(log), place.exists()) == ([3], False)
    file.parent.mkdir(parents=True)
    file.write_bytes(good)
    assert await records(log) == whole


async def test_an_archive_is_copied_to_a_new_place_or_found_there(log, place, whole, tmp_path):
    await move(log, second := tmp_path / "second", 6)
    assert (len(files(place)), len(files(second))) == (1, 2)
    shutil.rmtree(place)
    assert await records(log) == whole
    second.rename(third := tmp_path / "third")
    with pytest.raises(LedgerError, match="is missing"):
        await move(log, tmp_path / "mistyped", check=True)
    said = run("archive", "--from", log, "--to", third, "--check").stdout
    assert f"now reads 2 files in {third}, not {second}" in said
    assert await records(log) == whole


async def test_logs_of_one_name_share_a_place(place, tmp_path):
    wholes = {}
    for worker in "n1", "n2":
        (tmp_path / worker).mkdir()
        await publish(log := str(tmp_path / worker / "ledger.db"), starts(range(10), worker))
        wholes[log] = await records(log)
        await move(log, place, 5)
    assert {log: await records(log) for log in wholes} == wholes


async def test_records_deleted_by_hand_are_still_an_error(log, place, whole):
    await delete_by_hand(log, 5)
    for attempt in records(log), move(log, place, 8):
        with pytest.raises(LedgerError, match=r"restore .* from a backup"):
            await attempt
    assert await first_live(log) == [5]


@pytest.mark.parametrize("then", ["archived", "trimmed by hand"])
async def test_a_log_that_was_created_again_never_reads_the_earlier_one(log, place, whole, then):
    async with open_log(parse_log(log)) as opened, aclosing(opened.read({0: 0})) as batches:
        assert (await anext(batches)).end == 3
        await delete_events(log)
        await publish(log, starts(range(10), "n2"))
        with pytest.raises(LedgerError, match="created again"):
            await anext(batches)
    again = await records(log)
    assert {one[2] for one in again[0]} == {b"n2"}
    if then == "archived":
        await move(log, place, 3)
        assert (await first_live(log), await records(log)) == ([3], again)
    else:
        await delete_by_hand(log, 3)
        with pytest.raises(LedgerError, match="from a backup"):
            await records(log)


async def test_a_log_that_is_created_again_during_a_run_is_not_trimmed(log, place, monkeypatch):
    await publish(log, starts(range(10)))
    store, loop = places.store, asyncio.get_running_loop()

    async def replace_log():
        await delete_events(log)
        await publish(log, starts(range(10), "n2"))

    def store_slowly(*arguments):
        store(*arguments)
        asyncio.run_coroutine_threadsafe(replace_log(), loop).result()

    monkeypatch.setattr(places, "store", store_slowly)
    with pytest.raises(LedgerError, match="created again"):
        await move(log, place, 5)
    assert await first_live(log) == [0]
