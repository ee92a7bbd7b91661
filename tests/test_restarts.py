"""A shard and its history that are saved and restored go on as if they never had been."""

from random import Random

import pytest

from resledger.projections import Ledger
from resledger.projections.history.digest import DIGESTS
from resledger.projections.history.question import Asked
from resledger.projections.tables.catalog import REPORTS, TABLES
from resledger.streams.checkpoints import codec
from resledger.streams.checkpoints.time_index import TimeIndex
from resledger.streams.history.partition import resume

from histories import empty_history, feed
from support import event


def outcome(*stretches):
    """With a restart between each stretch of events and the next."""
    with empty_history() as history:
        for events in stretches[:-1]:
            kept, last = feed(history, events).histories[0], codec.RecordFingerprint(0, 0)
            saved = codec.save(codec.Checkpoint(history.ledger.shards[0], 1, last, TimeIndex()))
            kept.commit(last, saved)
            restored = resume(kept.folder, 1, kept.folder.read_head())
            history.histories[0], history.ledger.shards[0] = restored
        ledger = feed(history, stretches[-1]).ledger
        tables = {name: ledger.rows(table) for name, table in TABLES.items()}
        return tables, history.ask(DIGESTS, Asked())


def story(random):
    """Jobs that share devices, and whose samples come and go."""

    def size():
        reserved = {name: 1 for name in ("cpu", "mem", "gpu") if random.random() < 0.7}
        devices = {"gpu": [random.choice("01")]} if "gpu" in reserved else {}
        return {"job": random.choice("ab"), "reserved": reserved, "devices": devices}

    for at in range(1, 60):
        yield random.choice(
            [
                event("job_started", at, **size()),
                *[event("job_resized", at, **size())] * 2,
                *[event("rusage", at, usage={random.choice(["cpu", "mem"]): {"a": at % 3}})] * 3,
                event("job_finished", at, job=random.choice("ab")),
                event("resync", at, complete=True, jobs=[size()]),
                event("pool_reported", at, in_use={"gpu": at % 2}, basis="distinct"),
                event("round", at, round=at),
            ]
        )


@pytest.mark.parametrize("seed", range(20))
def test_restarts_change_no_table_and_no_row_of_history(seed):
    events = list(story(Random(seed)))
    assert outcome(*(events[at : at + 6] for at in range(0, 60, 6))) == outcome(events)


@pytest.mark.parametrize(
    "ending",
    [
        event("job_finished", 50, job="a"),
        event("resync", 50, complete=True, jobs=[]),
        event("worker_status", 50, status="REMOVED"),
    ],
)
def test_a_job_that_ends_just_after_a_restart_frees_its_devices(ending):
    before = [
        event("job_started", 1, job="a", reserved={"gpu": 1}, devices={"gpu": ["0"]}),
        event("pool_reported", 2, in_use={"gpu": 1}, basis="distinct"),
    ]
    after = [ending, event("pool_reported", 100, in_use={"gpu": 0}, basis="distinct")]
    (report,) = outcome(before, after)[0][REPORTS.name]
    assert (report.ledger, report.reported) == (0, 0)
    assert [report] == Ledger().fold(before + after).rows(REPORTS)
