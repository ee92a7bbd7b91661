"""The core job as a peer's user would write it, for events that come in order and once each.

State is plain JSON, which is what the peers' stores keep by default.
"""

import json
from io import BytesIO
from pathlib import Path

import fastavro
from fastavro.schema import fingerprint, to_parsing_canonical_form


def _load(file):
    canonical = to_parsing_canonical_form(json.loads(file.read_text()))
    mark = bytes.fromhex(fingerprint(canonical, "CRC-64-AVRO"))
    return mark, (file.name.split(".")[0], fastavro.parse_schema(json.loads(canonical)))


SCHEMAS = dict(map(_load, (Path(__file__).parents[2] / "schemas" / "avsc").iterdir()))


def decode(value):
    kind, schema = SCHEMAS[value[2:10]]
    return kind, fastavro.schemaless_reader(BytesIO(value[10:]), schema)


def new_worker():
    return {"frozen": False, "in_use": {}, "jobs": {}}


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
            for name, samples in event["usage"].items():
                growth = 0
                for job, sample in samples.items():
                    if job in jobs and 0 <= sample < 2**53:
                        reserved, usage = jobs[job]
                        floor = reserved.get(name, 0)
                        growth += max(floor, sample) - max(floor, usage.get(name, 0))
                        usage[name] = sample
                worker["in_use"][name] = worker["in_use"].get(name, 0) + growth
    elif kind == "job_started":
        jobs[event["job"]] = [event["reserved"], {}]
        _book(worker, jobs[event["job"]], 1)
    elif kind == "job_finished" and event["job"] in jobs:
        _book(worker, jobs.pop(event["job"]), -1)
    elif kind == "job_resized" and event["job"] in jobs:
        jobs[event["job"]][0] = event["reserved"]
        resum(worker)
    elif kind == "worker_status":
        worker["frozen"] = event["status"] in ("RECONCILING", "UNAVAIL")
        resum(worker)
    elif kind == "resync":
        worker["jobs"] = {
            job["job"]: [job["reserved"], jobs[job["job"]][1] if job["job"] in jobs else {}]
            for job in event["jobs"]
        }
        resum(worker)


def report(workers):
    """Tell the benchmark that the log is folded, and to what."""
    print("done", flush=True)
    pools = {name: {r: n for r, n in one["in_use"].items() if n} for name, one in workers}
    print(json.dumps(pools), flush=True)


def fold_after_rounds(worker, rounds, kind, event):
    """For a peer that cannot visit every key at a round: re-sum at the worker's next event."""
    if worker.get("rounds") != rounds:
        worker["rounds"] = rounds
        resum(worker)
    fold(worker, kind, event)
