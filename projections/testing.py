"""A gate for a scheduler's own tests."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from resledger.projections.drift import sentences
from resledger.projections.drift.faults import group
from resledger.projections.drift.mistakes import HARMLESS
from resledger.projections.drift.verdict import WHOLE_JOURNAL, Audit, Scope, Tally, conclude
from resledger.projections.ledger import Ledger
from resledger.schemas.events import Event
from resledger.schemas.json_form import as_event
from resledger.schemas.times import spelling

_SHOWN: Final = 10


def audit_events(events: Iterable[Event | Mapping[str, Any]]) -> Audit:
    """What `resledger audit` finds in these typed events or JSON objects."""
    tally, ledger = Tally(Scope()), Ledger()
    tally.follow(ledger.shards[0].drift, WHOLE_JOURNAL)
    ledger.fold(map(as_event, events))
    tally.close(ledger.shards[0].drift, ledger.shards[0].pools)
    return conclude(tally, 0)


def assert_no_drift(events: Iterable[Event | Mapping[str, Any]], *, min_reports: int = 1) -> Audit:
    """Raise `AssertionError` if there is drift, or too little was judged to tell."""
    __tracebackhide__ = True  # So pytest points at the caller.
    audit = audit_events(events)
    faults = group([one for one in audit.episodes if one.cause != HARMLESS])
    spell, lines = spelling(sentences.moments(faults)), []
    for fault in faults[:_SHOWN]:
        lines.append(
            f"{', '.join(fault.workers)} drifted by {sentences.peaks(fault)} since "
            f"{spell(fault.first_seen)}: {fault.shared.cause}. {sentences.sentence(fault, spell)}"
        )
        if len(fault.steps) > 1:
            lines += [f"  {sentences.step_sentence(one, spell)}" for one in fault.steps[:_SHOWN]]
    if len(faults) > _SHOWN:
        lines.append(f"And {len(faults) - _SHOWN:,} more.")
    if audit.reports_compared < min_reports:
        compared = sentences.counted(audit.reports_compared, "report")
        lines.append(f"Compared {compared}, and the test needs at least {min_reports:,}.")
    if lines or audit.reports_unjudged:
        raise AssertionError("\n".join([*lines, *sentences.caveats(audit)]))
    return audit
