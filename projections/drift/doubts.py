"""Where the ledger may be wrong and the scheduler right, because events came out of order.

Most mistimed events matter only to the reports beside them, which `window` deals with. These
matter for longer, because the ledger dropped one, or took one that the scheduler did not. Say a
tick arrives before its job's start. The ledger ignores the sample, and the scheduler charges it
until the next tick. Until then the job's charge is in doubt by that much.
"""

from collections.abc import Callable, Mapping
from typing import Final

from resledger.projections.drift.journal import NO_SIZE, Doubt, Entry, Journal, Sample
from resledger.projections.drift.state import Timing
from resledger.projections.drift.timing import reach
from resledger.projections.fold.arithmetic import minus
from resledger.projections.fold.facts import NEVER, Worker
from resledger.projections.fold.fixed_point import fixed_all, is_measured
from resledger.projections.fold.rules import MAX_SKEW, Refusal
from resledger.schemas.events import (
    MAX_AMOUNT,
    Basis,
    JobFinished,
    JobResized,
    JobStarted,
    Resync,
    Rusage,
)
from resledger.schemas.times import END_OF_TIME, HOUR

_LONGEST_OVERTAKING: Final = 6 * MAX_SKEW
_LONGEST_BETWEEN_TICKS: Final = 12 * MAX_SKEW
_MOST_OVERTAKING: Final = 64  # So that a late tick costs the same however long the journal is.
_MOST_JOBS: Final = 4096
_MOST_PER_JOB: Final = 32


def slack(
    journal: Journal, basis: Basis, resource: str, at: int, allowance: int
) -> tuple[int, int]:
    """The least and the most that the scheduler may rightly be off by."""
    amounts: list[int] = []
    ticks: dict[int, int] = {}  # One near a freeze or a thaw was applied whole, or not at all.
    for some in journal.doubts.values():
        for doubt in some:
            since: int = doubt.since
            until: int = doubt.until or END_OF_TIME
            if doubt.resource != resource or since > at + allowance or until <= at - allowance:
                continue
            if (doubt.of_sample and basis != "charged") or (doubt.if_mistimed and not allowance):
                continue
            if doubt.of_sample and doubt.if_mistimed and until > at + allowance:
                ticks[since] = ticks.get(since, 0) + doubt.amount
            else:
                amounts.append(doubt.amount)
    amounts += ticks.values()
    return sum([one for one in amounts if one < 0]), sum([one for one in amounts if one > 0])


def at_tick(
    journal: Journal, event: Rusage, entry: Entry | None, worker: Worker, known: Timing
) -> int:
    """Returns how many samples were dropped for their dates."""
    at, frozen, dropped = event.at, worker.frozen_since, 0
    overtaken, thaws = at < journal.tick_at, journal.thaws
    edge = frozen or (thaws[-1].point if thaws else None)
    contested = edge is not None and at - edge.at <= reach(known)
    samples = () if entry is None else entry.samples
    ignored = [one for one in samples if not one.taken]
    if contested or overtaken or (ignored and not frozen):
        journal.doubted_at, journal.sampled = at, list(event.usage)
    if not overtaken:
        journal.tick_at = at
    if at < worker.latest_at:
        _doubt_hidden_samples(journal, event)
    if journal.doubts and not (frozen or contested or overtaken):
        for name, some in journal.doubts.items():
            for doubt in some:
                fresh = event.usage.get(doubt.resource, {}).get(name, -1)
                if doubt.of_sample and doubt.until is None and 0 <= fresh <= MAX_AMOUNT:
                    doubt.until = worker.latest_at
    for sample in samples if contested or overtaken else ignored:
        if sample.taken:
            _doubt_sample(journal, sample, at, if_mistimed=not overtaken)
        elif sample.reserved is None:
            if is_measured(sample.resource, sample.after):
                # The job may be one that the ledger refused to start, or has yet to hear of.
                refused = any(_is_open(one) for one in journal.doubts.get(sample.job, ()))
                doubt = Doubt(sample.resource, sample.after, True, False, at)
                _add(journal.doubts if refused else journal.early, sample.job, doubt)
        elif contested or not frozen:
            dropped += _doubt_sample(journal, sample, at, frozen is not None) and not frozen
    return dropped


