"""An audit's findings in words, for the command line and for a failed assertion alike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Final

from resledger.projections.drift.faults import Fault, FaultStep
from resledger.projections.drift.mistakes import MISTAKES, SEVERAL, UNEXPLAINED, WRONG_WORKER
from resledger.projections.drift.verdict import Audit
from resledger.schemas import hosts
from resledger.schemas.amounts import amounts
from resledger.schemas.rows import Cause, EventRef, Step, TimingRow
from resledger.schemas.times import spelling

_NAMED: Final = 4

Spell = Callable[[datetime], str]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def moments(faults: Iterable[Fault]) -> Iterator[datetime]:
    """The times that their sentences may give."""
    for fault in faults:
        yield fault.first_seen
        for _, _, step in fault.steps:
            yield from filter(None, (step.since, step.at))
            yield from (event.at for event in (step.event, *step.window) if event)


def peaks(fault: Fault) -> str:
    basis, workers = fault.episodes[0].basis, fault.workers
    parts = (
        amounts(fault.peaks(worker), sign=True) + f" on {worker}" * (len(workers) > 1)
        for worker in workers
    )
    return "; ".join(parts) + f" ({basis})" * (basis != "charged")


def sentence(fault: Fault, spell: Spell) -> str:
    removed = sorted({one.worker for one in fault.episodes if one.worker_removed})
    ending = f" It was not seen to heal before the removal of {_listed(removed, 'and')}."
    return _story(fault, spell) + ending * bool(removed)


def _story(fault: Fault, spell: Spell) -> str:
    moves = [
        f"{_jobs(jobs)} moved from {source} to {target}"
        for (source, target), jobs in fault.moves().items()
    ]
    if not moves:
        return _what_happened(fault, spell)
    left_behind = f"The scheduler left the charge behind when {_listed(moves, 'and when')}."
    if fault.shared.cause == WRONG_WORKER:
        return left_behind
    return f"{_what_happened(fault, spell)} {left_behind}"


def _what_happened(fault: Fault, spell: Spell) -> str:
    cause, steps = fault.shared.cause, [one.step for one in fault.steps]
    if cause not in (UNEXPLAINED, SEVERAL):
        return _mistake(cause, steps, fault.shared.event, spell)
    if len(steps) > 1:
        tally = Counter(step.cause for step in steps).most_common()
        return f"It moved in {len(steps)} steps: {', '.join(f'{n} {name}' for name, n in tally)}."
    fitting = sorted({one.cause for episode in fault.episodes for one in episode.explanations})
    if len(fitting) > 1:
        return f"The amount fits {_listed(fitting, 'or')}, and the log cannot say which."
    return _unexplained(steps[0], spell) if steps else "The difference outlasted the rebuild."


def step_sentence(one: FaultStep, spell: Spell) -> str:
    step = one.step
    what = (
        _unexplained(step, spell)
        if step.cause == UNEXPLAINED
        else _mistake(step.cause, [step], step.event, spell)
    )
    return f"{spell(step.at)} {one.worker}: {amounts(one.amounts, sign=True)}. {what}"


def _mistake(cause: Cause, steps: Sequence[Step], event: EventRef | None, spell: Spell) -> str:
    jobs = list(dict.fromkeys(job for step in steps for job in step.jobs))
    group = list(dict.fromkeys(job for step in steps for job in step.suspects))
    whom = _jobs(jobs) if jobs else "one or more jobs"
    if group := [job for job in group if job not in jobs]:
        some = f"one or more of {counted(len(group), 'job')} that fit ({_listed(group, 'and')})"
        some = some if group[1:] else f"a job, perhaps {group[0]}"
        whom = f"{whom}, and {some}" if jobs else some
    where = f" ({event.type} at {spell(event.at)})" if event else ""
    if not event and len(steps) > 1:
        where = f", in {len(steps)} steps"
    victims, mistake = (
        list(dict.fromkeys(one for step in steps for one in step.victims)),
        MISTAKES[cause],
    )
    names = list(dict.fromkeys(one.job for one in victims))
    what = mistake.sentence.format(job=whom, victim=_jobs(names) if names else "another job")
    told = [f"The scheduler {what}{where}."]
    told += [
        f"Job {one.job} had been suspended at {spell(one.suspended_at)}"
        + (f", and resumed at {spell(one.resumed_at)}." if one.resumed_at else ".")
        for one in victims[:_NAMED]
        if one.suspended_at
    ]
    return " ".join(filter(None, [*told, mistake.remedy]))


def _jobs(names: Sequence[str]) -> str:
    return f"job{'s' * (len(names) > 1)} {_listed(names, 'and')}"


def _unexplained(step: Step, spell: Spell) -> str:
    if step.since is None and not step.suspects:
        return "The difference was there at the first report, and no known mistake fits it."
    since = f"since {spell(step.since)}" if step.since else "before the first report"
    if step.jobs or step.suspects:
        jobs = _listed([*step.jobs, *step.suspects], "or")
        return f"More than one mistake {since} fits the amount, with job {jobs}."
    events = _listed([f"{one.type} at {spell(one.at)}" for one in step.window], "and")
    return f"No known mistake {since} fits the amount." + f" The events were {events}." * bool(
        events
    )


def _listed(names: Sequence[str], joint: str) -> str:
    if len(names) > _NAMED:
        names = [*names[: _NAMED - 1], f"{len(names) - _NAMED + 1:,} more"]
    return f" {joint} ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def caveats(audit: Audit) -> Iterator[str]:
    """What limits the verdict."""
    if not audit.reports_compared:
        yield "Nothing could be compared: there are no pool_reported events in this scope."
    withheld = defaultdict(list)
    for row in audit.withheld:
        withheld[not row.ongoing, row.reason].append(row)
    for (over, reason), rows in sorted(withheld.items()):
        last = max(one.last_seen for one in rows)
        when = f" at times, last at {spelling([last])(last)}" if over else ""
        yield f"Not judged{when}: {hosts.collect([one.worker for one in rows])}, because {reason}."
    if audit.silent:
        last = max(one.latest_event_at for one in audit.silent)
        yield (
            f"Not judged since {spelling([last])(last)} or before: "
            f"{hosts.collect([one.worker for one in audit.silent])}, whose events have stopped."
        )
    if unjudged := [one for one in audit.timing if one.unjudged]:
        reports = counted(sum(one.unjudged for one in unjudged), "differing report")
        yield (
            f"The instrumentation is at fault on {_flaws(unjudged)}. "
            f"That is too poor to judge {reports}."
        )
    if allowed := [one for one in audit.timing if not one.unjudged]:
        yield f"The audit allowed for poor timing on {_flaws(allowed)}."
    if audit.rejected_records:
        yield (
            f"The ledger lacks {counted(audit.rejected_records, 'rejected record')}, which can "
            "cause or hide drift: see `resledger rejected`."
        )


def _flaws(rows: list[TimingRow]) -> str:
    lag = max(one.lag_seconds for one in rows)
    flaws = [f"events came up to {lag:.3g} s out of order" if lag >= 0.001 else "reports lag"]
    if skew := max(abs(one.skew_seconds or 0) for one in rows):
        flaws.append(f"dates are steadily up to {skew:.3g} s off")
    if dropped := sum((Counter(one.dropped) for one in rows), Counter[str]()):
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in sorted(dropped.items()))
        flaws.append(f"the ledger dropped {counted(dropped.total(), 'event')} ({reasons})")
    return f"{_listed([one.worker for one in rows], 'and')}: {_listed(flaws, 'and')}"
