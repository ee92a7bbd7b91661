"""A seeded simulation of a central server that books resources by deltas, and of its agents.

The server dates starts, resizes, statuses, rounds and reports. Each worker's agent dates
finishes, samples and job lists. A bug changes only the reported figures, and a timing flaw only
the dates and order of the log, so one seed gives one workload under all of them.
"""

import heapq
import itertools
import random
from dataclasses import dataclass, field

EPOCH = 1789462800  # 2026-09-15T09:00:00Z
MIB, GIB = 2**20, 2**30
RESOURCES = ("cpu", "mem", "gpu")
ZERO = dict.fromkeys(RESOURCES, 0)

BUGS = {
    "failure_leaks": "the path for failed jobs sometimes returns before the release",
    "double_release": "a kill and the agent's finish sometimes both release the job",
    "stale_release": "a resized job releases the size at which it was placed",
    "lost_not_released": "a job missing from the agent's list is dropped but not released",
    "thaw_without_resum": "changes made during a freeze never reach the counter",
    "peak_sticks": "a sample can raise a job's charge but never lower it",
    "wrong_worker": "a release sometimes goes to the worker of the latest placement",
    "lost_update": "of two starts or finishes close together, the second overwrites the first",
    "decimal_release": "memory is booked in MiB and released as that many MB",
    "recycled_record": "a pooled record sometimes releases what its previous owner held",
    "sidecar_leaks": "a service's proxy is booked on top of its reservation and never released",
}
TIMINGS = {
    "slow_agents": "agents' events reach the log up to 4 s late, in order for each agent",
    "slow_reports": "reports are dated when read and reach the log up to 5 s late",
    "batched_server": "the server flushes its events every 4 s, but reports go out at once",
    "skewed_agents": "each agent's clock is off by a fixed amount, up to 4 s either way",
    "wandering_agents": "agents' clocks drift up to 3 s and are stepped back every 4 minutes",
    "skew_and_jitter": "agents' clocks are up to 2 s off and each stream is up to 3 s late",
}
OPTIONS = {
    "workers": [4, 2, 1],
    "minutes": [15, 8],
    "basis": ["charged", "reserved"],
    "load": ["uneven", "busy", "quiet"],
    "mix": ["mixed", "batch", "services"],
    "report_every": [10, 2, 30, 60],
    "sample_every": [15, 5, 0],
    "resync_every": [120, 30, 0],
    "round_every": [0, 20, 120],
    "resum_at_rounds": [False, True],
    "outages": [True, False],
}

# For each kind of job: its range of seconds, and choices of cores, MiB and GPUs.
KINDS = {
    "task": ((3, 45), (1, 1, 2), (512, 1024, 1024, 2048), (0,)),
    "etl": ((40, 240), (2, 4, 6), (3072, 4096, 6000, 12288), (0,)),
    "train": ((120, 500), (4, 8), (16384, 24576), (1, 1, 2)),
    "service": ((200, 1500), (1, 2, 4), (768, 1500, 4096), (0,)),
}
MIXES = {"mixed": (5, 3, 1, 1), "batch": (8, 3, 0, 0), "services": (1, 1, 1, 4)}
ARRIVAL_GAPS = {"uneven": (7, 80, 20, 40), "busy": (6,), "quiet": (80,)}


def plus(*amounts):
    return {r: sum(a.get(r, 0) for a in amounts) for r in RESOURCES}


def minus(a, b):
    return {r: a.get(r, 0) - b.get(r, 0) for r in RESOURCES}


def nonzero(amounts):
    return {r: n for r, n in amounts.items() if n}


@dataclass
class Job:
    id: str
    kind: str
    reserved: dict
    placed: dict
    started: float
    appetite: float  # typical use as a share of the reservation
    samples: dict = field(default_factory=dict)
    booked: dict = field(default_factory=dict)  # what the server believes it has charged


@dataclass
class Worker:
    name: str
    capacity: dict
    status: str = "OK"
    running: dict = field(default_factory=dict)  # the agent's view
    tracked: dict = field(default_factory=dict)  # the server's view
    counter: dict = field(default_factory=ZERO.copy)
    held: dict = field(default_factory=dict)  # the right figure when the freeze began
    skipped: list = field(default_factory=list)  # (job id, delta) since the freeze began
    last_write: tuple | None = None
    last_freed: tuple | None = None

    @property
    def frozen(self):
        return self.status in ("RECONCILING", "UNAVAIL")


