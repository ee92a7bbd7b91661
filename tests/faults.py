"""Faults injected into busy traffic, and a score of the audit against what was really done."""

from collections import Counter, defaultdict
from random import Random

from resledger.projections import POOLS, Ledger
from resledger.schemas import JobFinished, JobStarted, PoolReported, micros
from resledger.streams.simulation.cluster import STEP, Workload, simulate
from resledger.streams.simulation.faulty_scheduler import DeltaScheduler

from scoring import names

BUSY = Workload(
    workers=60,
    steps=600,
    job_steps=12,
    tick_every=3,
    resync_every=10,
    burst_chance=0.03,
    burst_tasks=12,
    rejoin_chance=0.04,
)
# Per opportunity. Some come far more often than others, and this evens them out.
RATES = {
    "tick-while-frozen": 0.2,
    "charge-while-frozen": 0.2,
    "reset-while-frozen": 0.2,
    "awaiting-rebuild": 0.4,
    "sentinel-charged": 1,
    "usage-reset-by-resync": 0.2,
}


def faulty_log(workload, seed, lag=False, resources=("cpu", "mem")):
    """The events, and for each worker its faults, each a list of mistakes with one cause.

    A worker gets its next fault only when it has agreed twice since the last, so that each
    episode has one true cause.
    """
    random, ledger, calm = Random(seed), Ledger(), defaultdict(lambda: 2)
    faults, events, seen = defaultdict(list), [], 0

    def misbehave(cause, worker):
        if calm[worker] < 2 or random.random() > RATES.get(cause, 0.015):
            return False
        calm[worker] = 0
        faults[worker].append([])
        return True

    scheduler = DeltaScheduler(misbehave, Random(seed) if lag else None)
    for event in scheduler.report_on(simulate(workload, seed), STEP):
        for mistake in scheduler.injected[seen:]:
            faults[mistake.worker][-1].append(mistake)
        seen = len(scheduler.injected)
        ledger.fold([event])
        if isinstance(event, PoolReported):
            (pool,) = ledger.rows(POOLS, worker=event.worker)
            agrees = all(pool.in_use.get(name, 0) == told for name, told in event.in_use.items())
            # A fault that came with a freeze lasts as long, even if it has yet to show.
            settling = pool.frozen and calm[event.worker] < 2
            calm[event.worker] = calm[event.worker] + 1 if agrees and not settling else 0
            event = PoolReported(event.at, event.worker, {n: event.in_use[n] for n in resources})
        events.append(event)
    return events, {worker: list(filter(None, some)) for worker, some in faults.items()}


def judge(episode, faults):
    """The fault behind an episode, and whether the audit was right, wrong or vague about it."""
    last_seen = micros(episode.last_seen)
    fault = [one for one in faults[episode.worker] if one[0].event.at < last_seen][-1]
    jobs, causes = {one.job for one in fault}, {one.cause for one in fault}
    if None in jobs:  # The mistake was of a whole event, and so of any of its jobs.
        jobs |= names(episode)
    if not names(episode) <= jobs or episode.cause not in {"unexplained", "several", *causes}:
        return fault, "wrong"
    named = names(episode) or None in jobs or (episode.event and len(jobs) > 1)
    return fault, "right" if named and episode.cause in causes else "vague"


def kind_of(fault):
    """Identical tasks cannot be told apart by amount, so faults on them are scored apart."""
    last = max(fault, key=lambda one: one.cause != "usage-reset-by-resync")
    alike = isinstance(last.event, JobStarted | JobFinished) and "_" in last.job
    return last.cause, alike


def score(episodes, faults):
    """How many faults of each kind had each verdict, taking the worst of a fault's episodes."""
    verdicts = defaultdict(set)
    for episode in episodes:
        fault, verdict = judge(episode, faults)
        verdicts[kind_of(fault), fault[0].worker, fault[0].event.at].add(verdict)
    worst = ["right", "vague", "wrong"].index
    return Counter((kind, max(found, key=worst)) for (kind, *_), found in verdicts.items())
