"""Keeping a worker's journal small."""

from resledger.projections.drift import doubts, timing
from resledger.projections.drift.changes import LONGEST_BLUR
from resledger.projections.drift.watch import Watch, size_of
from resledger.projections.fold.facts import Worker
from resledger.projections.fold.log_point import LogPoint


def trim(watch: Watch, offset: int, at: int, worker: Worker) -> None:
    """Drop the entries that no report still to be judged can need."""
    journal, state = watch.journal, watch.state
    drifting = bool(state.pending)
    for series in state.series:
        judged: LogPoint = series.judged
        drifting = drifting or series.run is not None
        if judged.offset < offset and (at - series.reported_at <= timing.BACKFILL or series.run):
            offset, at = judged.offset, min(at, judged.at)
    for change in state.changes[-2:]:
        if not change.confirmed and at - change.since.at <= LONGEST_BLUR:
            offset, at = min(offset, change.since.offset), min(at, change.since.at)
    margin = 2 * (timing.allowance(state.timing, "charged") or timing.NEAR)
    recent = since = at - margin
    if worker.frozen_since is not None:
        since = min(since, worker.frozen_since.at - margin)
    for thaw in journal.thaws:
        if thaw.ended is None or thaw.ended.at >= recent or thaw.point.offset > offset:
            since = min(since, thaw.froze.at - margin)
    entries, count = journal.entries, 0
    for entry in entries:
        if entry.offset > offset or entry.at >= since:
            break
        count += 1
        watch.size -= size_of(entry)
    if count:
        journal.kept_after = max(journal.kept_after, entries[count - 1].offset)
        del entries[:count]
    if since < recent and not drifting:  # It agrees, so it took none of the skipped ticks.
        entries[:] = [
            one for one in entries if not (one.frozen and one.samples and one.at < recent)
        ]
        watch.size = sum([size_of(entry) for entry in entries])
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
