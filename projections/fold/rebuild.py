"""The rebuild projector: pools derived from the log alone, by summing.

It never sees the live fold. It applies each record to facts of its own as the record passes,
so its memory does not grow between rounds, and at a round it sums the workers that changed.
"""

from collections import Counter
from typing import final

from resledger.projections.fold import rules
from resledger.projections.fold.arithmetic import Sums, sum_jobs
from resledger.projections.fold.facts import Worker
from resledger.schemas.batch import EventBatch
from resledger.schemas.events import WorkerEvent


class Witness:
    """Reads the projector's facts as they change, to need none of its own. It must not raise."""

    def expect(self, batch: EventBatch) -> None: ...

    def before(self, event: WorkerEvent, worker: Worker) -> None: ...

    def after(self, offset: int, event: WorkerEvent, refusal: rules.Refusal) -> None: ...

    def after_round(self, at: int) -> None: ...


@final
class RebuiltWorker:
    __slots__ = ("changed", "frozen_pool", "sums", "worker")

    def __init__(self, worker: Worker, frozen_pool: dict[str, int] | None = None) -> None:
        self.worker = worker
        self.frozen_pool = frozen_pool
        self.sums = Sums()  # At the last round.
        self.changed = True  # Since then.

    @property
    def in_use(self) -> dict[str, int]:
        return self.sums.charged if self.frozen_pool is None else self.frozen_pool


@final
class Rebuild:
    def __init__(self) -> None:
        self.workers: dict[str, RebuiltWorker] = {}
        self.witness = Witness()
        self._listener = rules.ChargeListener(Counter())

    def apply(self, offset: int, event: WorkerEvent) -> rules.Refusal:
        rebuilt = self.workers.get(name := event.worker)
        if rebuilt is None:
            rebuilt = self.workers[name] = RebuiltWorker(Worker())
        worker, rebuilt.changed = rebuilt.worker, True
        self.witness.before(event, worker)
        refusal = rules.apply(worker, offset, event, self._listener)
        self.witness.after(offset, event, refusal)
        if worker.frozen_since is None:
            rebuilt.frozen_pool = None
        elif rebuilt.frozen_pool is None:
            rebuilt.frozen_pool = sum_jobs(worker).charged
        return refusal

    def derive(self, round_at: int) -> None:
        for name, rebuilt in list(self.workers.items()):
            if rules.is_forgotten(rebuilt.worker, round_at):
                del self.workers[name]
            elif rebuilt.changed:
                rebuilt.sums, rebuilt.changed = sum_jobs(rebuilt.worker), False
