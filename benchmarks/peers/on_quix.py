"""The core job on Quix Streams, with its RocksDB state and changelog topic."""

import uuid
from collections import Counter

from quixstreams import Application, message_context

import peer_job

group = f"quix-{uuid.uuid4().hex[:8]}"
app = Application(
    peer_job.SERVER,
    consumer_group=group,
    auto_offset_reset="earliest",
    commit_interval=peer_job.COMMIT_SECONDS,
    state_dir=group,
    loglevel="WARNING",
)
rounds, workers = Counter(), {}
progress = peer_job.Progress(workers)


def is_a_workers(value, key, timestamp, headers):
    if key is None:  # State is by key, and a round has none.
        rounds[message_context().partition] += 1
        progress.count()
    return key is not None


def fold(value, state):
    kind, event = peer_job.decode(value)
    worker = state.get("worker") or peer_job.new_worker()
    peer_job.fold_after_rounds(worker, rounds[message_context().partition], kind, event)
    state.set("worker", worker)
    workers[event.worker] = {"in_use": worker["in_use"]}
    progress.count()


frame = app.dataframe(app.topic(peer_job.TOPIC, value_deserializer="bytes"))
frame.filter(is_a_workers, metadata=True).update(fold, stateful=True)
app.run()
