"""The rebuild projector: pools derived from the log alone, by summing.

It never sees the live fold. It applies each record to facts of its own as the record passes,
so its memory does not grow between rounds, and at a round it sums the workers that changed.
"""

from collections import Counter
from typing import final

from resledger.projections.fold import rules
from resledger.projections.fold.arithmetic import sum_jobs
from resledger.projections.fold.facts import Worker
from resledger.schemas.events import WorkerEvent


@final
class Derived:
    __slots__ = ("changed", "in_use", "reserved", "worker")

    def __init__(self, worker: Worker, in_use: dict[str, int]) -> None:
        self.worker = worker
        self.in_use = in_use
        self.reserved: dict[str, int] = {}
        self.changed = True  # Since the last round.


@final
class Rebuild:
    def __init__(self) -> None:
        self.workers: dict[str, Derived] = {}
        self._books = rules.Books(Counter())

    def apply(self, offset: int, event: WorkerEvent) -> rules.Refusal:
        derived = self.workers.get(event.worker)
        if derived is None:
            derived = self.workers[event.worker] = Derived(Worker(), {})
        worker, derived.changed = derived.worker, True
        was_frozen = worker.frozen_since is not None
        refusal = rules.apply(worker, offset, event, self._books)
        if worker.frozen_since is not None and not was_frozen:
            derived.in_use = sum_jobs(worker).charged
        return refusal

    def derive(self, round_at: int) -> None:
        for name, derived in list(self.workers.items()):
            if rules.is_forgotten(derived.worker, round_at):
                del self.workers[name]
            elif derived.changed:
                sums, derived.changed = sum_jobs(derived.worker), False
                derived.reserved = sums.reserved
                if not derived.worker.frozen:
                    derived.in_use = sums.charged
