"""History's rows depend on the events alone, and not on how they come to be recorded."""

from random import Random

import pytest

from resledger.projections import JOBS, RUNS, USAGE, Ledger
from resledger.projections.history.digest import DIGESTS
from resledger.projections.history.question import Asked
from resledger.schemas import LedgerError

from histories import answer, empty_history, feed
from support import event

HOURS = 3 * 3600  # Long enough for the fold to forget a job.


def start(at, job="7", **reserved):
    return event("job_started", at, job=job, reserved=reserved or {"cpu": 1})


def finish(at, job="7"):
    return event("job_finished", at, job=job)


def repeating_story(random):
    """Stretches of it come again, some of them hours later."""
    events, now = [], 0
    for number in range(60):
        now += random.choice([1, 1, 50, 2000, HOURS])
        job, cpu = random.choice("abc"), {"cpu": random.randint(1, 4)}
        listed = [{"job": one, "reserved": cpu} for one in random.sample("abc", 2)]
        status = random.choice(["OK", "OK", "RECONCILING", "REMOVED"])
        news = [
            start(now, job, **cpu),
            finish(now, job),
            event("job_resized", now, job=job, reserved=cpu),
            event("rusage", now, usage={"cpu": {one: random.randint(1, 6) for one in "abc"}}),
            event("resync", now, complete=random.random() < 0.7, jobs=listed),
            event("worker_status", now, status=status),
            event("worker_declared", now, capacity=cpu),
            event("round", now, round=number),
        ]
        events.append(random.choice(news))
        if random.random() < 0.2:
            first = random.randrange(len(events))
            events += events[first : first + 4]
    return events


@pytest.mark.parametrize("seed", range(30))
def test_the_rows_are_the_same_beside_a_fold_and_the_fold_is_unchanged(seed):
    events = repeating_story(Random(seed))
    with empty_history(drift=False) as alone, empty_history(drift=True) as beside:
        assert feed(alone, events).ask(DIGESTS, Asked()) == feed(beside, events).ask(
            DIGESTS, Asked()
        )
        assert beside.ledger.rows(JOBS) == Ledger().fold(events).rows(JOBS)
        assert beside.ledger.shards[0].corrections == 0


def test_rows_on_their_way_to_a_file_are_asked_recalled_and_corrected():
    runs = [one for n in range(1500) for one in (start(n, str(n)), finish(n + 1, str(n)))]
    wide = [start(1500, "wide", gpu=2**52), finish(1501, "wide")]  # Past 64 bits, in millionths.
    record = event("job_accounted", HOURS, job="3", start=3, end=13, reserved={"cpu": 1})
    events = [*wide, *runs, event("round", HOURS, round=1), record, start(5, "5"), finish(6, "5")]
    for writes in (), [len(events) - 1]:
        (row,) = answer(USAGE, events, writes)
        assert row.reserved_seconds == {"cpu": 1499 + 10, "gpu": 2**52}


def test_a_failure_to_recall_does_not_stop_the_fold():
    with empty_history(drift=True) as history:
        feed(history, [start(0), finish(10), start(HOURS, "8")], writes=[2])
        assert len(history.ask(RUNS, Asked(until=10**12))) == 2
        kept = history.histories[0]
        for file in kept.files:
            kept.folder.path(file).unlink()
        with pytest.raises(LedgerError, match="missing or damaged"):
            feed(history, [start(0)])
        assert [row.job for row in history.ledger.rows(JOBS)] == ["7", "8"]
