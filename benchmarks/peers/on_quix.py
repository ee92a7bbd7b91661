"""The core job on Quix Streams, with its RocksDB state and changelog topic."""

import sys
import uuid
from collections import Counter

from quixstreams import Application, message_context

import peer_job

server, topic, records = sys.argv[1], sys.argv[2], int(sys.argv[4])
group = f"quix-{uuid.uuid4().hex[:8]}"
app = Application(
    server, consumer_group=group, auto_offset_reset="earliest", state_dir=group, loglevel="WARNING"
)
rounds, pools, seen = Counter(), {}, 0


def count():
    global seen
    if not seen:
        print("started", flush=True)
    seen += 1
    if seen == records:
        peer_job.report(pools.items())


def is_a_workers(value, key, timestamp, headers):
    if key is None:  # State is by key, and a round has none.
        rounds[message_context().partition] += 1
        count()
    return key is not None


def fold(value, state):
    kind, event = peer_job.decode(value)
    worker = state.get("worker") or peer_job.new_worker()
    peer_job.fold_after_rounds(worker, rounds[message_context().partition], kind, event)
    state.set("worker", worker)
    pools[event["worker"]] = {"in_use": worker["in_use"]}
    count()


frame = app.dataframe(app.topic(topic, value_deserializer="bytes"))
frame.filter(is_a_workers, metadata=True).update(fold, stateful=True)
app.run()
