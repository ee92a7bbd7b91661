"""The rebuild projector: pools derived from the log alone, by summing.

It never sees the live fold. It applies each record to facts of its own as the record passes,
so its memory does not grow between rounds, and at a round it sums the workers that changed.
"""

from collections import Counter

from msgspec import Struct

from resledger.projections import rules
from resledger.projections.facts import Worker
from resledger.schemas.events import WorkerEvent, WorkerStatus


class Derived(Struct, gc=False):
    worker: Worker
    in_use: dict[str, int] = {}
    reserved: dict[str, int] = {}


class Rebuild:
    def __init__(self) -> None:
        self.workers: dict[str, Derived] = {}
        self._changed: set[str] = set()
        self._unlisted: set[str] = set()
        self._books = rules.Books(Counter())

    def add(self, name: str, derived: Derived) -> Derived:
        self.workers[name] = derived
        self._changed.add(name)
        return derived

    def apply(self, offset: int, event: WorkerEvent) -> rules.Refusal:
        derived = self.workers.get(event.worker) or self.add(event.worker, Derived(Worker()))
        worker = derived.worker
        self._changed.add(event.worker)
        was_frozen = worker.frozen_since is not None
        refusal = rules.apply(worker, offset, event, self._books)
        if type(event) is WorkerStatus and worker.frozen and not was_frozen:
            derived.in_use = worker.sum_charges()
        return refusal

    def derive(self, round_at: int) -> None:
        for name in self._changed:
            derived = self.workers[name]
            derived.reserved = derived.worker.sum_reservations()
            if not derived.worker.frozen:
                derived.in_use = derived.worker.sum_charges()
            if derived.worker.listed:
                self._unlisted.discard(name)
            else:
                self._unlisted.add(name)
        self._changed.clear()
        for name in list(self._unlisted):
            if rules.is_forgotten(self.workers[name].worker, round_at):
                self._unlisted.remove(name)
                del self.workers[name]
