"""Reports that a bridge could not make, so that an audit can say what it did not judge."""

from typing import Final

from resledger.projections.drift.state import Comparison, Withheld
from resledger.projections.fold.facts import NEVER
from resledger.schemas.events import ReportWithheld
from resledger.schemas.rows import WithheldRow
from resledger.schemas.times import as_datetime

_KEPT_REASONS: Final = 16  # For each worker.


def note_withheld(state: Comparison, event: ReportWithheld) -> None:
    first, last, count = state.withheld.pop(event.reason, (event.at, event.at, 0))
    state.withheld[event.reason] = Withheld(min(first, event.at), max(last, event.at), count + 1)
    if len(state.withheld) > _KEPT_REASONS:
        del state.withheld[next(iter(state.withheld))]


def withheld_rows(worker: str, state: Comparison) -> list[WithheldRow]:
    reported_at = max((one.reported_at for one in state.series), default=NEVER)
    return [
        WithheldRow(worker, reason, as_datetime(first), as_datetime(last), n, last >= reported_at)
        for reason, (first, last, n) in sorted(state.withheld.items())
    ]
