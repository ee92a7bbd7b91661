"""The core job on Bytewax, in batches, with recovery snapshots in SQLite."""

import copy
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path
from tempfile import mkdtemp

import bytewax.operators as op
from bytewax.connectors.kafka import KafkaSource
from bytewax.dataflow import Dataflow
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.run import cli_main

import peer_job

server, topic, records = sys.argv[1], sys.argv[2], int(sys.argv[4])
rounds, workers, seen = Counter(), {}, 0


def count(more):
    global seen
    seen += more
    if seen == records:
        peer_job.report(workers.items())


def decode(messages):
    if messages and not rounds:
        rounds[None] = 0
        print("started", flush=True)
    keyed = []
    for message in messages:
        kind, event = peer_job.decode(message.value)
        if kind == "round":
            rounds[message.partition] += 1
            count(1)
        else:
            keyed.append((event["worker"], (rounds[message.partition], kind, event)))
    return keyed


class Fold(op.StatefulBatchLogic):
    def __init__(self, saved):
        self.worker = saved or peer_job.new_worker()

    def on_batch(self, values):
        for value in values:
            peer_job.fold_after_rounds(self.worker, *value)
        workers[values[0][2]["worker"]] = self.worker
        count(len(values))
        return (), self.RETAIN

    def snapshot(self):
        return copy.deepcopy(self.worker)


flow = Dataflow("pools")
source = op.input("events", flow, KafkaSource([server], [topic], batch_size=2000))
op.inspect("end", op.stateful_batch("fold", op.flat_map_batch("decode", source, decode), Fold))
saved = Path(mkdtemp(dir="."))
init_db_dir(saved, 1)
cli_main(flow, epoch_interval=timedelta(seconds=30), recovery_config=RecoveryConfig(saved))
