"""The workers' facts alone, for a projection that needs no pools."""

from collections import Counter
from typing import final

from resledger.projections.fold import rules
from resledger.projections.fold.facts import Worker
from resledger.schemas.events import WorkerEvent


@final
class FactTracker:
    """Of one partition of the log."""

    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self._listener = rules.ChargeListener(Counter())

    def apply(self, offset: int, event: WorkerEvent) -> rules.Refusal:
        worker = self.workers.get(event.worker)
        if worker is None:
            worker = self.workers[event.worker] = Worker()
        return rules.apply(worker, offset, event, self._listener)

    def forget_removed(self, round_at: int) -> None:
        for name in [
            name for name, one in self.workers.items() if rules.is_forgotten(one, round_at)
        ]:
            del self.workers[name]