def at_status(journal: Journal, entry: Entry, near: int) -> None:
    """The scheduler may have seen the ticks just before a freeze or a thaw just after it."""
    for earlier in journal.entries:
        if earlier.at >= entry.at - near and earlier.frozen != entry.frozen:
            for sample in earlier.samples:
                journal.doubted_at, journal.sampled = entry.at, [sample.resource]
                if sample.reserved is not None:
                    _doubt_sample(journal, sample, earlier.at, if_mistimed=True)


def at_change(journal: Journal, entry: Entry, worker: Worker) -> None:
    """What an event says of a job settles the doubts about it, and a start may raise some."""
    for change in entry.changes:
        name, after = change.job, change.after
        for doubt in journal.doubts.get(name, ()):
            if doubt.until is None and (after is None or not doubt.of_sample):
                doubt.until = worker.latest_at
        if after is not None and change.before is None:
            for early in journal.early.pop(name, ()):
                amount = early.amount - after.reserved.get(early.resource, 0)
                if amount > 0 or not early.of_sample:
                    doubt = Doubt(early.resource, amount, early.of_sample, False, early.since)
                    _add(journal.doubts, name, doubt)


def at_resize(journal: Journal, entry: Entry) -> None:
    """A smaller reservation may bring out a doubtful sample that the larger one hid."""
    for change in entry.changes if entry.at - journal.doubted_at <= _LONGEST_BETWEEN_TICKS else ():
        if change.before and change.after:
            for resource, by in minus(change.after.reserved, change.before.reserved).items():
                for amount in (by, -by) if by < 0 and resource in journal.sampled else ():
                    _add(journal.doubts, change.job, Doubt(resource, amount, True, False, entry.at))


def any_open(journal: Journal) -> bool:
    return any(_is_open(one) for some in journal.doubts.values() for one in some)


def refute(
    journal: Journal, before: int, at: int, rules_out: Callable[[str, str, int], bool]
) -> None:
    """A report has agreed exactly. That settles each doubt which nothing could hide."""
    for name, some in journal.doubts.items():
        opened = [one for one in some if _is_open(one) and one.since < before]
        settled = {one.since for one in opened if rules_out(name, one.resource, one.amount)}
        for doubt in opened:
            if doubt.since in settled:
                doubt.until = at


def at_start(journal: Journal, event: JobStarted, worker: Worker, refusal: Refusal) -> bool:
    """Returns whether the ledger dropped something that may have been news."""
    name, ended = event.job, worker.ends.get(event.job, NEVER)
    release = journal.released.get(name)
    if not refusal:
        if release is None and NEVER < ended < event.at <= ended + MAX_SKEW:  # Its own end, maybe.
            _doubt_job(journal, name, minus({}, fixed_all(event.reserved)), event.at)
        return False
    if name in worker.jobs or not 0 <= ended - event.at <= _LONGEST_OVERTAKING:
        return False
    if release is None:  # Its own finish overtook it, so the ledger never saw it run.
        for resource, amount in fixed_all(event.reserved).items():
            _add(journal.doubts, name, Doubt(resource, amount, False, False, event.at, ended))
        return worker.latest_at - event.at <= _LONGEST_OVERTAKING
    if event.at > release.started_at:  # A new run, dated before the last one's end.
        _doubt_job(journal, name, fixed_all(event.reserved), event.at)
    return event.at > release.started_at


def at_finish(journal: Journal, event: JobFinished, worker: Worker, refusal: Refusal) -> bool:
    name, job = event.job, worker.jobs.get(event.job)
    if job is not None:
        # The first finish that comes after a rerun has begun is the earlier run's.
        last_end = max(worker.ends.get(name, NEVER), worker.losses.get(name, NEVER))
        news = event.at > last_end and not (job.is_rerun and last_end == NEVER)
        if news:
            _doubt_job(journal, name, minus({}, job.charge()), event.at)
        return news
    for doubt in journal.doubts.get(name, ()):
        doubt.until = doubt.until or worker.latest_at
    release = journal.released.get(name)
    if release and release.overlapped and event.at - release.started_at <= MAX_SKEW:
        _doubt_job(journal, name, release.size.charged, event.at)  # It may be the earlier run's.
    return False


