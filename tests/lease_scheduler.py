"""A seeded batch scheduler with leases, which counts each worker's resources by deltas.

A Cluster writes a journal in true time order, Books count it, and `deliver` dates and orders
the log. Nothing feeds back, so a bug changes only figures and a flaw only dates and order.
"""

import heapq
import itertools
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

BUGS = {
    "evict_frees_twice": "a preempted job is released at eviction and again when it exits",
    "failed_launch_leaks": "a job that fails at launch is never released",
    "gang_freed_on_head": "every share of a gang is released on the gang's first worker",
    "array_start_deduped": "an array task right after a sibling is taken for a retry, not added",
    "frees_first_size": "a resized job is released by the reservation that it started with",
    "overage_leaks": "a finish releases the reservation, and leaves what was charged above it",
    "resize_skips_absent": "a resize walks only the new keys, so a GPU given up stays counted",
    "lost_job_leaks": "a job missing from a resync leaves the table but not the counter",
    "resync_adds_young": "a resync adds again the tracked jobs that started in the last minute",
    "requeue_frees_old_node": "a requeued job is released on the worker of its previous run",
    "cancel_in_decimal": "a cancel reads the job's MiB as MB, and so releases too little memory",
    "lost_update": "a start within 0.5 s of another job's finish overwrites that release",
}
TIMINGS = {
    "late_finishes": "finishes wait 0.5 to 4.5 s for cleanup, and keep their true dates",
    "late_reports": "an exporter dates and sends each report 1 to 4 s after it was read",
    "batched_events": "each worker's events are flushed every 4 s, while reports go at once",
    "skewed_agents": "finishes, ticks and resyncs carry a worker's clock, up to 3 s off",
    "drifting_reporter": "the reports' clock slides from 4 s off one way to 4 s off the other",
    "stalled_log": "for 5 s in every 40 the event writer stalls, then dates its backlog anew",
    "mixed": "events are batched for 2 s, agents are up to 2 s off, reports up to 3 s late",
}
OPTIONS = {
    "workers": [4, 2, 3],
    "minutes": [12, 6, 15],
    "jobs": ["mixed", "arrays"],
    "report_period": [10, 2, 30],
    "basis": [None, "reserved"],  # None reports charges, and leaves the field out.
    "sample_period": [15, 5, 0],  # 0 sends no ticks.
    "round_period": [20, 0],  # 0 sends no rounds.
    "load": [1.0, 0.4, 2.0],
    "recount_at_thaw": [False, True],  # A recount heals drift, as in some real schedulers.
    "bug_rate": [1.0, 0.25],  # The share of its chances that a bug takes.
}

EPOCH = datetime(2025, 3, 4, 9, tzinfo=UTC)
MIB, GIB = 2**20, 2**30
CAPACITY = {"cpu": 32, "mem": 128 * GIB, "gpu": 4}
FROZEN = ("RECONCILING", "UNAVAIL")


