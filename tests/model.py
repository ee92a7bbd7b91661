"""The contract's rules, written naively and apart from the product, over JSON-like events.

It keeps no totals and forgets nothing to save memory. Times are microseconds.
"""

HOUR = 3600 * 10**6
SKEW = 10 * 10**6
BEFORE_ALL = float("-inf")
LABELS = ("account", "user", "partition", "devices")


def add_up(parts):
    parts = list(parts)
    sums = {name: sum(part.get(name, 0) for part in parts) for part in parts for name in part}
    return {name: amount for name, amount in sums.items() if amount}


def charge(job):
    names = {*job["reserved"], *job["samples"]}
    return {n: max(job["reserved"].get(n, 0), job["samples"].get(n, 0)) for n in names}


def too_early(e, job):
    return e["at"] < job["start"] - (0 if job["rerun"] else SKEW)


class Worker:
    def __init__(self):
        self.status = "OK"
        self.capacity = {}
        self.jobs = {}
        self.ends = {}
        self.losses = {}
        self.times = []
        self.accepted = {}
        self.held = None

    def in_use(self):
        return add_up(map(charge, self.jobs.values())) if self.held is None else self.held

    def latest(self, times, job):
        live = [at for at in times.get(job, []) if max(self.times) - at <= HOUR]
        return max(live, default=BEFORE_ALL)

    def lose(self, jobs, at):
        for id_ in jobs:
            del self.jobs[id_]
            self.losses.setdefault(id_, []).append(at)

    def is_newest(self, e):
        return e["at"] >= self.accepted.get(e["type"], BEFORE_ALL)

    def worker_declared(self, e):
        if self.is_newest(e):
            self.accepted[e["type"]] = e["at"]
            self.capacity = e["capacity"]

    def worker_status(self, e):
        if self.is_newest(e):
            self.accepted[e["type"]] = e["at"]
            self.status = e["status"]
            self.held = self.in_use() if self.status in ("RECONCILING", "UNAVAIL") else None
            if self.status == "REMOVED":
                self.lose(list(self.jobs), e["at"])

    def job_started(self, e):
        end, loss = (self.latest(times, e["job"]) for times in (self.ends, self.losses))
        job = self.jobs.get(e["job"])
        if e["at"] > max(end, job["start"] if job else loss):
            rerun = max(end, loss, job["start"] if job else BEFORE_ALL) > BEFORE_ALL
            started = {"start": e["at"], "change": e["at"], "samples": {}, "rerun": rerun}
            self.jobs[e["job"]] = {**e, **started}

    def job_finished(self, e):
        job = self.jobs.get(e["job"])
        if not job or not too_early(e, job):
            self.jobs.pop(e["job"], None)
            self.ends.setdefault(e["job"], []).append(max(e["at"], job["start"] if job else 0))

    def job_resized(self, e):
        job = self.jobs.get(e["job"])
        if job and e["at"] >= job["change"]:
            job["samples"] = {
                name: sample
                for name, sample in job["samples"].items()
                if job["reserved"].get(name, 0) == 0 or e["reserved"].get(name, 0) > 0
            }
            job.update(reserved=e["reserved"], change=e["at"])
            if e["devices"] is not None:
                job["devices"] = e["devices"]

    def rusage(self, e):
        for name, samples in e["usage"].items():
            for id_, sample in samples.items():
                job = self.jobs.get(id_)
                if self.held is None and job and 0 <= sample < 2**53 and not too_early(e, job):
                    job["samples"][name] = sample

    def resync(self, e):
        if not self.is_newest(e):
            return
        for listed in e["jobs"]:
            start = BEFORE_ALL if listed["started_at"] is None else listed["started_at"]
            start = BEFORE_ALL if start > e["at"] + SKEW else start
            job, end = self.jobs.get(listed["job"]), self.latest(self.ends, listed["job"])
            if job and job["change"] <= e["at"]:
                job.update({label: listed[label] for label in LABELS if listed[label] is not None})
                job.update(reserved=listed["reserved"], change=e["at"])
                job["rerun"] |= BEFORE_ALL < job["start"] < start
                job["start"] = max(job["start"], start)
            elif not job and (end == BEFORE_ALL or start > end):
                adopted = {
                    "start": start,
                    "change": e["at"],
                    "samples": {},
                    "rerun": end > BEFORE_ALL,
                }
                self.jobs[listed["job"]] = {**listed, **adopted}
        if e["complete"]:
            self.accepted["resync"] = e["at"]
            listed = {job["job"] for job in e["jobs"]}
            older = [id_ for id_, job in self.jobs.items() if job["change"] < e["at"]]
            self.lose([id_ for id_ in older if id_ not in listed], e["at"])

    def pool_reported(self, e):
        pass

    def is_listed(self):
        return bool(self.jobs) or self.status != "REMOVED"


class Model:
    def __init__(self):
        self.workers = {}
        self.markers = []

    def apply(self, e):
        if "worker" in e:
            worker = self.workers.setdefault(e["worker"], Worker())
            worker.times.append(e["at"])
            getattr(worker, e["type"])(e)
        elif e["type"] == "round" and e not in self.markers:
            self.markers.append(e)
            self.workers = {
                name: worker
                for name, worker in self.workers.items()
                if worker.is_listed() or e["at"] - max(worker.times) <= HOUR
            }

    def pools(self):
        return [
            {
                "worker": name,
                "status": worker.status,
                "frozen": worker.held is not None,
                "in_use": worker.in_use(),
                "reserved": add_up(job["reserved"] for job in worker.jobs.values()),
                "capacity": {} if worker.status == "REMOVED" else worker.capacity,
                "jobs": len(worker.jobs),
            }
            for name, worker in sorted(self.workers.items())
            if worker.is_listed()
        ]

    def jobs(self):
        return [
            {
                "worker": name,
                "job": id_,
                "account": job["account"],
                "devices": job["devices"] or {},
                "reserved": job["reserved"],
                "usage": job["samples"],
            }
            for name, worker in sorted(self.workers.items())
            for id_, job in sorted(worker.jobs.items())
        ]
