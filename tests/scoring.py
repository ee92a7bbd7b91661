"""Scoring an audit against what a scheduler is known to have done.

A scheduler's truth has `drift`, the reports that differed from a correct twin's, and its mistakes.
"""

from collections import Counter, defaultdict
from functools import partial
from random import Random

from msgspec.structs import replace

from resledger.projections import audit_events
from resledger.projections.fold.arithmetic import minus
from resledger.schemas import JobFinished, JobStarted, PoolReported, Rusage, from_json, micros
from resledger.schemas.times import SECOND, as_datetime
from resledger.streams.simulation.cluster import STEP, Workload, simulate
from resledger.streams.simulation.faulty_scheduler import FAULTS, DeltaScheduler

import agent_scheduler
import lease_scheduler
import master_scheduler
import queue_scheduler
import threaded_scheduler

FLAWS = "report_lag", "tick_lag", "event_lag", "skew"


def harmful(audit):
    return [one for one in audit.episodes if one.cause != "awaiting-rebuild"]


def names(episode):
    return {episode.job, *(job for step in episode.steps for job in step.jobs)} - {None}


def longest_differences(events, drift):
    """For each worker, the most reports in a row through which a resource was off with one sign."""
    off = {(one["worker"], micros(one["at"])): one["off"] for one in drift}
    runs, longest = defaultdict(Counter), Counter()
    reports = (from_json(one) if isinstance(one, dict) else one for one in events)
    for one in sorted(
        (one for one in reports if isinstance(one, PoolReported)), key=lambda r: r.at
    ):
        signs = [(name, by > 0) for name, by in off.get((one.worker, one.at), {}).items()]
        runs[one.worker] = Counter({sign: runs[one.worker][sign] + 1 for sign in signs})
        longest[one.worker] = max([longest[one.worker], *runs[one.worker].values()])
    return longest


def score(events, drift, guilty, stands_for):
    """`guilty` gives the jobs that may be named on each worker."""
    audit, lengths = audit_events(events), longest_differences(events, drift)
    episodes, found = harmful(audit), {one.worker for one in harmful(audit)}
    drifting = {worker for worker, length in lengths.items() if length >= stands_for}
    return Counter(
        reports=audit.reports_compared,
        alarms=sum(not lengths[one.worker] for one in episodes),
        drifting=len(drifting),
        found=len(drifting & found),
        episodes=len(episodes),
        explained=sum(one.cause != "unexplained" for one in episodes),
        named=sum(len(names(one)) for one in episodes),
        innocent=sum(len(names(one) - guilty[one.worker]) for one in episodes),
    )


def run_threaded(mode, seed):
    random = Random(seed)
    options = {
        "workload": random.choice(["mixed", "mixed", "array"]),
        "report_every": random.choice([1, 2, 5, 5, 5, 10, 30]),
        "rebuild": random.random() < 0.6,
    }
    while mode != "orderly" and not any(map(options.get, FLAWS)):
        options |= {flaw: random.choice([0, 0, 0.05, 0.3, 1.5, 3, 5]) for flaw in FLAWS}
    if mode == "healthy":
        options["thaw_resum"] = not options["rebuild"] or random.random() < 0.5
        options["tick_every"] = random.choice([3, 10, 10, 30])
    else:
        options["bug"] = random.choice(list(threaded_scheduler.BUGS))
        options["rate"] = random.choice([0, 0, 0.02])
    events, truth = threaded_scheduler.simulate(seed=seed, **options)
    guilty = defaultdict(set)
    for one in truth["injections"]:
        guilty[one["worker"]].add(one["job"])
    # Such a tick is misapplied for every job that is over its reservation.
    for one in events if options.get("bug") == "frozen-tick" else ():
        guilty[one.get("worker")].update(one.get("usage", {}).get("mem", ()))
    return events, truth["drift"], guilty, options["workload"] == "mixed"


def run_other(module, mode, seed):
    random = Random(seed)
    options = {name: random.choice(values) for name, values in module.OPTIONS.items()}
    options |= {"minutes": min(options["minutes"], 15), "workers": min(options["workers"], 4)}
    timing = None if mode == "orderly" else random.choice(list(module.TIMINGS))
    bug = None if mode == "healthy" else random.choice(list(module.BUGS))
    events, truth = module.simulate(seed=seed, bug=bug, timing=timing, **options)
    guilty = defaultdict(set)
    for one in truth["mistakes"]:
        guilty[one["worker"]].update(one["jobs"])
    return events, truth["drift"], guilty, options.get("jobs") != "arrays"


def run_simulator(mode, seed):
    random = Random(seed)
    workload = Workload(
        workers=4, steps=90, burst_chance=random.choice([0, 0.1]), rejoin_chance=0.03
    )
    fault = random.choice([one for one in FAULTS if one != "awaiting-rebuild"])
    faulty = DeltaScheduler(lambda cause, _: cause == fault and random.random() < 0.2)
    right, events = (
        list(scheduler.report_on(simulate(workload, seed), STEP))
        for scheduler in (DeltaScheduler(), DeltaScheduler() if mode == "healthy" else faulty)
    )
    drift = [
        {"worker": told.worker, "at": as_datetime(told.at), "off": minus(told.in_use, true.in_use)}
        for told, true in zip(events, right, strict=True)
        if told != true
    ]
    guilty = defaultdict(set)
    for one in faulty.injected:  # With no job, the mistake was of all that the worker ran.
        ran = (e.job for e in events if isinstance(e, JobStarted) and e.worker == one.worker)
        guilty[one.worker].update([one.job] if one.job else ran)
    events = events if mode == "orderly" else mistimed(events, random)
    return events, drift, guilty, not workload.burst_chance


def mistimed(events, random):
    """Reports, ticks and the rest are three late queues, and workers' clocks date some events."""
    lags = {kind: random.choice([0, 0.3, 1.5, 5]) * SECOND for kind in (PoolReported, Rusage, None)}
    most, skews, queues, arrivals = random.choice([0, 0.3, 3, 5]), {}, Counter(), []
    for one in events:
        kind = type(one) if type(one) in lags else None
        queues[kind] = max(queues[kind], one.at + random.uniform(0, lags[kind]))
        if isinstance(one, JobFinished | Rusage):
            skew = skews.setdefault(one.worker, round(random.uniform(-most, most) * SECOND))
            one = replace(one, at=one.at + skew)
        arrivals.append((queues[kind], one))
    return [one for _, one in sorted(arrivals, key=lambda pair: pair[0])]


SCHEDULERS = {
    "simulator": run_simulator,
    "threaded": run_threaded,
    "queue": partial(run_other, queue_scheduler),
    "agent": partial(run_other, agent_scheduler),
    "lease": partial(run_other, lease_scheduler),
    "master": partial(run_other, master_scheduler),
}


def trial(scheduler, mode, seed):
    """Modes: `healthy` has poor timing, `orderly` has a bug, and `flawed` has both."""
    events, drift, guilty, mixed = SCHEDULERS[scheduler](mode, seed)
    result = score(events, drift, guilty, 3 if mode == "orderly" else 10)
    return (
        result + Counter(mixed=result["episodes"], mixed_explained=result["explained"])
        if mixed
        else result
    )
