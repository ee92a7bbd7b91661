"""What a job is billed for on a worker, given all the evidence, in whatever order that came.

An observed run is billed as it stands until the scheduler's record of it arrives. The record is
billed in its place, and cuts from the run:

- its own time;
- unless it is `continued`, all that follows, since the run is then known to be over;
- a sliver before its start, which is only two clocks differing.

Say a poll saw a job from 98 to 230 s, and the record says 100 to 200 s. The record cuts 100 to 200,
the rest after that, and the 2 s before, so only the record is billed. Were it `continued`, 200 to
230 would stay, as an estimate, until the next record came.
"""

from typing import Any

from resledger.projections.fold.facts import Labels
from resledger.projections.fold.rules import MAX_SKEW
from resledger.projections.history.evidence import (
    OPEN,
    Evidence,
    Holding,
    JobKey,
    Observed,
    Record,
    Stretch,
)

Span = tuple[int, int]
Row = tuple[Any, ...]


def bill(key: JobKey, evidence: list[Evidence], latest_at: int, rows: list[Row]) -> None:
    """Add the job's rows of the `runs` table. What is still open reaches to `latest_at`."""
    runs = [one for one in evidence if isinstance(one, Observed)]
    records = _standing(evidence) if len(runs) < len(evidence) else []
    for run in runs:
        for start, end in _left_of(run, records):
            for one in run.stretches:
                if not one.suspended:
                    source = "estimate" if one.estimated else "events"
                    first, last = max(start, one.start), min(end, one.end)
                    whole = first == one.start and last == one.end
                    _add(rows, key, one.labels, source, first, last, latest_at, one.holdings, whole)
    for record in records:
        seen = [one for run in runs if _is_of(record, run) for one in run.stretches]
        labels, holdings = _describe(record, seen)
        for start, end in _without([(record.start, record.end)], record.suspensions):
            _add(rows, key, labels, "record", start, end, latest_at, holdings, False)


def _standing(evidence: list[Evidence]) -> list[Record]:
    """A record supersedes one with the same key that is not dated after it."""
    latest: dict[Span, Record] = {}
    for one in evidence:
        if isinstance(one, Record):
            key = one.start, one.end if one.continued else OPEN
            if key not in latest or latest[key].at <= one.at:
                latest[key] = one
    return list(latest.values())


def _is_of(record: Record, run: Observed) -> bool:
    return (run.start < record.end or run.start == record.start) and run.end >= record.start


def _left_of(run: Observed, records: list[Record]) -> list[Span]:
    left: list[Span] = [(run.start, run.end)]
    if not records:
        return left
    own = [one for one in records if _is_of(one, run)]
    left = _without(left, [(one.start, one.end if one.continued else OPEN) for one in own])
    starts = {one.start for one in own}
    return [(start, end) for start, end in left if end not in starts or end - start > MAX_SKEW]


def _without(spans: list[Span], cuts: list[Span]) -> list[Span]:
    left: list[Span] = []
    for start, end in spans:
        for first, last in sorted(cuts):
            if max(start, first) < min(end, last):
                if start < first:
                    left.append((start, first))
                start = last
        if start < end:
            left.append((start, end))
    return left


def _describe(record: Record, seen: list[Stretch]) -> tuple[Labels, list[Holding]]:
    """The record, with the labels that it lacks and the devices and samples that the log showed."""
    shared = [(min(one.end, record.end) - max(one.start, record.start), one) for one in seen]
    shared.sort(key=lambda pair: (-pair[0], pair[1].start))
    labels = record.labels
    parts: dict[str, list[tuple[int, Holding]]] = {name: [] for name in record.reserved}
    for length, stretch in shared:
        labels = tuple([mine or theirs for mine, theirs in zip(labels, stretch.labels)])
        for one in stretch.holdings if length > 0 else []:
            if one.resource in parts or one.peak is not None or one.exceeded_in is not None:
                parts.setdefault(one.resource, []).append((length, one))
    return labels, [_joined(name, record.reserved.get(name, 0), parts[name]) for name in parts]


def _joined(resource: str, reserved: int, parts: list[tuple[int, Holding]]) -> Holding:
    devices = peak = mean = None
    total = sampled = 0
    for length, one in parts:
        devices = devices or one.devices
        if one.peak is not None and one.mean is not None:
            peak = max(one.peak, peak or 0)
            total, sampled = total + length * one.mean, sampled + length
            mean = total // sampled
    starts = [one.exceeded_in for _, one in parts if one.exceeded_in is not None]
    return Holding(resource, reserved, devices, peak, mean, min(starts, default=None), None)


def _add(
    rows: list[Row],
    key: JobKey,
    labels: Labels,
    source: str,
    start: int,
    end: int,
    latest_at: int,
    holdings: list[Holding],
    whole: bool,
) -> None:
    """Unless the row is the `whole` of its stretch, its share of the overage is not known here."""
    if start < end:
        ongoing = end == OPEN
        times: Row = source, start, latest_at if ongoing else end, ongoing
        head: Row = key
        head += labels + times
        for one in holdings:
            area = one.overage_area
            digits = str(area) if whole and area is not None else None
            rest: Row = (
                one.resource,
                one.reserved,
                one.devices,
                one.peak,
                one.mean,
                one.exceeded_in,
                digits,
                1,
            )
            rows.append(head + rest)
