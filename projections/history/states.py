"""Each worker's status and capacity over time."""

from typing import Final, NamedTuple

from resledger.projections.fold.facts import Worker
from resledger.projections.history.billing import Row

_STATES: Final = {"OK": "idle", "CLOSED": "drained", "UNAVAIL": "down"}


class State(NamedTuple):
    since: int
    status: str
    state: str  # What the capacity that no job holds counts as.
    reason: str | None
    capacity: dict[str, int]


def note_state(
    states: dict[str, State], name: str, worker: Worker, at: int, rows: list[Row]
) -> None:
    old = states.pop(name, None)
    at = max(at, old.since) if old else at
    if worker.status in _STATES:
        state, reason = _STATES[worker.status], worker.reason
    else:  # Reconciling says that the figures are in doubt, and not that the worker has changed.
        state, reason = (old.state, old.reason) if old else ("idle", None)
    new = State(at, worker.status, state, reason, worker.capacity)
    if old and old[1:] == new[1:]:
        new = old
    elif old and old.since < at:
        rows += state_rows(name, old, at, False)
    if worker.status != "REMOVED":
        states[name] = new


def state_rows(name: str, state: State, end: int, ongoing: bool) -> list[Row]:
    head = name, state.status, state.state, state.reason, state.since, end, ongoing
    return [(*head, *part) for part in state.capacity.items() or [(None, None)]]
