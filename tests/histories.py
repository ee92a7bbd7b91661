"""Asking history's questions of some events, with no log."""

from resledger.projections.history.question import Asked
from resledger.schemas.batch import EventBatch
from resledger.schemas.events import TopologyEvent
from resledger.schemas.position import TOPOLOGY
from resledger.streams.history.local import empty_history


def feed(history, events, writes=()):
    """It writes its files, and merges them, after the events with these numbers."""
    for number, one in enumerate(events):
        partition = TOPOLOGY if isinstance(one, TopologyEvent) else 0
        offset = history.position[partition]
        history.apply(EventBatch(partition, [(offset, one)], [], offset + 1))
        if number in writes:
            history.histories[0].write()
            history.histories[0].merge()
    return history


def answer(question, events, writes=(), **asked):
    with empty_history(drift=question.needs_drift) as history:
        return feed(history, events, writes).ask(question, Asked(**asked))
