"""A seeded batch scheduler that keeps its counters by deltas, with optional bugs and bad timing.

The workload, the bug and the timing each draw from their own generator, so one seed runs the same
jobs whatever is wrong. Amounts are Counters, changed by `update` and `subtract` because the
operators would hide a negative figure.
"""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

EPOCH = 1789462800  # 2026-09-15T09:00:00Z
MIB, GIB = 2**20, 2**30
FROZEN = ("RECONCILING", "UNAVAIL")

BUGS = {
    "lost_release": "now and then a finished job is never released",
    "requeue_releases_twice": "the requeue path and the exit path both release the job",
    "overuse_kept": "a finish releases the reservation and not the charge (charged basis only)",
    "shrink_ignored": "whatever a resize gives back is not credited",
    "frozen_end_dropped": "jobs that end or vanish during a freeze are not released",
    "recovery_recharges": "a resync during a freeze charges some tracked jobs again",
    "wrong_worker": "now and then a release is credited to the worker of the latest dispatch",
    "granule_mismatch": "memory is charged in whole 256 MiB granules and released exactly",
    "release_32_bits": "one exit path passes memory through an unsigned 32-bit integer",
    "array_released_whole": "an array task's exit sometimes releases its running siblings too",
    "exit_beats_commit": "a job that ends within half a second finds nothing to release yet",
    "lost_update": "of two updates within 50 ms, the second sometimes overwrites the first",
    "recycled_message": "a release sometimes carries the amounts of the worker's previous one",
    "aborted_dispatch": "a dispatch that fails before its job starts keeps its charge",
}
TIMINGS = {
    "late_events": "all but the reports reach the log up to 4 s late, in order and truly dated",
    "late_reports": "reports reach the log up to 4 s late, in order and truly dated",
    "out_of_order": "every event has its own delay of up to 4 s, and is truly dated",
    "dated_when_logged": "all but the reports are flushed every 1 to 4 s, and dated at the flush",
    "stale_snapshot": "a report gives the counters as they were up to 3 s before its date",
    "clock_offset": "each worker's reports are dated by a clock that is up to 4 s off",
    "wandering_clock": "the clock that dates reports wanders up to 2.5 s either way",
    "midrun_backlog": "part way through, a queue of up to 4 s builds before events are dated",
    "mixed": "stale snapshots, a clock that is off and uneven delivery, all at once",
}
# The first value of each is the default.
OPTIONS = {
    "workers": [4, 1, 8],
    "minutes": [15, 5, 60],
    "basis": ["charged", "reserved"],
    "report_every": [10, 1, 5, 30, 60],
    "load": ["mixed", "quiet", "busy"],
    "jobs": ["mixed", "varied", "round", "arrays", "short"],
    "samples": ["worker", "job", None],
    "resizes": [True, False],
    "freezes": [True, False],
    "resync_every": [180, 45, None],
    "round_every": [None, 5, 60],
    "resum": ["never", "thaw", "round"],  # "round" implies a round a minute if none is set
}


def minus(left, right):
    result = Counter(left)
    result.subtract(right)
    return Counter({name: amount for name, amount in result.items() if amount})


