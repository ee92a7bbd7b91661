"""Keeping a worker's journal small."""

from resledger.projections.drift import doubts, timing
from resledger.projections.drift.changes import LONGEST_BLUR
from resledger.projections.drift.watch import Watch, size_of
from resledger.projections.fold.facts import Worker
from resledger.projections.fold.log_point import LogPoint


def trim(watch: Watch, offset: int, at: int, worker: Worker, settled: bool) -> None:
    """Drop the entries that no report still to be judged can need.

    `settled`: this report has just agreed in every series.
    """
    journal, state = watch.journal, watch.state
    drifting = False
    if not settled:
        drifting = bool(state.pending)
        for series in state.series:
            judged: LogPoint = series.judged
            drifting = drifting or series.run is not None
            is_live = at - series.reported_at <= timing.BACKFILL or series.run is not None
            if judged.offset < offset and is_live:
                offset, at = judged.offset, min(at, judged.at)
        for change in state.changes[-2:]:
            if not change.confirmed and at - change.since.at <= LONGEST_BLUR:
                offset, at = min(offset, change.since.offset), min(at, change.since.at)
    margin = 2 * (timing.allowance(state.timing, "charged") or timing.NEAR)
    recent = since = at - margin
    if worker.frozen_since is not None:
        since = min(since, worker.frozen_since.at - margin)
    thaws = journal.thaws
    for thaw in thaws:
        if thaw.ended is None or thaw.ended.at >= recent or thaw.point.offset > offset:
            since = min(since, thaw.froze.at - margin)
    if thaws and settled and since == recent and thaws[-1].agreed:
        thaws.clear()
    entries, count = journal.entries, 0
    for entry in entries:
        entry_at: int = entry.at
        if entry_at >= since or (not settled and entry.offset > offset):
            break
        count += 1
        watch.size -= size_of(entry)
    if count:
        journal.kept_after = max(journal.kept_after, entries[count - 1].offset)
        del entries[:count]
    if since < recent and not drifting:  # It agrees, so it took none of the skipped ticks.
        for number in reversed(range(len(entries))):
            entry = entries[number]
            if entry.samples and entry.frozen and entry.at < recent:
                watch.size -= size_of(entries.pop(number))
    if journal.doubts or journal.early:
        doubts.forget(journal, since)


def make_room(watch: Watch, most: int) -> None:
    journal, count = watch.journal, 0
    while watch.size > most // 2:
        watch.size -= size_of(journal.entries[count])
        count += 1
    last = journal.entries[count - 1]
    journal.lost, journal.kept_after = LogPoint(last.offset, last.at), last.offset
    del journal.entries[:count]
    doubts.forget(journal, last.at)
