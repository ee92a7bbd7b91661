"""The core job as a peer's user would write it, for events that come in order and once each.

State is plain JSON, which is what the peers' stores keep by default.
"""

import gc
import json
import sys
import threading
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import fastavro
from fastavro.schema import fingerprint, to_parsing_canonical_form

SERVER, TOPIC = sys.argv[1:3]
PARTITIONS, RECORDS, SECONDS = map(int, sys.argv[3:])
COMMIT_SECONDS = 30  # As for resledger and Kafka Streams.
gc.set_threshold(100_000, 50, 100)  # As for resledger.


def _load(file):
    canonical = to_parsing_canonical_form(json.loads(file.read_text()))
    mark = bytes.fromhex(fingerprint(canonical, "CRC-64-AVRO"))
    return mark, (file.name.split(".")[0], fastavro.parse_schema(json.loads(canonical)))


SCHEMAS = dict(map(_load, (Path(__file__).parents[2] / "schemas" / "avsc").iterdir()))


def decode(value):
    kind, schema = SCHEMAS[value[2:10]]
    event = SimpleNamespace(**fastavro.schemaless_reader(BytesIO(value[10:]), schema))
    if kind == "resync":
        event.jobs = [SimpleNamespace(**job) for job in event.jobs]
    return kind, event


def new_worker():
    return {"frozen": False, "in_use": {}, "jobs": {}, "differing": 0}


def resum(worker):
    if not worker["frozen"]:
        worker["in_use"] = {}
        for job in worker["jobs"].values():
            _book(worker, job, 1)


def _book(worker, job, sign):
    if not worker["frozen"]:
        in_use, (reserved, usage) = worker["in_use"], job
        for name, amount in reserved.items():
            in_use[name] = in_use.get(name, 0) + sign * max(amount, usage.get(name, 0))


def fold(worker, kind, event):
    jobs = worker["jobs"]
    if kind == "rusage":
        if not worker["frozen"]:
            for name, samples in event.usage.items():
                growth = 0
                for job, sample in samples.items():
                    if job in jobs and 0 <= sample < 2**53:
                        reserved, usage = jobs[job]
                        floor = reserved.get(name, 0)
                        growth += max(floor, sample) - max(floor, usage.get(name, 0))
                        usage[name] = sample
                worker["in_use"][name] = worker["in_use"].get(name, 0) + growth
    elif kind == "job_started":
        jobs[event.job] = [event.reserved, {}]
        _book(worker, jobs[event.job], 1)
    elif kind == "job_finished" and event.job in jobs:
        _book(worker, jobs.pop(event.job), -1)
    elif kind == "job_resized" and event.job in jobs:
        jobs[event.job][0] = event.reserved
        resum(worker)
    elif kind == "worker_status":
        worker["frozen"] = event.status in ("RECONCILING", "UNAVAIL")
        resum(worker)
    elif kind == "resync":
        worker["jobs"] = {
            job.job: [job.reserved, jobs[job.job][1] if job.job in jobs else {}]
            for job in event.jobs
        }
        resum(worker)
    elif kind == "pool_reported":
        worker["differing"] += event.in_use != worker["in_use"]


class Progress:
    """Tells the benchmark how far it got when the time is up, or its pools at the log's end."""

    def __init__(self, workers):
        self.workers, self.folded, self.timer = workers, 0, None

    def count(self, more=1):
        if not self.timer:
            print("started", flush=True)
            self.timer = threading.Timer(SECONDS, self.tell)
            self.timer.start()
        self.folded += more
        if self.folded == RECORDS:
            self.tell()
            print(
                json.dumps({name: one["in_use"] for name, one in self.workers.items()}), flush=True
            )

    def tell(self):
        print("folded", self.folded, flush=True)


def fold_after_rounds(worker, rounds, kind, event):
    """For a peer that cannot visit every key at a round: re-sum at the worker's next event."""
    if worker.get("rounds") != rounds:
        worker["rounds"] = rounds
        resum(worker)
    fold(worker, kind, event)
