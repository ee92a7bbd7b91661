"""Accounting's runs, and the `job_accounted` events that bill each as Slurm does."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from msgspec import structs

from resledger.schemas.events import Amounts, JobAccounted, Suspension
from resledger.schemas.times import Micros
from resledger.streams.bridges.slurm.model import Labels
from resledger.streams.bridges.slurm.nodes import split

Split = Mapping[str, Amounts]  # By node.


@dataclass(frozen=True)
class AccountedRun:
    """A job, or with `sacct -D` one of its lives between requeues and resizes."""

    id: str
    alias: str | None
    state: str | None
    start: Micros
    end: Micros | None
    elapsed: int | None  # Which leaves out the time that it was suspended.
    labels: Labels
    nodes: tuple[str, ...]
    allocated: Mapping[str, int]
    continues_on: frozenset[str] = frozenset()  # The nodes that it kept at a resize.

    @property
    def suspended(self) -> int:
        is_known = self.end is not None and self.elapsed is not None
        return max(0, (self.end or 0) - self.start - (self.elapsed or 0)) if is_known else 0


def linked(runs: Iterable[AccountedRun]) -> list[AccountedRun]:
    """Each run once, in order, and each part of a resized job knowing of the next.

    The next part starts as the last one ends. Slurm 22.05 and 24.11 give it the job's own start
    instead, and so bill the first part twice.
    """
    by_job: dict[str, dict[object, AccountedRun]] = defaultdict(dict)
    for run in sorted(runs, key=lambda one: (one.end or 0, one.elapsed or 0)):
        by_job[run.id][run.start, run.nodes] = run
    found = []
    for parts in by_job.values():
        ordered = sorted(parts.values(), key=lambda one: (one.start, one.end is None, one.end or 0))
        for run, after in pairwise(ordered):
            is_resized = run.state in (None, "RESIZING") and after.start in (run.start, run.end)
            kept = frozenset(run.nodes).intersection(after.nodes if is_resized else ())
            found.append(replace(run, continues_on=kept) if kept else run)
        found.append(ordered[-1])
    return found


def shares(run: AccountedRun, seen: Sequence[Split] = ()) -> Iterator[tuple[str, Amounts]]:
    """Accounting keeps only totals. A split that was seen is used if it adds up to them."""
    if len(run.nodes) == 1 and not any(seen):  # Most runs, and there is nothing to split.
        yield run.nodes[0], {name: total for name, total in run.allocated.items() if total}
        return
    whole = [one for one in seen if all(node in one for node in run.nodes)]
    gpus = (name for one in whole[:1] for node in run.nodes for name in one[node] if "gpu" in name)
    columns = {}
    for resource in dict.fromkeys([*run.allocated, *gpus]):
        total, count = run.allocated.get(resource), len(run.nodes)
        options = ([one[node].get(resource, 0) for node in run.nodes] for one in whole)
        # Many sites do not account for GPUs, or not by type. Then what was seen stands.
        fitting = next((parts for parts in options if total in (None, sum(parts))), None)
        columns[resource] = fitting or [split(total or 0, count, place) for place in range(count)]
    for place, node in enumerate(run.nodes):
        yield node, {name: parts[place] for name, parts in columns.items() if parts[place]}


def records(
    run: AccountedRun, at: Micros, seen: Sequence[Split] = (), pauses: Sequence[Suspension] = ()
) -> Iterator[JobAccounted]:
    """For a run that has ended."""
    suspensions, end = _suspensions(run, pauses) or None, run.end or run.start
    for node, share in shares(run, seen):
        yield JobAccounted(
            *(at, node, run.id, run.start, end, share, *run.labels),
            alias=run.alias,
            suspensions=suspensions,
            continued=node in run.continues_on,
        )


def key_of(record: JobAccounted) -> tuple[int, int | None]:
    """A later record of the job on that node with the same key supersedes it."""
    return record.start, record.end if record.continued else None


def beside(record: JobAccounted, held: Collection[JobAccounted]) -> list[JobAccounted]:
    """What to publish so that the record counts, and none of its time is billed twice.

    `held` are the log's records of that job on that node. `sacct -T` cuts a run into pieces, which
    are withdrawn if the record covers them, and otherwise left out of it.
    """
    withdrawn = []
    # Dated before one of them, it would not supersede it.
    record = structs.replace(record, at=max([record.at, *(one.at for one in held)]))
    for piece in sorted(held, key=lambda one: one.start):
        if (
            piece.continued
            or piece.end <= max(piece.start, record.start)
            or record.end <= piece.start
        ):
            continue
        if record.start <= piece.start and piece.end <= record.end:
            if key_of(piece) != key_of(record):
                withdrawn.append(
                    structs.replace(piece, at=record.at, end=piece.start, suspensions=None)
                )
        elif not record.continued:
            rest = {"start": piece.end} if piece.start <= record.start else {"end": piece.start}
            record = structs.replace(record, **rest)
            if record.end <= record.start:
                return withdrawn
    return [*withdrawn, record]


def _suspensions(run: AccountedRun, seen: Sequence[Suspension]) -> tuple[Suspension, ...]:
    """Accounting says how long and not when. What was not seen is put as late as it can be."""
    end = run.end or run.start
    spans = [one for one in seen if run.start <= one.start and one.end <= end]
    left = run.suspended - sum(one.end - one.start for one in spans)
    if left < 0:
        spans, left = [], run.suspended
    for before in [*reversed(spans), Suspension(run.start, run.start)]:
        if (length := min(left, end - before.end)) > 0:
            spans.append(Suspension(Micros(end - length), end))
            left -= length
        end = before.start
    return tuple(sorted(spans, key=lambda one: one.start))
