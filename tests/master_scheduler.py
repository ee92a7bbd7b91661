"""A seeded LSF-like master that counts each host's resources in use by deltas.

The master keeps a job table and, per host, a charged and a reserved counter. While a host is
out, deltas still reach the counters but the charged figure shown is the one at the freeze.
A bug-free twin of each counter runs alongside. Placement reads the job table, never a counter,
so bugs change only reported figures. Times are epoch seconds, and a mistake's `at` is true
time: one made during a freeze shows in charged reports only at the thaw.
"""

import heapq
import itertools
import random
from types import SimpleNamespace

BUGS = {
    "requeue_double_release": "A requeued job's exit notice sometimes releases it again.",
    "release_on_new_host": "A migrating job's release is booked on the host it moves to.",
    "sister_host_leak": "A parallel job's end releases only its first host.",
    "array_template_release": "A resized array task gives back its array's request.",
    "overage_leak": "A job killed by a signal gives back its reservation, not its larger charge.",
    "resize_ignores_usage": "A resize moves the charge as if there were no sample.",
    "falling_sample_dropped": "A tick's negative cpu delta is discarded as a counter wrap.",
    "lost_job_kept": "A job missing from a resync leaves the table but not the counters.",
    "adopted_twice": "A job adopted at a resync is charged again at its delayed start ack.",
    "backfill_decimal_mem": "A backfilled job's memory is booked in MB and released in MiB.",
}
TIMINGS = {
    "slow_event_log": "Events reach the log up to 4 s late, in order per host; reports are prompt.",
    "slow_reports": "Reports are dated when read but reach the log 0.5 to 5 s late.",
    "stamped_on_send": "Reports are dated and logged 0.2 to 3 s after their figures were read.",
    "batched_flush": "Each host's events are flushed every 4 s, and reports every 1.5 s.",
    "host_clocks": "Ticks, finishes and resyncs are dated by host clocks that are up to 4 s off.",
    "skew_and_lag": "Reports are late and dated up to 3 s off, and events are batched.",
}
OPTIONS = {
    "workers": [3, 1, 2, 4],
    "minutes": [10, 5, 15],
    "jobs": ["mixed", "arrays"],
    "reports": ["round", "change"],  # at each round, or also after each change
    "basis": ["charged", "both"],  # "both" adds a reserved report after each charged one
    "recount": ["never", "reconnect"],  # whether counters are re-summed when a host returns
    "round_seconds": [10, 5, 30],
}
EPOCH_MS = 1_747_040_400_000  # 2025-05-12T09:00:00Z
MIB = 1 << 20
RES = ("cpu", "mem", "gpu")
BASES = ("charged", "reserved")
CAPACITY = {"cpu": 48, "mem": 196608 * MIB, "gpu": 4}


def _seconds(ms):
    return (EPOCH_MS + ms) / 1000


def _minus(a, b):
    return {r: a.get(r, 0) - b.get(r, 0) for r in RES}


def _worth(run):
    """What a run counts for on each basis."""
    return {
        "charged": {r: max(run.reserved.get(r, 0), run.sample.get(r, 0)) for r in RES},
        "reserved": dict(run.reserved),
    }


def _delta(before, after):
    return {b: _minus(after.get(b, {}), before.get(b, {})) for b in BASES}


def _times(delta, n):
    return {b: {r: n * v for r, v in delta[b].items()} for b in BASES}


