"""Everything derived from one partition of the log: the live fold, checked by the rebuild."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import fields
from datetime import datetime
from types import FunctionType
from typing import Any, Final, cast, final

from resledger.projections.drift.detector import Drift
from resledger.projections.fold import rules, serialize
from resledger.projections.fold.arithmetic import minus
from resledger.projections.fold.facts import NEVER, Worker
from resledger.projections.fold.fixed_point import exact_all
from resledger.projections.fold.log_point import LogPoint
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.rebuild import Rebuild, RebuiltWorker
from resledger.projections.fold.topology import Topology
from resledger.projections.shard.changes import ChangedWorkers
from resledger.projections.shard.outbox import Outbox
from resledger.schemas.batch import EventBatch
from resledger.schemas.events import Round, Rusage, TopologyEvent, WorkerDeclared, WorkerEvent
from resledger.schemas.rows import FindingRow, RemovedRow, ResolvedFindingRow, RoundRow
from resledger.schemas.times import as_datetime

KEPT_ROUNDS: Final = 1000
KEPT_FINDINGS: Final = 1000
KEPT_REMOVED: Final = 1000
JOBS_PER_FINDING: Final = 100


@final
class Shard:
    def __init__(self, partition: int = 0) -> None:
        self.partition = partition
        self.offset = 0  # The next one to fold.
        self.latest_at = NEVER  # Of any event folded.
        self.pools: dict[str, Pool] = {}
        self.rebuild = Rebuild()
        self.drift = Drift(partition)
        self.counts: Counter[str] = Counter()
        self.rounds: dict[tuple[datetime, int], RoundRow] = {}
        self.findings: deque[FindingRow] = deque(maxlen=KEPT_FINDINGS)
        self.overloads: dict[str, dict[str, LogPoint]] = {}  # Since when, by worker and resource.
        self.corrections = 0  # By this process.
        self.outbox = Outbox()
        self.forgotten: dict[str, RemovedRow] = {}  # The last workers that rule 10 forgot.
        self.changed = ChangedWorkers()
        self.memos: dict[str, Any] = {}  # What tables have derived from it, by table.
        self.resolved_findings: list[ResolvedFindingRow] = []  # As its stream worker saw them.

    def changed_since(self, offset: int) -> set[str] | None:
        """The workers whose rows the records from that offset on may have changed, if known."""
        if self.drift.evicted:
            self.changed.note(self.drift.evicted, self.offset - 1)
            self.drift.evicted.clear()
        if offset >= self.offset:
            return set() if offset == self.offset else None
        return self.changed.since(offset, self.pools)

    def apply(self, offset: int, event: WorkerEvent | Round) -> rules.Refusal:
        at = event.at
        self.latest_at = max(self.latest_at, at)
        if type(event) is Round:
            refusal = self._round(offset, event)
            self.rebuild.witness.after_round(at)
            return refusal
        event = cast(WorkerEvent, event)
        self.rebuild.apply(offset, event)
        name = event.worker
        pool = self.pools.get(name)
        if pool is None:
            pool = self.pools[name] = Pool(Worker(), {}, self.counts)
        watch = self.drift.before(event, pool)
        refusal = rules.apply(pool.worker, offset, event, pool)
        self.drift.after(watch, offset, event, pool, refusal)
        shifted = pool.shifted
        if shifted or type(event) is not Rusage:  # Most ticks change nothing.
            self.outbox.add(name)
            if pool.worker.declared is not None:
                changed = pool.resources() if type(event) is WorkerDeclared else shifted
                self._note_overloads(name, pool, changed, offset, at)
            shifted.clear()
        return refusal

    def _note_overloads(
        self, name: str, pool: Pool, resources: list[str], offset: int, at: int
    ) -> None:
        began, last = self.overloads.get(name), ""
        for resource in resources:
            if resource is last:  # As for each of a tick's samples.
                continue
            last = resource
            if pool.is_overloaded(resource):
                if began is None:
                    began = self.overloads[name] = {}
                if resource not in began:
                    began[resource] = LogPoint(offset, at)
            elif began:
                began.pop(resource, None)
        if began is not None and not began:
            del self.overloads[name]

    def _round(self, offset: int, marker: Round) -> rules.Refusal:
        at = as_datetime(marker.at)
        if (at, marker.round) in self.rounds:
            if self.partition == 0:  # Every partition sees it, and the counts are summed.
                self.counts["ignored-round-repeated"] += 1
            return "ignored-round-repeated"
        self.rebuild.derive(marker.at)
        listed = frozen = 0
        wrong: list[str] = []
        for name, rebuilt in self.rebuild.workers.items():
            pool = self.pools.get(name)
            if rebuilt.worker.is_machine:
                listed += rebuilt.worker.listed
                frozen += rebuilt.worker.frozen
            if pool is None or not _may_stand(pool, rebuilt):
                wrong.append(name)
        for name in sorted(self.pools.keys() - self.rebuild.workers.keys()):
            if rules.is_forgotten(self.pools[name].worker, marker.at):
                self._forget(name, offset)
            else:
                wrong.append(name)
        for name in sorted(wrong):
            self._correct(name, offset, marker)
        judged = self.drift.round(offset, marker.at, self.pools)
        self.outbox.add_all(judged)
        self.changed.note(wrong + judged, offset)
        self.rounds[at, marker.round] = RoundRow(at, marker.round, listed, frozen, len(wrong))
        if len(self.rounds) > KEPT_ROUNDS:
            del self.rounds[next(iter(self.rounds))]
        return None

    def _forget(self, name: str, offset: int) -> None:
        self.forgotten.pop(name, None)
        self.forgotten[name] = removed_row(name, self.pools.pop(name).worker)
        self.drift.forget(name)
        changed = [name]
        if len(self.forgotten) > KEPT_REMOVED:
            changed.append(self.forgotten.pop(next(iter(self.forgotten))).worker)
        self.changed.note(changed, offset)

    def _correct(self, name: str, offset: int, marker: Round) -> None:
        pool = self.pools.pop(name, None) or Pool(Worker(), {}, self.counts)
        rebuilt = self.rebuild.workers.get(name)
        if rebuilt:
            copy = serialize.restore(serialize.save(rebuilt.worker))
            self.pools[name] = Pool(copy, rebuilt.in_use, self.counts)
            if rebuilt.worker.declared:
                resources = [*self.overloads.get(name, ()), *self.pools[name].resources()]
                self._note_overloads(name, self.pools[name], resources, offset, marker.at)
        self.outbox.add(name)
        self.corrections += 1
        kind, jobs, detail = _describe(pool, rebuilt or RebuiltWorker(Worker()))
        self.findings.append(
            FindingRow(
                name,
                kind,
                self.partition,
                offset,
                as_datetime(marker.at),
                tuple(jobs[:JOBS_PER_FINDING]),
                f"round {marker.round} replaced the live state: {detail}",
            )
        )


def removed_row(name: str, worker: Worker) -> RemovedRow:
    return RemovedRow(name, as_datetime(worker.status_at), worker.reason, worker.kind)


def _may_stand(pool: Pool, rebuilt: RebuiltWorker) -> bool:
    """A worker is left alone when both agree that it is frozen, or on everything."""
    return (pool.worker.frozen and rebuilt.worker.frozen) or (
        pool.has_totals(rebuilt.sums) and pool.worker == rebuilt.worker
    )


def _describe(pool: Pool, rebuilt: RebuiltWorker) -> tuple[str, list[str], str]:
    live, right = pool.worker, rebuilt.worker
    jobs = sorted(
        job for job in live.jobs | right.jobs if live.jobs.get(job) != right.jobs.get(job)
    )
    details = [
        *_errors("in_use", minus(pool.in_use, rebuilt.in_use)),
        *_errors("reserved", minus(pool.reserved, rebuilt.sums.reserved)),
        *[
            f"{fact.name} differed"
            for fact in fields(Worker)
            if getattr(live, fact.name) != getattr(right, fact.name)
        ],
    ]
    kind = "job-corrected" if jobs else "worker-corrected" if live != right else "pool-corrected"
    return kind, jobs, ", ".join(details)


def _errors(figure: str, differences: dict[str, int]) -> list[str]:
    return [f"{figure} {name} was off by {by:+}" for name, by in exact_all(differences).items()]


def fold_batch(part: Shard | Topology, batch: EventBatch) -> int:
    """Fold a batch, and return how many of its events were applied."""
    if batch.events and batch.events[0][0] < part.offset:
        raise AssertionError(f"offset {batch.events[0][0]} of {batch.partition} is already folded")
    applied = 0
    if isinstance(part, Shard):  # Decoding checked each event's place.
        part.rebuild.witness.expect(batch)
        for offset, event in batch.events:
            applied += part.apply(offset, cast("WorkerEvent | Round", event)) is None
    else:
        for offset, event in batch.events:
            applied += part.apply(offset, cast(TopologyEvent, event)) is None
    for rejected in batch.rejected:
        part.counts[f"rejected-{rejected.reason}"] += 1
    part.offset = batch.end
    return applied


def count_rejected(counts: Iterable[tuple[str, int]]) -> int:
    return sum(count for reason, count in counts if reason.startswith("rejected-"))


def is_compiled() -> bool:
    return not isinstance(fold_batch, FunctionType)
