"""Auditing a source from its history if it has any, and else by a replay."""

from resledger.projections.drift.verdict import Audit, conclude
from resledger.projections.history.audit import AUDIT, scope_of
from resledger.projections.history.question import Asked
from resledger.streams.history.folder import has_history
from resledger.streams.history.local import open_history
from resledger.streams.replay import auditing
from resledger.streams.replay.reader import LogSource, Source
from resledger.streams.replay.replay import WHOLE_LOG, ReplayBound


async def audit(source: Source, asked: Asked, bound: ReplayBound) -> Audit:
    if not (
        isinstance(source, LogSource) and bound == WHOLE_LOG and has_history(source.log.address)
    ):
        return await auditing.audit(source, scope_of(asked), bound)
    async with open_history(source, workers=asked.workers) as history:
        tally, rejected = history.ask(AUDIT, asked)
        reached = history.position
    await auditing.look_closer(source.between(dict.fromkeys(reached, 0), reached), tally, bound)
    return conclude(tally, rejected)