class _Master:
    def __init__(self, seed, bug, opt):
        self.rng, self.luck = random.Random(f"world {seed}"), random.Random(f"bug {seed}")
        self.bug, self.opt, self.now = bug, opt, 0
        self.agenda, self.order, self.ids = [], itertools.count(), itertools.count(4100)
        self.queue, self.log, self.mistakes, self.dirty = [], [], [], {}
        self.hosts = [
            SimpleNamespace(
                name=f"hx{i + 1:02}",
                status="OK",
                runs={},
                shown=None,
                count=_delta({}, {}),
                twin=_delta({}, {}),
            )
            for i in range(opt.workers)
        ]

    def after(self, low, high, action, *args):
        due = self.now + int(self.rng.uniform(low, high) * 1000)
        heapq.heappush(self.agenda, (due, next(self.order), action, args))

    def emit(self, kind, host=None, off=None, **fields):
        self.now += 1  # every event has its own millisecond
        where = {"worker": host.name} if host else {}
        self.log.append((self.now, {"type": kind, "at": None, **where, **fields}, off))

    def bites(self, bug, chance=1.0):
        return self.bug == bug and self.luck.random() < chance

    def book(self, host, right, job, actual=None):
        """Add `right` to the twin, and `actual` (if a bug gave one) to the real counters."""
        actual = actual or right
        for b, r in itertools.product(BASES, RES):
            host.twin[b][r] += right[b][r]
            host.count[b][r] += actual[b][r]
        if actual != right:
            self.mistakes.append(
                {"bug": self.bug, "worker": host.name, "at": _seconds(self.now), "jobs": [job]}
            )
        if any(any(right[b].values()) for b in BASES):
            self.dirty[host.name] = host

    def report(self, host):
        self.dirty.pop(host.name, None)
        for b in BASES if self.opt.basis == "both" else BASES[:1]:
            said, right = (
                host.shown if host.shown and b == "charged" else (host.count[b], host.twin[b])
            )
            off = {r: v for r, v in _minus(said, right).items() if v}
            extra = {"basis": b} if self.opt.basis == "both" else {}
            self.emit("pool_reported", host, off, in_use=dict(said), **extra)

    # Jobs.
    def request(self):
        ask = {
            "cpu": self.rng.choice([1, 2, 2, 4, 6, 8]),
            "mem": self.rng.randint(4, 64) * 256 * MIB,
        }
        return {**ask, "gpu": 1} if self.rng.random() < 0.15 else ask

    def job(self, name, ask, array=False, width=1):
        return SimpleNamespace(id=name, ask=ask, array=array, width=width, hosts=[], attempt=0)

    def submit(self):
        rng, number, ask = self.rng, next(self.ids), self.request()
        if len(self.queue) < 12:
            if rng.random() < (0.7 if self.opt.jobs == "arrays" else 0.15):
                self.queue += [
                    self.job(f"{number}[{i + 1}]", ask, True) for i in range(rng.randint(2, 7))
                ]
            else:
                wide = rng.random() < 0.3 and len(self.hosts) > 1
                self.queue.append(self.job(str(number), ask, width=2 if wide else 1))
        self.after(3 / len(self.hosts), 45 / len(self.hosts), self.submit)

    def fits(self, host, ask):
        return host.status == "OK" and all(
            sum(x.reserved.get(r, 0) for x in host.runs.values()) + v <= CAPACITY[r]
            for r, v in ask.items()
        )

    def track(self, host, job, started):
        host.runs[job.id] = run = SimpleNamespace(
            job=job,
            reserved=dict(job.ask),
            sample={},
            started=started,
            dead=False,
            hunger=self.rng.uniform(0.5, 1.4),
        )
        job.hosts.append(host)
        return _delta({}, _worth(run))

    def start(self, job, hosts, backfill=False):
        for host in hosts:
            self.emit("job_started", host, job=job.id, reserved=dict(job.ask))
            right, actual = self.track(host, job, self.now), None
            if backfill and self.bites("backfill_decimal_mem"):
                actual = {b: {**right[b], "mem": job.ask["mem"] // MIB * 10**6} for b in BASES}
            self.book(host, right, job.id, actual)
        self.plan(job)

    def plan(self, job):
        job.attempt += 1
        self.after(4, 150, self.end, job, job.attempt)
        for _ in range(self.rng.choice([0, 0, 1, 2])):
            self.after(8, 70, self.resize, job, job.attempt)

    def resize(self, job, attempt):
        if attempt != job.attempt or not job.hosts:
            return
        host, ask = self.rng.choice(job.hosts), self.request()
        run = host.runs[job.id]
        if self.fits(host, _minus(ask, run.reserved)):
            before, run.reserved = _worth(run), ask
            self.emit("job_resized", host, job=job.id, reserved=dict(ask))
            right = _delta(before, _worth(run))
            wrong = dict.fromkeys(BASES, right["reserved"])
            self.book(host, right, job.id, wrong if self.bites("resize_ignores_usage") else None)

    def end(self, job, attempt):
        if attempt != job.attempt:
            return
        fate = self.rng.choices(["done", "killed", "requeue", "migrate"], [60, 16, 14, 10])[0]
        hosts, job.hosts = job.hosts, []
        others = [h for h in self.hosts if h not in hosts and self.fits(h, job.ask)]
        target = (
            self.rng.choice(others) if fate == "migrate" and others and job.width == 1 else None
        )
        again = fate in ("requeue", "migrate") and all(h.status != "UNAVAIL" for h in hosts)
        for index, host in enumerate(hosts):
            run = host.runs[job.id]
            if host.status == "UNAVAIL" and fate != "killed":
                run.dead = True  # the master learns of it from the next resync
                continue
            del host.runs[job.id]
            self.emit("job_finished", host, job=job.id)
            right, actual = _delta(_worth(run), {}), None
            if again and target and self.bites("release_on_new_host"):
                actual = _times(right, 0)
                self.book(target, actual, job.id, right)
            elif again and self.bites("requeue_double_release", 0.6):
                actual = _times(right, 2)
            elif index and self.bites("sister_host_leak"):
                actual = _times(right, 0)
            elif fate == "killed" and self.bites("overage_leak"):
                actual = dict.fromkeys(BASES, right["reserved"])
            elif job.array and self.bites("array_template_release"):
                actual = _delta(_worth(SimpleNamespace(reserved=job.ask, sample=run.sample)), {})
            self.book(host, right, job.id, actual)
        if again and target:
            self.start(job, [target])
        elif again:
            self.after(12, 30, self.queue.append, job)

    # Hosts.
    def tick(self, host):
        live = [x for x in host.runs.values() if not x.dead]
        if live and host.status != "UNAVAIL":
            usage = {
                r: {
                    x.job.id: round(x.job.ask[r] * x.hunger * self.rng.uniform(0.75, 1.15))
                    for x in live
                }
                for r in ("cpu", "mem")
            }
            self.emit("rusage", host, usage=usage)
            for run in [] if host.shown else live:
                before = _worth(run)
                run.sample = {r: usage[r][run.job.id] for r in usage}
                right, actual = _delta(before, _worth(run)), None
                if right["charged"]["cpu"] < 0 and self.bites("falling_sample_dropped"):
                    actual = {**right, "charged": {**right["charged"], "cpu": 0}}
                self.book(host, right, run.job.id, actual)
        self.after(13, 17, self.tick, host)

    def set_status(self, host, status):
        self.emit("worker_status", host, status=status)
        host.status, self.dirty[host.name] = status, host
        if status in ("UNAVAIL", "RECONCILING"):
            host.shown = host.shown or (dict(host.count["charged"]), dict(host.twin["charged"]))
        else:
            host.shown = None

    def outage(self, host):
        orphan = self.job(str(next(self.ids)), self.request())  # dispatched, but its ack is cut off
        orphans = (
            [(orphan, self.now)] if self.fits(host, orphan.ask) and self.rng.random() < 0.6 else []
        )
        self.set_status(host, "UNAVAIL")
        self.after(15, 50, self.reconnect, host, orphans)

    def reconnect(self, host, orphans):
        self.set_status(host, "RECONCILING")
        if self.opt.recount == "reconnect":
            host.count = {
                b: {r: sum(_worth(x)[b].get(r, 0) for x in host.runs.values()) for r in RES}
                for b in BASES
            }
        self.after(1, 4, self.resync, host, orphans)
        self.after(5, 9, self.set_status, host, "OK")
        self.after(120, 360, self.outage, host)

    def resync(self, host, orphans=()):
        lost = [host.runs.pop(j) for j, x in list(host.runs.items()) if x.dead]
        adopted = [(job, self.track(host, job, started)) for job, started in orphans]
        self.emit(
            "resync",
            host,
            complete=True,
            jobs=[
                {"job": j, "reserved": dict(x.reserved), "started_at": x.started}
                for j, x in host.runs.items()
            ],
        )
        for run in lost:
            right = _delta(_worth(run), {})
            self.book(
                host, right, run.job.id, _times(right, 0) if self.bites("lost_job_kept") else None
            )
        for job, right in adopted:
            self.book(
                host, right, job.id, _times(right, 2) if self.bites("adopted_twice") else None
            )
            self.plan(job)

    def heartbeat(self, host):
        if host.status == "OK":
            self.set_status(host, "OK")
            self.resync(host)
        self.after(100, 140, self.heartbeat, host)

    def cycle(self, number):
        blocked = False
        for job in list(self.queue):
            free = [h for h in self.hosts if self.fits(h, job.ask)]
            if len(free) < job.width:
                blocked = True
                continue
            self.queue.remove(job)
            self.start(job, self.rng.sample(free, job.width), backfill=blocked)
        self.emit("round", round=number)
        for host in self.hosts:
            self.report(host)
        self.after(self.opt.round_seconds, self.opt.round_seconds + 0.3, self.cycle, number + 1)

    def run(self):
        for host in self.hosts:
            self.emit("worker_declared", host, capacity=dict(CAPACITY))
            self.set_status(host, "OK")
            self.after(2, 15, self.tick, host)
            self.after(60, 120, self.heartbeat, host)
            self.after(60, 220, self.outage, host)
        self.after(0, 1, self.submit)
        self.after(6, 7, self.cycle, 1)
        while self.agenda[0][0] < self.opt.minutes * 60_000:
            due, _, action, args = heapq.heappop(self.agenda)
            self.now = max(self.now, due)
            action(*args)
            for host in list(self.dirty.values()) if self.opt.reports == "change" else []:
                self.report(host)


def _deliver(master, seed, timing):
    """Date the events and put them in log order. Each host's two channels are each FIFO."""
    rng, names = random.Random(f"timing {seed}"), [h.name for h in master.hosts]
    clock = {
        n: rng.choice([-1, 1]) * rng.randint(500, 4000) * (timing == "host_clocks") for n in names
    }
    phase = {n: rng.randrange(4000) for n in names}
    reporter = rng.choice([-1, 1]) * rng.randint(500, 3000) * (timing == "skew_and_lag")
    last, rows = {}, []
    for true, event, off in master.log:
        kind, name = event["type"], event.get("worker")
        report, lag, date = kind == "pool_reported", 0, true
        if report:
            low, high = {
                "slow_reports": (500, 5000),
                "stamped_on_send": (200, 3000),
                "skew_and_lag": (0, 2000),
            }.get(timing, (0, 0))
            lag = -true % 1500 if timing == "batched_flush" else rng.randint(low, high)
            date += reporter
        elif name and timing == "slow_event_log":
            lag = rng.randint(0, 4000)
        elif name and timing in ("batched_flush", "skew_and_lag"):
            lag = (phase[name] - true) % 4000
        if kind in ("rusage", "job_finished", "resync"):
            date += clock[name]
        restamp = report and timing == "stamped_on_send"
        arrival = last[name, report] = max(true + lag, last.get((name, report), 0) + restamp)
        event["at"] = _seconds(arrival if restamp else date)
        for listed in event.get("jobs", []):
            listed["started_at"] = _seconds(listed["started_at"] + clock[name])
        rows.append((arrival, true, event, off))
    return [row[2:] for row in sorted(rows, key=lambda row: row[:2])]


def simulate(seed, bug=None, timing=None, **options):
    """Return (events in log order, {"mistakes": [...], "drift": [...]})."""
    if (
        bug not in (None, *BUGS)
        or timing not in (None, *TIMINGS)
        or options.keys() - OPTIONS.keys()
    ):
        raise ValueError(f"unknown bug, timing or option: {bug!r}, {timing!r}, {sorted(options)}")
    master = _Master(
        seed, bug, SimpleNamespace(**{k: options.get(k, v[0]) for k, v in OPTIONS.items()})
    )
    master.run()
    rows = _deliver(master, seed, timing)
    drift = [{"worker": e["worker"], "at": e["at"], "off": off} for e, off in rows if off]
    return [e for e, _ in rows], {"mistakes": master.mistakes, "drift": drift}
