import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from resledger.schemas import BadInput, BufferFull, InvalidEvent, LedgerError
from resledger.streams import BlockingProducer

from support import ask


def start(job, at=1, worker="n1"):
    return {"type": "job_started", "at": at, "worker": worker, "job": job, "reserved": {"cpu": 1}}


def test_each_threads_events_arrive_once_and_in_order(log):
    def work(thread):
        for number in range(500):
            producer.publish(start(f"j{number}", 1 + number, f"n{thread}"))
            resize = {"type": "job_resized", "at": 1 + number, "reserved": {"cpu": 2}}
            producer.publish({**resize, "worker": f"n{thread}", "job": f"j{number}"})

    with BlockingProducer(log) as producer, ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert [row["in_use"] for row in ask("pools", log)] == [{"cpu": 1000}] * 8
    assert ask("counts", log) == []
    with pytest.raises(LedgerError, match="closed"):
        producer.publish(start("late"))


def test_an_event_is_checked_and_copied_at_once(embedded_log):
    with BlockingProducer(embedded_log) as producer:
        with pytest.raises(InvalidEvent, match="job"):
            producer.publish(start("a"), start(""))
        producer.publish(reused := start("b"))
        reused["reserved"]["cpu"] = 9
        assert producer.flush() == {0: 1}
    assert [(row["job"], row["reserved"]) for row in ask("jobs", embedded_log)] == [
        ("b", {"cpu": 1})
    ]


def test_a_stalled_log_stalls_no_caller_and_the_overflow_is_loud(embedded_log, caplog):
    producer, taken = BlockingProducer(embedded_log, buffer_bytes=10_000), []
    with closing(sqlite3.connect(embedded_log)) as other_writer:
        other_writer.execute("BEGIN IMMEDIATE")
        for number in range(100):
            try:
                producer.publish(start(f"j{number:03}"))
                taken.append(f"j{number:03}")
            except BufferFull:
                pass
        with pytest.raises(LedgerError, match=f"{len(taken)} records have yet to reach"):
            producer.close(0.1)
    producer.close()
    assert 0 < producer.refused == 100 - len(taken) < 100
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert [row["job"] for row in ask("jobs", embedded_log)] == taken


def test_a_write_that_fails_is_tried_again(embedded_log):
    with BlockingProducer(embedded_log) as producer:
        for file in Path(embedded_log).parent.iterdir():
            file.unlink()
        producer.publish(start("a"))
    assert [row["job"] for row in ask("jobs", embedded_log)] == ["a"]


def test_a_log_that_cannot_be_opened_fails_at_once(tmp_path):
    (other := tmp_path / "other.db").write_text("not a log " * 100)
    with pytest.raises(BadInput, match="not a resledger log"):
        BlockingProducer(other)


def test_a_program_that_never_closes_it_ends_and_says_what_was_left(embedded_log):
    program = f"""
import sqlite3, threading
from resledger.streams import BlockingProducer
producer = BlockingProducer({embedded_log!r})
other_writer = sqlite3.connect({embedded_log!r}, check_same_thread=False)
other_writer.execute("BEGIN IMMEDIATE")
producer.publish(*[{start("a")!r}] * 30_000)
threading.Timer(0.5, other_writer.rollback).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert b"ended without closing its producer" in done.stderr