class Simulation:
    def __init__(self, seed, bug, timing, options):
        self.bug, self.timing, self.opt = bug, timing, options
        # Separate generators, so that a bug or a flaw does not disturb the workload.
        self.rng, self.luck, self.net = (random.Random(f"{seed}/{n}") for n in range(3))
        self.now, self.serial, self.ids = 0.0, itertools.count(), itertools.count(1001)
        self.agenda, self.log, self.mistakes, self.drift = [], [], [], []
        self.workers = [
            Worker(f"node{n + 1}", {"cpu": 48, "mem": 128 * GIB, "gpu": 0 if n % 2 else 4})
            for n in range(options["workers"])
        ]
        self.skew = {w.name: self.net.uniform(-1, 1) for w in self.workers}
        self.delivered = {}
        self.last_placed = None

    def after(self, delay, action, *args):
        heapq.heappush(self.agenda, (self.now + delay, next(self.serial), action, args))

    def every(self, period, action, *args):
        def fire():
            action(*args)
            self.after(period * self.rng.uniform(0.98, 1.02), fire)

        if period:
            self.after(self.rng.uniform(0, period), fire)

    def emit(self, source, kind, w=None, **fields):
        skew = delay = 0.0
        match self.timing, source:
            case "slow_agents", "agent":
                delay = self.net.uniform(0.1, 4)
            case "slow_reports", "metrics":
                delay = self.net.uniform(0.5, 5)
            case "batched_server", "server":
                delay = -self.now % 4
            case "skewed_agents", "agent":
                skew = 4 * self.skew[w.name]
            case "wandering_agents", "agent":
                skew = 3 * self.skew[w.name] * (self.now % 240) / 240
            case "skew_and_jitter", _:
                skew = 2 * self.skew[w.name] if source == "agent" else 0.0
                delay = min(3, self.net.expovariate(1))
        name = {"worker": w.name} if w else {}
        event = {"type": kind, "at": round(EPOCH + self.now + skew, 6), **name, **fields}
        # A stream is one connection, so its events never overtake each other.
        stream = (source, w.name if source == "agent" else None)
        self.delivered[stream] = max(self.now + delay, self.delivered.get(stream, 0))
        self.log.append((self.delivered[stream], len(self.log), event))
        return event

    def charge(self, job):
        samples = job.samples if self.opt["basis"] == "charged" else {}
        return {r: max(job.reserved.get(r, 0), samples.get(r, 0)) for r in RESOURCES}

    def holds(self, w):
        return w.frozen and self.opt["basis"] == "charged"

    def twin(self, w):
        """The bug-free figure, which shares no arithmetic with the counter's deltas."""
        return w.held if self.holds(w) else plus(*map(self.charge, w.tracked.values()))

    def fires(self, bug, chance=1.0):
        return self.bug == bug and self.luck.random() < chance

    def blame(self, w, jobs):
        at = round(EPOCH + self.now, 6)
        self.mistakes.append({"bug": self.bug, "worker": w.name, "at": at, "jobs": sorted({*jobs})})

    def book(self, w, job, step):
        """Move the counter for one job, after the job table has changed."""
        gone = step in ("finish", "fail", "kill", "lose")
        target = ZERO if gone else self.charge(job)
        right = delta = minus(target, job.booked)
        named = [job.id]
        if self.holds(w):
            w.skipped.append((job.id, right))
            job.booked = target
            return
        if step == "fail" and self.fires("failure_leaks", 0.6):
            delta = ZERO
        elif step == "kill" and self.fires("double_release", 0.6):
            delta = plus(right, right)
        elif gone and job.placed != job.reserved and self.fires("stale_release"):
            delta = minus(ZERO, job.placed)
        elif step == "lose" and self.fires("lost_not_released"):
            delta = ZERO
        elif step == "sample" and self.fires("peak_sticks"):
            target = {r: max(target[r], job.booked[r]) for r in RESOURCES}
            delta = minus(target, job.booked)
        elif gone and self.fires("wrong_worker", 0.08):
            other = self.last_placed
            if other not in (None, w) and not self.holds(other):
                other.counter, delta = plus(other.counter, right), ZERO
                self.blame(other, named)
        elif gone and self.fires("decimal_release"):
            delta = {**right, "mem": -(job.booked["mem"] * 10**6 // MIB)}
        elif gone and w.last_freed and self.fires("recycled_record", 0.1):
            owner, delta = w.last_freed
            named.append(owner)
        elif step == "start" and job.kind == "service" and self.fires("sidecar_leaks"):
            delta = plus(right, {"mem": 128 * MIB})
        if gone or step == "start":
            if w.last_write and self.now - w.last_write[0] < 0.5 and self.fires("lost_update", 0.5):
                _, first, written = w.last_write
                delta = minus(right, written)
                named.append(first)
            w.last_write = (self.now, job.id, delta)
        if gone:
            w.last_freed = (job.id, right)
        if delta != right:
            self.blame(w, named)
        w.counter, job.booked = plus(w.counter, delta), target

    def resum(self, w):
        for job in w.tracked.values():
            job.booked = self.charge(job)
        w.counter, w.last_write = plus(*(job.booked for job in w.tracked.values())), None

    def set_status(self, w, status):
        was_held, w.held = self.holds(w), self.twin(w)
        w.status = status
        self.emit("server", "worker_status", w, status=status)
        if was_held and not w.frozen:
            if not self.fires("thaw_without_resum"):
                self.resum(w)
            elif nonzero(plus(*(delta for _, delta in w.skipped))):
                self.blame(w, [job for job, delta in w.skipped if nonzero(delta)])
            w.skipped = []

    def fits(self, w, extra):
        # Placement reads the job table, so a wrong counter does not change the workload.
        wanted = plus(extra, *(job.reserved for job in w.tracked.values()))
        return all(wanted[r] <= w.capacity[r] for r in RESOURCES)

    def draw(self):
        kind = self.rng.choices(list(KINDS), MIXES[self.opt["mix"]])[0]
        cpu, mem, gpu = map(self.rng.choice, KINDS[kind][1:])
        return kind, nonzero({"cpu": cpu, "mem": mem * MIB, "gpu": gpu})

    def arrive(self, w, gap):
        kind, size = self.draw()
        # Tasks often come as arrays of identical jobs, placed in quick succession.
        for n in range(self.rng.choice((1, 1, 1, 2, 4)) if kind == "task" else 1):
            self.after(n * self.rng.uniform(0.05, 0.9), self.start, w, kind, size)
        self.after(self.rng.expovariate(1 / gap), self.arrive, w, gap)

    def launch(self, w, kind, size, name=None):
        name = name or f"{kind}-{next(self.ids)}"
        job = Job(name, kind, size, size, self.now, self.rng.uniform(0.4, 1.25))
        w.running[name] = job
        length = self.rng.uniform(*KINDS[kind][0])
        self.after(length, self.end, w, job)
        if kind != "task" and self.rng.random() < 0.35:
            self.after(length * self.rng.uniform(0.1, 0.7), self.resize, w, job)
        return job

    def start(self, w, kind, size, name=None):
        if w.status == "OK" and self.fits(w, size):
            job = self.launch(w, kind, size, name)
            w.tracked[job.id], self.last_placed = job, w
            self.emit("server", "job_started", w, job=job.id, reserved=dict(size), account=kind)
            self.book(w, job, "start")

    def resize(self, w, job):
        factor = self.rng.choice((0.5, 1.5, 2))
        size = {r: n if r == "gpu" else max(1, int(n * factor)) for r, n in job.reserved.items()}
        if job.id in w.tracked and w.status != "UNAVAIL" and self.fits(w, minus(size, job.placed)):
            job.reserved = size
            self.emit("server", "job_resized", w, job=job.id, reserved=dict(size))
            self.book(w, job, "resize")

    def end(self, w, job):
        del w.running[job.id]
        how = self.rng.choices(("finish", "fail", "kill", "vanish"), (78, 10, 9, 3))[0]
        if how == "vanish" or w.status == "UNAVAIL":
            return  # the agent says nothing, so only its next job list shows the end
        self.emit("agent", "job_finished", w, job=job.id)
        if w.tracked.pop(job.id, None):
            self.book(w, job, how)
        if how == "fail" and self.rng.random() < 0.5:  # a retry keeps its id
            host = self.rng.choice(self.workers)
            self.after(self.rng.uniform(8, 30), self.start, host, job.kind, job.placed, job.id)

    def sample(self, w):
        if w.status == "UNAVAIL" or not w.running:
            return
        usage = {"cpu": {}, "mem": {}}
        for job in w.running.values():
            share = job.appetite * min(1, 0.3 + (self.now - job.started) / 30)
            cpu, mem = (job.reserved[r] * share * self.rng.uniform(0.85, 1.15) for r in usage)
            usage["cpu"][job.id], usage["mem"][job.id] = round(cpu), int(mem) // 4096 * 4096
        self.emit("agent", "rusage", w, usage=usage)
        for job in w.running.values():
            if job.id in w.tracked and not w.frozen:
                job.samples = {r: usage[r][job.id] for r in usage}
                self.book(w, job, "sample")

    def resync(self, w):
        if w.status == "UNAVAIL":
            return
        jobs = [{"job": job.id, "reserved": dict(job.reserved)} for job in w.running.values()]
        self.emit("agent", "resync", w, complete=True, jobs=jobs)
        for name in [name for name in w.tracked if name not in w.running]:
            self.book(w, w.tracked.pop(name), "lose")
        for name in [name for name in w.running if name not in w.tracked]:
            w.tracked[name] = w.running[name]
            self.book(w, w.tracked[name], "adopt")

    def outage(self, w):
        """An agent restarts, or is cut off for a while first, and then registers again."""
        away = self.rng.choice((0, self.rng.uniform(15, 70)))
        if away:
            self.set_status(w, "UNAVAIL")
        kind, size = self.draw()
        if self.rng.random() < 0.4 and self.fits(w, size):
            self.launch(w, kind, size)  # revived from the agent's checkpoint, unknown to the server
        listed = away + self.rng.uniform(1, 15)
        back = listed + self.rng.uniform(0.2, 8)
        self.after(away, self.set_status, w, "RECONCILING")
        self.after(listed, self.resync, w)
        self.after(back, self.set_status, w, "OK")
        self.after(back + self.rng.uniform(200, 900), self.outage, w)

    def report(self, w):
        figures = {"in_use": dict(w.counter), "basis": self.opt["basis"]}
        event = self.emit("metrics", "pool_reported", w, **figures)
        if off := nonzero(minus(w.counter, self.twin(w))):
            self.drift.append({"worker": w.name, "at": event["at"], "off": off})

    def round(self, numbers):
        self.emit("server", "round", round=next(numbers))
        for w in self.workers:
            if self.opt["resum_at_rounds"] and not self.holds(w):
                self.resum(w)

    def run(self):
        for w, gap in zip(self.workers, itertools.cycle(ARRIVAL_GAPS[self.opt["load"]])):
            self.emit("server", "worker_declared", w, capacity=dict(w.capacity))
            self.set_status(w, "OK")
            self.after(self.rng.uniform(1, gap), self.arrive, w, gap)
            self.every(self.opt["report_every"], self.report, w)
            self.every(self.opt["sample_every"], self.sample, w)
            self.every(self.opt["resync_every"], self.resync, w)
            if self.opt["outages"]:
                self.after(self.rng.uniform(60, 1100), self.outage, w)
        self.every(self.opt["round_every"], self.round, itertools.count(1))
        while self.agenda and self.agenda[0][0] <= 60 * self.opt["minutes"]:
            self.now, _, action, args = heapq.heappop(self.agenda)
            action(*args)
        events = [event for _, _, event in sorted(self.log)]
        return events, {"mistakes": self.mistakes, "drift": self.drift}


def simulate(seed, bug=None, timing=None, **options):
    """Return the events in log order, and the truth. A drift's `off` is reported minus right."""
    if bug not in (None, *BUGS) or timing not in (None, *TIMINGS):
        raise ValueError(f"unknown bug or timing: {bug!r}, {timing!r}")
    if unknown := options.keys() - OPTIONS.keys():
        raise TypeError(f"unknown options: {sorted(unknown)}")
    defaults = {name: values[0] for name, values in OPTIONS.items()}
    return Simulation(seed, bug, timing, defaults | options).run()
