"""The core job on Bytewax, in batches, with recovery snapshots in SQLite.

Given the folder in which resledger is installed, it decodes with resledger's compiled bulk decoder.
"""

import os
import pickle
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

if packages := os.environ.get("RESLEDGER_PACKAGES"):
    sys.path.append(packages)
    from resledger.schemas import bulk_decode
    from resledger.schemas.events import TYPE_NAMES

    bulk_decode.load()

rounds, workers = Counter(), {}
progress = peer_job.Progress(workers)


def decode(messages):
    progress.count(0)
    keyed, ready = [], [None] * len(messages)
    if packages:
        ready = bulk_decode.decode_many([message.value for message in messages])
    for message, event in zip(messages, ready):
        kind, event = (TYPE_NAMES[type(event)], event) if event else peer_job.decode(message.value)
        if kind == "round":
            rounds[message.partition] += 1
            progress.count()
        else:
            keyed.append((event.worker, (rounds[message.partition], kind, event)))
    return keyed


class Fold(op.StatefulBatchLogic):
    def __init__(self, saved):
        self.worker = pickle.loads(saved) if saved else peer_job.new_worker()

    def on_batch(self, values):
        for value in values:
            peer_job.fold_after_rounds(self.worker, *value)
        workers[values[0][2].worker] = self.worker
        progress.count(len(values))
        return (), self.RETAIN

    def snapshot(self):
        return pickle.dumps(self.worker)


flow = Dataflow("pools")
source = op.input("events", flow, KafkaSource([peer_job.SERVER], [peer_job.TOPIC], batch_size=2000))
op.inspect("end", op.stateful_batch("fold", op.flat_map_batch("decode", source, decode), Fold))
saved = Path(mkdtemp(dir="."))
init_db_dir(saved, 1)
epoch = timedelta(seconds=peer_job.COMMIT_SECONDS)
cli_main(flow, epoch_interval=epoch, recovery_config=RecoveryConfig(saved))