def at_refused_resize(journal: Journal, event: JobResized, worker: Worker) -> bool:
    name, job = event.job, worker.jobs.get(event.job)
    if job is not None:
        amounts = minus(fixed_all(event.reserved), job.reserved)
        news = bool(amounts) and job.changed_at - event.at <= MAX_SKEW
        if news:
            _doubt_job(journal, name, amounts, event.at)
        return news
    refused = any(_is_open(one) for one in journal.doubts.get(name, ()))
    for resource, amount in fixed_all(event.reserved).items():
        doubt = Doubt(resource, amount, False, False, event.at)
        _add(journal.doubts if refused else journal.early, name, doubt)
    return False


def at_resync(journal: Journal, event: Resync, entry: Entry, worker: Worker) -> None:
    """A list that was made just before a start or a resize, and dated just after, undoes it."""
    listed = {one.job for one in event.jobs}
    for name in journal.doubts.keys() - listed - worker.jobs.keys() if event.complete else ():
        for doubt in journal.doubts[name]:
            doubt.until = doubt.until or worker.latest_at
    changed = {one.job: one for one in entry.changes if one.before and one.before != one.after}
    for earlier in journal.entries if changed else ():
        if earlier.type != "resync" and entry.at - earlier.at <= MAX_SKEW:
            for one in earlier.changes:
                if (change := changed.get(one.job)) and change.before:
                    was, now = change.before, change.after or NO_SIZE
                    charged, reserved = (
                        minus(was.charged, now.charged),
                        minus(was.reserved, now.reserved),
                    )
                    for undone in [charged] if charged == reserved else [charged, reserved]:
                        _doubt_job(journal, one.job, undone, entry.at, if_mistimed=True)


def forget(journal: Journal, before: int) -> None:
    """Drop the doubts that no report from this time on can use."""
    for name, some in list(journal.doubts.items()):
        some[:] = [one for one in some if (one.until or one.since + 24 * HOUR) >= before]
        if not some:
            del journal.doubts[name]
    for name, some in list(journal.early.items()):
        some[:] = [one for one in some if one.since >= before - MAX_SKEW]
        if not some:
            del journal.early[name]


def _doubt_hidden_samples(journal: Journal, tick: Rusage) -> None:
    """A resize overtook the tick. Samples that lie within the new reservation left no trace."""
    for entry in journal.entries[-_MOST_OVERTAKING:]:
        for change in entry.changes if entry.at > tick.at and entry.type == "job_resized" else ():
            was, now = change.before or NO_SIZE, change.after or NO_SIZE
            for resource, by in minus(now.reserved, was.reserved).items():
                for amount in (by, -by) if change.job in tick.usage.get(resource, {}) else ():
                    doubt = Doubt(resource, amount, True, False, tick.at, entry.at)
                    _add(journal.doubts, change.job, doubt)


def _is_open(doubt: Doubt) -> bool:
    return doubt.until is None and not doubt.of_sample


def _doubt_sample(journal: Journal, sample: Sample, at: int, if_mistimed: bool) -> bool:
    if sample.taken:
        amount = sample.before - sample.after
    elif is_measured(sample.resource, sample.after):
        amount = max(sample.after, sample.reserved or 0) - sample.before
    else:
        return False
    _add(journal.doubts, sample.job, Doubt(sample.resource, amount, True, if_mistimed, at))
    return True


def _doubt_job(
    journal: Journal, name: str, amounts: Mapping[str, int], at: int, if_mistimed: bool = False
) -> None:
    for resource, amount in amounts.items():
        _add(journal.doubts, name, Doubt(resource, amount, False, if_mistimed, at))


def _add(by_job: dict[str, list[Doubt]], name: str, doubt: Doubt) -> None:
    if doubt.amount and (name in by_job or len(by_job) < _MOST_JOBS):
        some = by_job.setdefault(name, [])
        some.append(doubt)
        del some[:-_MOST_PER_JOB]