class Cluster:
    """What really happens. Each process is a generator that yields how long it sleeps."""

    def __init__(self, rng, options):
        self.rng, self.options = rng, options
        self.now, self.queue, self.script = 0.0, [], []
        self.order, self.ids = itertools.count(), itertools.count(rng.randrange(1000, 900000))

    def run(self):
        for index in range(self.options.workers):
            self.add_worker(index)
        if every := self.options.round_every or (60 if self.options.resum == "round" else None):
            rounds = itertools.count(1)
            self.spawn(self.repeat(every, lambda: self.emit("round", round=next(rounds))))
        while self.queue and self.queue[0][0] < self.options.minutes * 60:
            due, _, process = heapq.heappop(self.queue)
            self.now = max(self.now, due)
            if (sleep := next(process, None)) is not None:
                self.spawn(process, sleep)
        return self.script

    def spawn(self, process, delay=0):
        heapq.heappush(self.queue, (self.now + delay, next(self.order), process))

    def emit(self, kind, worker=None, **fields):
        self.now += 0.0001  # One thread handles everything, so no two events share a time.
        where = {"worker": worker.name} if worker else {}
        self.script.append({"type": kind, "at": self.now, **where, **fields})

    def repeat(self, every, action, *args, **fields):
        yield self.rng.uniform(0, every)
        while True:
            action(*args, **fields)
            yield every + self.rng.uniform(0, 0.02)

    def add_worker(self, index):
        options, cpus = self.options, self.rng.choice([32, 64, 128])
        capacity = {"cpu": cpus, "mem": cpus * 4 * GIB} | ({} if index % 2 else {"gpu": 8})
        worker = SimpleNamespace(name=f"node{index + 1:02}", capacity=capacity, status="OK")
        worker.jobs = {}
        self.emit("worker_declared", worker, capacity=capacity)
        self.emit("worker_status", worker, status="OK")
        gap = {"quiet": 60, "busy": 2.5, "mixed": (3, 60, 10, 25)[index % 4]}[options.load]
        self.spawn(self.arrivals(worker, gap))
        self.spawn(self.repeat(options.report_every, self.emit, "pool_reported", worker))
        if options.samples == "worker":
            self.spawn(self.repeat(self.rng.choice([10, 15, 30]), self.sample, worker, worker.jobs))
        if options.resync_every:
            self.spawn(self.repeat(options.resync_every, self.heartbeat, worker))
        if options.freezes:
            self.spawn(self.outages(worker))

    def size(self, worker, kind):
        rng = self.rng
        if kind == "varied":
            size = {"cpu": rng.randint(1, 12), "mem": rng.randint(200, 24000) * MIB}
        else:
            cpus = rng.choice([1, 1, 2, 4, 8])
            size = {"cpu": cpus, "mem": cpus * rng.choice([GIB, 2 * GIB, 4 * GIB, 4000 * MIB])}
        if "gpu" in worker.capacity and rng.random() < 0.2:
            size["gpu"] = rng.choice([1, 1, 2])
        return size

    def fits(self, worker, extra):
        return all(
            amount + sum(job.get(name, 0) for job in worker.jobs.values()) <= worker.capacity[name]
            for name, amount in extra.items()
        )

    def arrivals(self, worker, gap):
        rng = self.rng
        while True:
            yield rng.expovariate(1 / gap)
            kind = self.options.jobs
            if kind == "mixed":
                kind = rng.choices(["varied", "round", "arrays", "short"], [4, 3, 1, 2])[0]
            job, size = str(next(self.ids)), self.size(worker, kind)
            length = rng.uniform(0.05, 2) if kind == "short" else rng.lognormvariate(3.9, 0.9)
            if rng.random() < 0.03 and worker.status == "OK":
                self.emit("aborted", worker, reserved=size)
            elif kind == "arrays":
                for task in range(rng.randint(3, 10)):
                    process = self.job(worker, f"{job}_{task}", size, length * rng.uniform(1, 1.1))
                    self.spawn(process, task * 0.01)
            else:
                self.spawn(self.job(worker, job, size, length))

    def job(self, worker, job, size, length):
        rng = self.rng
        if worker.status != "OK" or not self.fits(worker, size):
            return  # It is placed somewhere outside the simulation.
        worker.jobs[job] = size
        self.emit("job_started", worker, job=job, reserved=size)
        steps = []
        if self.options.samples == "job":
            steps += [(at, "sample") for at in range(2, int(length), 15)]
        if self.options.resizes and length > 10 and rng.random() < 0.25:
            steps += [(rng.uniform(1, length), "resize") for _ in range(rng.randint(1, 2))]
        elapsed = 0
        for at, step in [*sorted(steps), (length, "end")]:
            yield at - elapsed
            elapsed = at
            if job not in worker.jobs:
                return  # It vanished in an outage.
            if step == "sample":
                self.sample(worker, [job])
            elif step == "resize":
                self.resize(worker, job)
        del worker.jobs[job]
        requeued = rng.random() < 0.07
        self.emit("job_finished", worker, job=job, requeued=requeued)
        if requeued:
            self.spawn(self.job(worker, job, size, length), rng.choice([0.02, 1, 10, 30]))

    def resize(self, worker, job):
        old, factor = worker.jobs[job], self.rng.choice([0.5, 0.75, 1.5, 2])
        names = self.rng.choice([["cpu"], ["mem"], ["cpu", "mem"]])
        new = old | {name: max(1, int(old[name] * factor)) for name in names}
        if new != old and self.fits(worker, minus(new, old)):
            worker.jobs[job] = new
            self.emit("job_resized", worker, job=job, reserved=new)

    def sample(self, worker, jobs):
        if jobs and worker.status != "UNAVAIL":
            # Most jobs stay under their request, and resident memory comes in pages.
            pages = {job: worker.jobs[job]["mem"] // 4096 for job in jobs}
            used = {job: int(n * self.rng.triangular(0.2, 1.35)) * 4096 for job, n in pages.items()}
            self.emit("rusage", worker, usage={"mem": used})

    def resync(self, worker):
        jobs = [{"job": job, "reserved": size} for job, size in worker.jobs.items()]
        self.emit("resync", worker, complete=True, jobs=jobs)

    def heartbeat(self, worker):
        if worker.status == "OK":
            self.set_status(worker, "OK")
            self.resync(worker)

    def set_status(self, worker, status):
        worker.status = status
        self.emit("worker_status", worker, status=status)

    def outages(self, worker):
        rng = self.rng
        while True:
            yield 30 + rng.expovariate(1 / 450)
            if rng.random() < 0.5:
                self.set_status(worker, "UNAVAIL")
                yield rng.uniform(5, 60)
            self.set_status(worker, "RECONCILING")
            yield rng.uniform(1, 20)
            for job in list(worker.jobs):
                if rng.random() < 0.2:
                    del worker.jobs[job]
            if rng.random() < 0.25 and self.fits(worker, size := self.size(worker, "varied")):
                # A job whose start was never acknowledged first shows up in the resync.
                job = str(next(self.ids))
                worker.jobs[job] = size
                self.spawn(self.orphan(worker, job), rng.uniform(10, 120))
            self.resync(worker)
            yield rng.uniform(0.01, 3)
            self.set_status(worker, "OK")

    def orphan(self, worker, job):
        if worker.jobs.pop(job, None):
            self.emit("job_finished", worker, job=job, requeued=False)
        yield 0


@dataclass
class Pool:
    name: str
    counter: Counter
    jobs: dict = field(default_factory=dict)
    held: Counter | None = None  # The figure on show during a freeze, while deltas go on beneath.
    last_update: tuple = (-1, None, None)
    last_release: tuple | None = None


class Scheduler:
    """The bookkeeping. Placement never reads it, so a bug-free twin sees the very same events."""

    def __init__(self, rng, options, bug):
        self.rng, self.options, self.bug = rng, options, bug
        self.now, self.pools, self.mistakes, self.last_dispatch = 0, {}, [], None

    def fires(self, bug, chance=1):
        return self.bug == bug and self.rng.random() < chance

    def slip(self, pool, jobs, amounts, sign=1):
        """Put the counter off by `amounts`. Every bug goes through here, so none is unrecorded."""
        if any(amounts.values()):
            pool.counter.update({name: sign * amount for name, amount in amounts.items()})
            at, jobs = round(EPOCH + self.now, 6), sorted(set(jobs))
            self.mistakes.append({"bug": self.bug, "worker": pool.name, "at": at, "jobs": jobs})

    def charge(self, pool, job):
        if job not in pool.jobs:
            return Counter()
        reserved, sampled = map(Counter, pool.jobs[job])
        return reserved | sampled if self.options.basis == "charged" else reserved

    def book(self, pool, job, record):
        """Set a job's (reservation, samples), or drop it, and move the counter by the change."""
        before = self.charge(pool, job)
        if record:
            pool.jobs[job] = record
        else:
            del pool.jobs[job]
        if delta := minus(self.charge(pool, job), before):
            pool.counter.update(delta)
            at, other, overwritten = pool.last_update
            if 0 < self.now - at < 0.05 and self.fires("lost_update", 0.1):
                self.slip(pool, [other, job], overwritten, -1)
            pool.last_update = (self.now, job, delta)
        return delta

    def start(self, pool, job, reserved):
        self.book(pool, job, (reserved, {}))
        self.last_dispatch = pool
        if self.fires("granule_mismatch"):
            self.slip(pool, [job], {"mem": -reserved["mem"] % (256 * MIB)})

    def release(self, pool, job, age=math.inf, requeued=False):
        reserved, charge = pool.jobs[job][0], self.charge(pool, job)
        self.book(pool, job, None)
        if (
            self.fires("lost_release", 0.03)
            or (pool.held is not None and self.fires("frozen_end_dropped"))
            or (age < 0.5 and self.fires("exit_beats_commit"))
        ):
            self.slip(pool, [job], charge)
        elif requeued and self.fires("requeue_releases_twice"):
            self.slip(pool, [job], charge, -1)
        elif self.fires("overuse_kept"):
            self.slip(pool, [job], minus(charge, reserved))
        elif self.last_dispatch is not pool and self.fires("wrong_worker", 0.05):
            other = self.last_dispatch
            self.slip(pool, [job], charge)
            self.slip(other, [job], {name: charge[name] for name in other.counter}, -1)
        elif self.fires("release_32_bits", 0.08):
            self.slip(pool, [job], {"mem": charge["mem"] >> 32 << 32})
        elif "_" in job and self.fires("array_released_whole", 0.08):
            siblings = [other for other in pool.jobs if other.split("_")[0] == job.split("_")[0]]
            total = sum((self.charge(pool, other) for other in siblings), Counter())
            self.slip(pool, [job, *siblings], total, -1)
        elif pool.last_release and self.fires("recycled_message", 0.04):
            other, amounts = pool.last_release
            self.slip(pool, [job, other], minus(charge, amounts))
        pool.last_release = (job, charge)

    def resum(self, pool):
        total = sum((self.charge(pool, job) for job in pool.jobs), Counter())
        pool.counter = Counter({name: total[name] for name in pool.counter})

    def figure(self, worker):
        pool = self.pools[worker]
        frozen = pool.held is not None and self.options.basis == "charged"
        return dict(pool.held if frozen else pool.counter)

    def apply(self, event, age):
        self.now, pool, job = event["at"], self.pools.get(event.get("worker")), event.get("job")
        match event["type"]:
            case "worker_declared":
                zeros = Counter(dict.fromkeys(event["capacity"], 0))
                self.pools[event["worker"]] = self.last_dispatch = Pool(event["worker"], zeros)
            case "worker_status" if event["status"] in FROZEN:
                if pool.held is None:
                    pool.held = pool.counter.copy()
            case "worker_status" if pool.held is not None:
                pool.held = None
                if self.options.resum == "thaw":
                    self.resum(pool)
            case "job_started":
                self.start(pool, job, event["reserved"])
            case "job_resized":
                delta = self.book(pool, job, (event["reserved"], pool.jobs[job][1]))
                if self.fires("shrink_ignored"):
                    self.slip(pool, [job], -delta)  # Negation keeps only what went down.
            case "job_finished":
                self.release(pool, job, age, event["requeued"])
            case "rusage" if pool.held is None:
                for job, amount in event["usage"]["mem"].items():
                    self.book(pool, job, (pool.jobs[job][0], {"mem": amount}))
            case "resync":
                listed = {entry["job"]: entry["reserved"] for entry in event["jobs"]}
                for job in [job for job in pool.jobs if job not in listed]:
                    self.release(pool, job)
                for job, reserved in listed.items():
                    if job not in pool.jobs:
                        self.start(pool, job, reserved)
                    elif pool.held is not None and self.fires("recovery_recharges", 0.4):
                        self.slip(pool, [job], reserved)
            case "aborted" if self.fires("aborted_dispatch"):
                self.slip(pool, [], event["reserved"])  # No event names the job.
            case "round" if self.options.resum == "round":
                for pool in self.pools.values():
                    if pool.held is None:
                        self.resum(pool)


def deliver(events, timing, rng, duration):
    """Date each event as the instrumentation would, and return them in the log's order."""
    lag, period = rng.uniform(1, 4), rng.uniform(120, 600)
    onset = rng.uniform(0.3, 0.6) * duration
    clocks, tails, log = {}, {}, []
    for event in events:
        at, worker, report = event["at"], event.get("worker"), event["type"] == "pool_reported"
        if worker not in clocks:
            clocks[worker] = rng.choice([-1, 1]) * rng.uniform(0.3, 1)
        clock, delay, skew = clocks[worker], 0, 0
        if timing == ("late_reports" if report else "late_events"):
            delay = lag * rng.uniform(0.5, 1)
        elif timing == "out_of_order":
            delay = min(4, rng.expovariate(4 / lag))
        elif timing == "dated_when_logged" and not report:
            delay = -at % lag
        elif timing == "midrun_backlog" and not report and at > onset:
            delay = lag * min(1, (at - onset) / 20) * rng.uniform(0.8, 1)
        elif timing == "stale_snapshot" and report:
            delay = skew = 0.75 * lag * rng.random()  # Read now, but dated and sent later.
        elif timing == "clock_offset" and report:
            skew = clock * lag
        elif timing == "wandering_clock" and report:
            skew = 2.5 * clock * math.sin(math.tau * at / period + 10 * clock)
        elif timing == "mixed":
            stale = rng.random() if report else 0
            delay, skew = stale + rng.uniform(0, lag / 2), (stale + clock if report else 0)
        arrival = at + delay
        if timing not in (None, "out_of_order", "mixed"):
            # Each worker has one queue for reports and one for the rest, and neither reorders.
            arrival = tails[worker, report] = max(arrival, tails.get((worker, report), 0) + 1e-5)
        if timing in ("dated_when_logged", "midrun_backlog"):
            skew = arrival - at
        event["at"] = round(EPOCH + at + skew, 6)
        log.append((arrival, event))
    return [event for _, event in sorted(log, key=lambda entry: entry[0])]


def simulate(seed, bug=None, timing=None, **options):
    """Return the events in log order, and the truth about what went wrong in them."""
    for given, known in (({bug}, BUGS), ({timing}, TIMINGS), (set(options), OPTIONS)):
        if unknown := given - {None, *known}:
            raise ValueError(f"unknown {sorted(unknown)}: choose from {list(known)}")
    options = SimpleNamespace(**{name: values[0] for name, values in OPTIONS.items()} | options)
    scheduler = Scheduler(random.Random(f"{seed} bug"), options, bug)
    twin = Scheduler(None, options, None)
    events, wrong, started = [], [], {}
    for event in Cluster(random.Random(f"{seed} workload"), options).run():
        if event["type"] == "job_started":
            started[event["job"]] = event["at"]
        age = event["at"] - started.get(event.get("job"), -math.inf)
        scheduler.apply(event, age)
        twin.apply(event, age)
        if event["type"] == "pool_reported":
            event.update(in_use=scheduler.figure(event["worker"]), basis=options.basis)
            if off := minus(event["in_use"], twin.figure(event["worker"])):
                wrong.append((event, dict(off)))
        # The scheduler knows of requeues and failed dispatches, but the log has no word for them.
        event.pop("requeued", None)
        if event["type"] != "aborted":
            events.append(event)
    events = deliver(events, timing, random.Random(f"{seed} timing"), options.minutes * 60)
    drift = [{"worker": event["worker"], "at": event["at"], "off": off} for event, off in wrong]
    return events, {"mistakes": scheduler.mistakes, "drift": drift}