def stamp(seconds):
    return (EPOCH + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def combine(added=(), taken=()):
    total = Counter()
    for amounts in added:
        total.update(amounts)
    for amounts in taken:
        total.subtract(amounts)
    return {name: amount for name, amount in total.items() if amount}


class Cluster:
    """What really happens. Each process is a generator that yields the seconds to sleep."""

    def __init__(self, rng, options):
        self.rng, self.options = rng, options
        self.now, self.applied, self.timers, self.journal = 0.0, 0.0, [], []
        self.order, self.ids = itertools.count(), itertools.count(1001)
        self.status = {f"node{n + 1}": "OK" for n in range(options.workers)}
        self.held = {worker: {} for worker in self.status}

    def play(self):
        for worker in self.status:
            self.join(worker)
            self.spawn(self.faults(worker))
            self.spawn(self.every(self.options.report_period, self.report, worker))
            self.spawn(self.every(self.options.sample_period, self.tick, worker))
            self.spawn(self.every(120, self.renew_lease, worker))
        rounds = itertools.count(1)
        self.spawn(
            self.every(self.options.round_period, lambda: self.log("round", round=next(rounds)))
        )
        self.spawn(self.arrivals())
        while self.timers[0][0] < self.options.minutes * 60:
            self.now, _, process = heapq.heappop(self.timers)
            if (sleep := next(process, None)) is not None:
                self.spawn(process, sleep)
        return self.journal

    def spawn(self, process, delay=0):
        heapq.heappush(self.timers, (self.now + delay, next(self.order), process))

    def every(self, period, action, *args):
        yield self.rng.uniform(0, period)
        while period:
            action(*args)
            yield period * self.rng.uniform(0.98, 1.02)

    def log(self, kind, note=None, **fields):
        # The leader applies one entry at a time, so no two share a date.
        self.applied = max(self.now, self.applied + self.rng.uniform(0.0002, 0.002))
        self.journal.append((self.applied, {"type": kind, **fields}, note or {}))

    def set_status(self, worker, status):
        self.status[worker] = status
        self.log("worker_status", worker=worker, status=status)

    def join(self, worker):
        self.log("worker_declared", worker=worker, capacity=dict(CAPACITY))
        self.set_status(worker, "OK")

    def report(self, worker):
        if self.status[worker] != "REMOVED":
            self.log("pool_reported", worker=worker)

    def tick(self, worker):
        if self.status[worker] in ("UNAVAIL", "REMOVED") or not self.held[worker]:
            return
        usage = {"cpu": {}, "mem": {}}
        for (name, unit), job in itertools.product((("cpu", 1), ("mem", MIB)), self.held[worker]):
            run = self.held[worker][job]
            amount = round(run.size[name] / unit * run.appetite * self.rng.uniform(0.85, 1.15))
            usage[name][job] = amount * unit if self.rng.random() > 0.03 else None
        self.log("rusage", worker=worker, usage=usage)

    def resync(self, worker):
        jobs = [{"job": job, "reserved": dict(run.size)} for job, run in self.held[worker].items()]
        self.log("resync", worker=worker, complete=True, jobs=jobs)

    def renew_lease(self, worker):
        if self.status[worker] in ("OK", "CLOSED"):
            self.set_status(worker, self.status[worker])
            self.resync(worker)

    def faults(self, worker):
        rng = self.rng
        while True:
            yield rng.uniform(60, 420)
            fault = rng.choices(["flap", "drain", "replace"], [7, 2, 1])[0]
            self.set_status(worker, "CLOSED" if fault == "drain" else "UNAVAIL")
            yield rng.uniform(8, 40)
            if fault == "replace":
                for run in list(self.held[worker].values()):
                    self.stop(run, "lost", silent=worker)
                self.set_status(worker, "REMOVED")
                yield rng.uniform(15, 40)
                self.join(worker)
                continue
            if fault == "flap":
                self.set_status(worker, "RECONCILING")
                yield rng.uniform(1, 8)
                for run in list(self.held[worker].values()):
                    if rng.random() < 0.25:
                        self.stop(run, "lost", silent=worker)
                if rng.random() < 0.3:  # A launch whose acknowledgement was lost in the outage.
                    orphan = self.new_run(str(next(self.ids)), self.shape(), [worker])
                    self.spawn(self.execute(orphan, rng.uniform(20, 90)))
                self.resync(worker)
                yield rng.uniform(0.1, 3)
            self.set_status(worker, "OK")

    def shape(self):
        size = {"cpu": self.rng.choice([1, 2, 2, 4, 6, 8])}
        size["mem"] = self.rng.randint(2, 40) * 512 * MIB
        return size | ({"gpu": self.rng.choice([1, 1, 2])} if self.rng.random() < 0.3 else {})

    def arrivals(self):
        rng, arrays = self.rng, self.options.jobs == "arrays"
        weights = [0, 0, 0, 1] if arrays else [9, 3, 5, 1]
        while True:
            yield rng.expovariate(self.options.load * len(self.status) / (110 if arrays else 28))
            kind = rng.choices(["plain", "gang", "elastic", "array"], weights)[0]
            job, size, length = str(next(self.ids)), self.shape(), rng.uniform(15, 150)
            if kind == "array":
                for index in range(rng.randint(4, 12)):
                    own_length = length * rng.uniform(0.8, 1.2)
                    self.spawn(self.submit(f"{job}_{index}", size, own_length, 1, False, job))
            else:
                width = rng.randint(2, min(3, len(self.status))) if kind == "gang" else 1
                self.spawn(self.submit(job, size, length, width, kind == "elastic", None))

    def fits(self, worker, size, without=None):
        others = [run.size for run in self.held[worker].values() if run is not without]
        total = combine([size, *others])
        return self.status[worker] == "OK" and all(total[n] <= CAPACITY[n] for n in total)

    def place(self, size, width, urgent):
        if urgent:  # An urgent job takes a victim's place, whatever is free elsewhere.
            for worker in self.rng.sample(list(self.held), len(self.held)):
                for run in self.held[worker].values():
                    if self.fits(worker, size, without=run):
                        self.stop(run, "preempted")
                        return [worker]
        free = [worker for worker in self.status if self.fits(worker, size)]
        return self.rng.sample(free, width) if len(free) >= width else None

    def new_run(self, job, size, workers, elastic=False, previous=None):
        run = SimpleNamespace(job=job, size=size, workers=workers, elastic=elastic, end=None)
        run.previous, run.appetite = previous, self.rng.choice([0.5, 0.7, 0.8, 1.0, 1.3])
        for worker in workers:
            self.held[worker][job] = run
        return run

    def submit(self, job, size, length, width, elastic, array):
        rng, previous = self.rng, None
        urgent, deadline = width == 1 and rng.random() < 0.07, self.now + 180
        while self.now < deadline:
            if not (workers := self.place(size, width, urgent)):
                yield rng.uniform(2, 10)
                continue
            run = self.new_run(job, size, workers, elastic, previous)
            for worker in workers:
                note = {"array": array}
                self.log("job_started", note, worker=worker, job=job, reserved=dict(size))
            yield from self.execute(run, length)
            if run.end in ("done", "cancelled"):
                return
            previous, urgent, deadline = workers[0], False, self.now + 180
            yield rng.uniform(2, 20)  # A requeue backs off, and keeps its id.

    def execute(self, run, length):
        rng, worker = self.rng, run.workers[0]
        end = rng.choices(["done", "cancelled", "failed"], [86, 8, 6])[0]
        length = {"done": length, "cancelled": length * rng.random()}.get(end, rng.uniform(0.2, 3))
        steps = rng.randint(2, 4) if run.elastic and end == "done" else 1
        for step in range(steps):
            if step and self.fits(worker, size := self.shape(), without=run):
                run.size = size
                self.log("job_resized", worker=worker, job=run.job, reserved=dict(size))
            until = self.now + length / steps
            while self.now < until and not run.end:  # Wakes often enough to notice an eviction.
                yield min(3, until - self.now + 1e-6)
            if run.end:
                return
        # An exit cannot be heard from a worker that is out of reach.
        while not run.end and any(self.status[w] == "UNAVAIL" for w in run.workers):
            yield rng.uniform(1, 3)
        if not run.end:
            self.stop(run, end)

    def stop(self, run, end, silent=None):
        run.end = end
        note = {"end": end, "head": run.workers[0], "previous": run.previous}
        for worker in run.workers:
            del self.held[worker][run.job]
            if worker != silent:
                self.log("job_finished", note, worker=worker, job=run.job)


class Books:
    """The leader's job table, which is always right, and its counters, which may not be."""

    def __init__(self, workers, options, bug=None, rng=None):
        self.options, self.bug, self.rng = options, bug, rng
        self.jobs = {worker: {} for worker in workers}
        self.counter = {worker: Counter() for worker in workers}
        self.frozen, self.last_start, self.last_finish = {}, {}, {}
        self.now, self.mistakes = 0.0, []

    def slip(self, bug, errors, *jobs):
        """If this bug is on, put `errors` (worker -> amounts) on top of the right delta."""
        if bug != self.bug or self.rng.random() >= self.options.bug_rate:
            return
        for worker, error in errors.items():
            if any(error.values()):
                self.counter[worker].update(error)
                at = stamp(self.now)
                self.mistakes.append({"bug": bug, "worker": worker, "at": at, "jobs": list(jobs)})

    def charge(self, row):
        samples = {} if self.options.basis == "reserved" else row.samples
        return {name: max(amount, samples.get(name, 0)) for name, amount in row.size.items()}

    def add(self, worker, job, size):
        row = SimpleNamespace(size=size, first=size, samples={}, since=self.now)
        self.jobs[worker][job] = row
        self.counter[worker].update(size)

    def change(self, worker, row, size, samples):
        self.counter[worker].subtract(self.charge(row))
        row.size, row.samples = size, row.samples | samples
        self.counter[worker].update(self.charge(row))

    def release(self, worker, job):
        row = self.jobs[worker].pop(job)
        self.counter[worker].subtract(self.charge(row))
        return row, self.charge(row)

    def figures(self, worker):
        counter = self.frozen.get(worker, self.counter[worker])
        return {name: counter[name] for name in CAPACITY}

    def apply(self, now, event, note):
        self.now, fields = now, dict(event)
        if handler := getattr(self, fields.pop("type"), None):
            handler(**fields, **note)

    def worker_status(self, worker, status):
        if status in FROZEN:
            if self.options.basis != "reserved":  # A freeze holds charges, not reservations.
                self.frozen.setdefault(worker, self.counter[worker].copy())
            return
        thawed = self.frozen.pop(worker, None) is not None
        if status == "REMOVED":
            self.jobs[worker], self.counter[worker] = {}, Counter()
            self.last_finish.pop(worker, None)
        elif thawed and self.options.recount_at_thaw:
            self.counter[worker] = Counter(combine(map(self.charge, self.jobs[worker].values())))

    def job_started(self, worker, job, reserved, array):
        self.add(worker, job, reserved)
        at, other, other_array = self.last_start.get(worker, (-1, None, None))
        if array and array == other_array and self.now - at < 0.05:
            self.slip("array_start_deduped", {worker: combine(taken=[reserved])}, job)
        self.last_start[worker] = (self.now, job, array)
        at, other, freed = self.last_finish.pop(worker, (-1, None, None))
        if self.now - at < 0.5:
            self.slip("lost_update", {worker: freed}, other, job)

    def job_resized(self, worker, job, reserved):
        row = self.jobs[worker][job]
        absent = {name: amount for name, amount in row.size.items() if name not in reserved}
        self.change(worker, row, reserved, {})
        self.slip("resize_skips_absent", {worker: absent}, job)

    def job_finished(self, worker, job, end, head, previous):
        row, freed = self.release(worker, job)
        self.last_finish[worker] = (self.now, job, freed)
        again = combine(taken=[freed])
        self.slip("frees_first_size", {worker: combine([row.size], [row.first])}, job)
        self.slip("overage_leaks", {worker: combine([freed], [row.size])}, job)
        if end == "preempted":
            self.slip("evict_frees_twice", {worker: again}, job)
        if end == "failed":
            self.slip("failed_launch_leaks", {worker: freed}, job)
        if end == "cancelled":
            self.slip("cancel_in_decimal", {worker: {"mem": freed["mem"] // MIB * 48576}}, job)
        if worker != head:
            self.slip("gang_freed_on_head", {worker: freed, head: again}, job)
        elif previous not in (None, worker):
            self.slip("requeue_frees_old_node", {worker: freed, previous: again}, job)

    def rusage(self, worker, usage):
        if worker not in self.frozen:
            for job, row in self.jobs[worker].items():
                samples = {n: by[job] for n, by in usage.items() if by.get(job) is not None}
                self.change(worker, row, row.size, samples)

    def resync(self, worker, complete, jobs):
        listed = {entry["job"]: entry["reserved"] for entry in jobs}
        for job in [job for job in self.jobs[worker] if complete and job not in listed]:
            self.slip("lost_job_leaks", {worker: self.release(worker, job)[1]}, job)
        for job, size in listed.items():
            if job not in self.jobs[worker]:
                self.add(worker, job, size)
            elif self.now - self.jobs[worker][job].since < 60:
                self.slip("resync_adds_young", {worker: size}, job)


def deliver(journal, timing, workers, duration, rng):
    """Date each event in place, and return them in the order in which they reach the log."""
    clock = {worker: rng.uniform(-1, 1) for worker in workers}
    phase = {worker: rng.uniform(0, 40) for worker in workers}
    slope, arrivals, last_report = rng.choice([-4, 4]), [], {}
    for at, event, _ in journal:
        kind, worker, lag, skew = event["type"], event.get("worker"), 0, 0
        if kind == "pool_reported":
            if timing in ("late_reports", "mixed"):
                lag = rng.uniform(1, 4) if timing == "late_reports" else rng.uniform(0, 3)
                lag = max(lag, last_report.get(worker, 0) + 0.001 - at)  # One queue per worker.
                last_report[worker], skew = at + lag, lag if timing == "late_reports" else 0
            elif timing == "drifting_reporter":
                skew = slope * (2 * min(at / duration, 1) - 1)
        elif worker:
            if timing == "late_finishes" and kind == "job_finished":
                lag = rng.uniform(0.5, 4.5)
            if period := {"batched_events": 4, "mixed": 2}.get(timing):
                lag = (phase[worker] - at) % period * 0.999  # Just short, to keep a batch in order.
            if timing == "stalled_log" and (left := (phase[workers[0]] - at) % 40) < 5:
                lag = skew = left * 0.99
            if kind in ("job_finished", "rusage", "resync"):
                skew += clock[worker] * {"skewed_agents": 3, "mixed": 2}.get(timing, 0)
        event["at"] = stamp(at + skew)
        arrivals.append((at + lag, event))
    return [event for _, event in sorted(arrivals, key=lambda arrival: arrival[0])]


def simulate(seed, bug=None, timing=None, **options):
    """Return the events in log order, and the truth about the bug's mistakes and drift."""
    unknown = ({bug} - {None, *BUGS}) | ({timing} - {None, *TIMINGS}) | (options.keys() - OPTIONS)
    if unknown:
        raise ValueError(f"unknown bug, timing or option: {sorted(unknown)}")
    chosen = SimpleNamespace(**{name: values[0] for name, values in OPTIONS.items()} | options)
    cluster = Cluster(random.Random(f"{seed} cluster"), chosen)
    journal, workers = cluster.play(), list(cluster.status)
    books = Books(workers, chosen, bug, random.Random(f"{seed} bug"))
    twin, wrong = Books(workers, chosen), []
    for at, event, note in journal:
        books.apply(at, event, note)
        twin.apply(at, event, note)
        if event["type"] == "pool_reported":
            event["in_use"] = books.figures(event["worker"])
            if chosen.basis:
                event["basis"] = chosen.basis
            if off := combine([event["in_use"]], [twin.figures(event["worker"])]):
                wrong.append((event, off))
    events = deliver(journal, timing, workers, chosen.minutes * 60, random.Random(f"{seed} log"))
    drift = [{"worker": event["worker"], "at": event["at"], "off": off} for event, off in wrong]
    return events, {"mistakes": books.mistakes, "drift": drift}
