"""What a worker's removal does to its episodes.

No report will come to end them, so they are shown as ended, and marked as not seen to heal. Their
runs are left as they are. If the worker returns with its leak, the next report extends the run,
and the episode is open again with the cause that it had. If it returns healthy, the mark stays,
since a counter that was made afresh says nothing of the old one.
"""

from resledger.projections.drift.state import Comparison, Removal, Run
from resledger.projections.fold.rules import MAX_SKEW
from resledger.schemas.events import WorkerStatus


def note_status(state: Comparison, event: WorkerStatus) -> None:
    if event.status == "REMOVED":
        state.removal = Removal(event.at, event.at + MAX_SKEW)
    elif (removal := state.removal) and event.at <= removal.grace_until:
        state.removal = Removal(removal.at, max(removal.at, event.at - 1))


def ended_by_removal(state: Comparison, run: Run, resolved_at: int | None) -> int | None:
    """When, if it was. `resolved_at` is the date of the report that ended the run, if any."""
    removal = state.removal
    if removal is None or run.first_seen > removal.at or run.last_seen > removal.grace_until:
        return None
    healed_before = resolved_at is not None and resolved_at < removal.at
    return None if healed_before else max(removal.at, run.last_seen)
