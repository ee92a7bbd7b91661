"""The fold against the naive model, however the log is cut up."""

from decimal import Decimal

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resledger.projections import JOBS, POOLS, ROUNDS, Ledger
from resledger.projections.shard.shard import fold_batch
from resledger.projections.tables.catalog import TABLES
from resledger.schemas import now
from resledger.schemas.json_form import as_event
from resledger.schemas.position import TOPOLOGY
from resledger.streams.checkpoints import codec
from resledger.streams.checkpoints.time_index import TimeIndex
from resledger.streams.log.decode import decode_batch
from resledger.streams.log.protocol import RecordBatch
from resledger.streams.log.routing import to_messages

from model import Model, add_up
from scoring import SCHEDULERS
from strategies import logs
from support import Record, shown


@settings(max_examples=600)
@given(logs())
def test_every_event_leaves_what_the_model_has(events):
    ledger, model = Ledger(), Model()
    for event in events:
        ledger.fold([event])
        model.apply(msgspec.to_builtins(event, builtin_types=[Decimal]))
        for table, wanted in (POOLS, model.pools()), (JOBS, model.jobs()):
            assert (
                shown(msgspec.to_builtins(ledger.rows(table), builtin_types=[Decimal]), wanted)
                == wanted
            )
    assert not any(row.corrected for row in ledger.rows(ROUNDS))


@settings(max_examples=300)
@given(logs())
def test_a_pool_is_held_while_frozen_and_otherwise_the_sum_of_charges(events):
    ledger, before = Ledger(), {}
    for event in events:
        pools = ledger.fold([event]).rows(POOLS)
        for pool in pools:
            if pool.frozen:
                assert pool.in_use == before.get(pool.worker, {})
            else:
                jobs = ledger.rows(JOBS, worker=pool.worker)
                assert pool.in_use == add_up(job.charge for job in jobs)
        before = {pool.worker: pool.in_use for pool in pools}


def placeless(ledger):
    """Every table, without the columns that say where in the log something was."""

    def strip(value):
        if isinstance(value, dict):
            return {k: strip(v) for k, v in value.items() if k not in ("offset", "log_partition")}
        return [strip(item) for item in value] if isinstance(value, list | tuple) else value

    return {name: strip(msgspec.to_builtins(ledger.rows(table))) for name, table in TABLES.items()}


@settings(max_examples=300)
@given(logs(), st.integers(1, 5), st.integers(1, 30), st.randoms(use_true_random=True))
def test_batch_size_partition_count_and_checkpoints_change_nothing(events, count, size, random):
    lanes = {partition: [] for partition in (TOPOLOGY, *range(count))}
    for event in events:
        for partition, key, value in to_messages(event, count):
            lanes[partition].append(Record(len(lanes[partition]), now() // 1000, key, value))
    ledger = Ledger(count)
    for partition, records in lanes.items():
        for start in range(0, len(records), size):
            some = records[start : start + size]
            batch = decode_batch(RecordBatch(partition, some, start + len(some)), count)
            fold_batch(ledger.part(partition), batch)
            if partition != TOPOLOGY and random.random() < 0.3:
                last = codec.RecordFingerprint.of(some[-1])
                saved = codec.save(
                    codec.Checkpoint(ledger.part(partition), count, last, TimeIndex())
                )
                ledger.shards[partition] = codec.load(partition, saved).shard
    assert placeless(ledger) == placeless(Ledger().fold(events))


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_checkpoints_change_no_verdict_on_a_mistimed_and_faulty_scheduler(scheduler):
    for seed in range(4):
        events = [*map(as_event, SCHEDULERS[scheduler]("flawed", seed)[0])]
        ledger, last = Ledger(), codec.RecordFingerprint(0, 0)
        for start in range(0, len(events), size := len(events) // 40):
            shard = ledger.fold(events[start : start + size]).shards[0]
            saved = codec.save(codec.Checkpoint(shard, 1, last, TimeIndex()))
            ledger.shards[0] = codec.load(0, saved).shard
        assert placeless(ledger) == placeless(Ledger().fold(events))
