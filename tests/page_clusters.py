"""The clusters that the page's tests look at."""

from resledger.schemas import WorkerDeclared, from_json, micros

from support import event

# Its n6 is off by one cpu twice, 20 minutes apart.
SIMULATION = ["--workers", "8", "--minutes", "120", "--seed", "3", "--fault-rate", "0.005"]
SIMULATION += ["--fault", "missed-release", "--fault", "tick-while-frozen"]
START = micros("2026-01-01T00:00:00Z") // 1_000_000
MARKUP = '<img src=x onerror=alert(1)>&#/?"+%2F'
FORMULA = "=1+1"


def leak(worker, at, job="leaky", cpu=3):
    """A job ends, and the scheduler goes on counting it."""
    return [
        event("job_started", at, worker, job=job, reserved={"cpu": cpu}, account="ml"),
        event("pool_reported", at + 1, worker, in_use={"cpu": cpu}),
        event("job_finished", at + 2, worker, job=job),
        *(event("pool_reported", at + n, worker, in_use={"cpu": cpu}) for n in (3, 4, 5)),
    ]


def oddities():
    """One of each thing that the simulation lacks, within its two hours."""

    def on(worker, minute, kind, **fields):
        return event(kind, START + 60 * minute, worker, **fields)

    def start(worker, minute, job, reserved, **fields):
        return on(worker, minute, "job_started", job=job, reserved=reserved, **fields)

    gpus = ["gpu1", "gpu2", "gpu3", "gpu4"]
    labels = {"account": "ml", "user": "ada", "partition": "gpu"}
    return [
        *(on(name, 0, "worker_declared", capacity={"cpu": 32, "gpu": 4}) for name in gpus),
        on(None, 0, "partition_defined", partition="gpu", workers=gpus),
        from_json({"type": "account_defined", "at": START, "account": "ml", "parent": "science"}),
        *(
            start("gpu1", 30, job, {"cpu": 8, "gpu": 1}, devices={"gpu": ["0"]}, **labels)
            for job in ("9001", "9002")
        ),
        start("gpu1", 40, "9107", {"gpu": 1}, alias="9100_7", **labels),
        on("gpu2", 60, "worker_status", status="CLOSED", reason="bad fan"),
        # It freezes, and never reports again.
        start("gpu3", 10, "9003", {"cpu": 16}, **labels),
        *(on("gpu3", n, "pool_reported", in_use={"cpu": 16}) for n in (*range(11, 20), 70, 71, 72)),
        on("gpu3", 90, "worker_status", status="UNAVAIL", reason="not responding"),
        on("old1", 0, "worker_declared", capacity={"cpu": 8}),
        *leak("old1", START + 6000),
        on("old1", 110, "worker_status", status="REMOVED", reason="sold"),
        WorkerDeclared(micros(START), "quota/ml", {"cpu": 2}, kind="quota"),
        start("quota/ml", 1, "a", {"cpu": 0.0625}),
        *(on("quota/ml", n, "pool_reported", in_use={"cpu": 0.25}) for n in (2, 3)),
        # Together these hold 2^54 - 3 tokens, which no double is.
        start(MARKUP, 100, MARKUP, {"__proto__": 1, "tokens": 2**53 - 1}, account=FORMULA),
        start(MARKUP, 100, "b", {"tokens": 2**53 - 2}),
        *(on(MARKUP, n, "pool_reported", in_use={"tokens": 2**54 - 1}) for n in (101, 102)),
    ]


def ten_thousand_workers(at):
    """The last 120 leak, and n1 has 230 jobs."""
    names = [f"n{number}" for number in range(10_000)]
    return [
        *(event("worker_declared", at - 20, name, capacity={"cpu": 256}) for name in names),
        event("partition_defined", at - 20, partition="batch", workers=names),
        *(
            event("job_started", at - 19, "n1", job=f"j{number}", reserved={"cpu": 1})
            for number in range(230)
        ),
        *(one for name in names[-120:] for one in leak(name, at - 10)),
    ]
