"""The contract's rules, written naively and apart from the product, over JSON-like events.

It keeps no totals and forgets nothing to save memory. Times are microseconds.
"""

HOUR = 3600 * 10**6
BEFORE_ALL = float("-inf")
LABELS = ("account", "user", "partition", "devices")


def add_up(parts):
    parts = list(parts)
    sums = {name: sum(part.get(name, 0) for part in parts) for part in parts for name in part}
    return {name: amount for name, amount in sums.items() if amount}


def charge(job):
    names = {*job["reserved"], *job["samples"]}
    return {n: max(job["reserved"].get(n, 0), job["samples"].get(n, 0)) for n in names}


class Worker:
    def __init__(self):
        self.status = "OK"
        self.capacity = {}
        self.jobs = {}
        self.ends = {}
        self.times = []
        self.accepted = {}
        self.held = None

    def in_use(self):
        return add_up(map(charge, self.jobs.values())) if self.held is None else self.held

    def end_of(self, job):
        live = [end for end in self.ends.get(job, []) if max(self.times) - end <= HOUR]
        return max(live, default=None)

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
                self.jobs = {}

    def job_started(self, e):
        end, job = self.end_of(e["job"]), self.jobs.get(e["job"])
        if (end is None or e["at"] > end) and (job is None or job["start"] < e["at"]):
            self.jobs[e["job"]] = {**e, "start": e["at"], "change": e["at"], "samples": {}}

    def job_finished(self, e):
        if e["job"] not in self.jobs or self.jobs[e["job"]]["start"] <= e["at"]:
            self.jobs.pop(e["job"], None)
            self.ends.setdefault(e["job"], []).append(e["at"])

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
                if self.held is None and job and 0 <= sample < 2**53 and e["at"] >= job["start"]:
                    job["samples"][name] = sample

    def resync(self, e):
        if not self.is_newest(e):
            return
        for listed in e["jobs"]:
            start = BEFORE_ALL if listed["started_at"] is None else listed["started_at"]
            job, end = self.jobs.get(listed["job"]), self.end_of(listed["job"])
            if job and job["change"] <= e["at"]:
                job.update({label: listed[label] for label in LABELS if listed[label] is not None})
                job.update(reserved=listed["reserved"], change=e["at"])
                job["start"] = max(job["start"], start)
            elif not job and (end is None or start > end):
                adopted = {"start": start, "change": e["at"], "samples": {}}
                self.jobs[listed["job"]] = {**listed, **adopted}
        if e["complete"]:
            self.accepted["resync"] = e["at"]
            listed = {job["job"] for job in e["jobs"]}
            self.jobs = {
                id_: job
                for id_, job in self.jobs.items()
                if id_ in listed or job["change"] >= e["at"]
            }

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


def episodes(events):
    """The contract's episodes and the count of other runs, from every figure there ever was."""
    model, series, accepted = Model(), {}, {}
    found, unconfirmed = [], 0

    def close(key, state, resolved_at):
        nonlocal unconfirmed
        run = state["run"]
        if len(run) > 1 and any(outside for _, _, outside in run):
            peak = max((difference for _, difference, _ in run), key=abs)
            found.append((*key, run[0][0], run[-1][0], resolved_at, peak))
        elif run:
            unconfirmed += 1
        state["run"] = []

    def figure(name, resource, basis):
        worker = model.workers[name]
        reserved = (job["reserved"] for job in worker.jobs.values())
        return (worker.in_use() if basis == "charged" else add_up(reserved)).get(resource, 0)

    for e in events:
        model.apply(e)
        name = e.get("worker")
        for forgotten in series.keys() - model.workers.keys() if name is None else ():
            for key, state in series.pop(forgotten).items():
                close(key, state, None)
            accepted = {key: at for key, at in accepted.items() if key[0] != forgotten}
        for key, state in series.get(name, {}).items():
            state["figures"].append(figure(*key))
        if e["type"] != "pool_reported" or e["at"] <= accepted.get((name, e["basis"]), BEFORE_ALL):
            continue
        accepted[name, e["basis"]] = e["at"]
        for resource, reported in e["in_use"].items():
            key = name, resource, e["basis"]
            state = series.setdefault(name, {}).setdefault(key, {"figures": [], "run": []})
            covered, difference = state["figures"], reported - figure(*key)
            if state["run"] and state["run"][0][1] * difference <= 0:
                close(key, state, e["at"])
            if difference:
                outside = bool(covered) and not min(covered) <= reported <= max(covered)
                state["run"].append((e["at"], difference, outside))
            state["figures"] = [figure(*key)]
    for of_worker in series.values():
        for key, state in of_worker.items():
            close(key, state, None)
    return sorted(found, key=lambda episode: episode[:4]), unconfirmed
