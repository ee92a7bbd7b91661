"""What a bridge has told the log, so that it says only what has changed.

A bridge states what the scheduler holds now, and each method gives the events that bring the log
there. After a restart, `recall` reads back what an earlier run told, so that a job or a worker
which went in the meantime is ended, and one that stayed is not started again.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from msgspec.structs import asdict, replace

from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.topology import Topology, subject
from resledger.projections.ledger import Ledger
from resledger.projections.shard.shard import Shard
from resledger.projections.tables.catalog import JOBS, pool_row
from resledger.projections.tables.query import Query, Table
from resledger.schemas.events import (
    Amounts,
    Devices,
    Event,
    JobFinished,
    JobResized,
    JobStarted,
    Kind,
    ListedJob,
    PartitionDefined,
    PartitionRemoved,
    ReservationDefined,
    ReservationRemoved,
    Resync,
    Status,
    TopologyEvent,
    WorkerDeclared,
    WorkerStatus,
)
from resledger.schemas.position import TOPOLOGY
from resledger.schemas.rows import Row
from resledger.schemas.times import Micros, micros
from resledger.streams.log.protocol import Log, Storage
from resledger.streams.log.routing import to_messages
from resledger.streams.replay.answer import answer
from resledger.streams.replay.reader import LogSource
from resledger.streams.replay.replay import Moment, replay

_RESIZED: Final = [name for name in JobResized.__struct_fields__ if name not in ("at", "worker")]


@dataclass
class ToldWorker:
    name: str
    declared: tuple[Amounts, Devices | None, Kind] | None = None
    status: tuple[Status, str | None] | None = None
    jobs: dict[str, ListedJob] = field(default_factory=dict)
    # As the log stood when the bridge started.
    heard_at: int = NEVER
    reported_at: int = NEVER

    def declare(
        self, at: Micros, capacity: Amounts, devices: Devices | None = None, kind: Kind = "machine"
    ) -> list[Event]:
        before, self.declared = self.declared, (capacity, devices or None, kind)
        return [] if before == self.declared else [WorkerDeclared(at, self.name, *self.declared)]

    def set_status(self, at: Micros, status: Status, reason: str | None = None) -> list[Event]:
        before, self.status = self.status, (status, reason)
        return [] if before == self.status else [WorkerStatus(at, self.name, status, reason)]

    def hold(self, at: Micros, job: ListedJob) -> list[Event]:
        """A start, dated by the job itself, or else a resize at `at` if it has changed."""
        before, self.jobs[job.job] = self.jobs.get(job.job), job
        if before is None:
            stated = asdict(job)
            return [JobStarted(stated.pop("started_at") or at, self.name, **stated)]
        size = {name: getattr(job, name) for name in _RESIZED}
        # A recalled job does not say what it is billed. The next resync will.
        if replace(before, **size) == replace(before, billed=before.billed or job.billed):
            return []
        return [JobResized(at, self.name, **size)]

    def finish(self, at: Micros, job: str) -> list[Event]:
        if (before := self.jobs.pop(job, None)) is None:
            return []
        return [JobFinished(max(at, before.started_at or at), self.name, job)]

    def resync(self, at: Micros) -> list[Event]:
        return [Resync(at, self.name, True, tuple(self.jobs.values()))]

    def forget_level(self) -> None:
        """The declaration and the status will be told again, which bounds the harm of a loss."""
        self.declared = self.status = None


@dataclass
class Told:
    workers: dict[str, ToldWorker] = field(default_factory=dict)
    defined: dict[tuple[str, str], TopologyEvent] = field(default_factory=dict)  # Dated 0.

    def worker(self, name: str) -> ToldWorker:
        if name not in self.workers:
            self.workers[name] = ToldWorker(name)
        return self.workers[name]

    def remove(self, at: Micros, name: str) -> list[Event]:
        """Its jobs finish first, or they would count as lost."""
        worker = self.workers.pop(name, None) or ToldWorker(name)
        ends = [event for job in list(worker.jobs) for event in worker.finish(at, job)]
        return [*ends, WorkerStatus(at, name, "REMOVED")]

    def define(self, at: Micros, definitions: Iterable[TopologyEvent]) -> list[Event]:
        """These, dated 0, are all the partitions and reservations. Nothing else is ever removed."""
        stated = {subject(event): event for event in definitions}
        events: list[Event] = []
        for key in sorted(self.defined.keys() - stated.keys()):
            if isinstance(self.defined[key], PartitionDefined):
                events.append(PartitionRemoved(at, key[1]))
            elif isinstance(self.defined[key], ReservationDefined):
                events.append(ReservationRemoved(at, key[1]))
            else:
                continue
            del self.defined[key]
        events += [replace(e, at=at) for key, e in stated.items() if self.defined.get(key) != e]
        self.defined |= stated
        return events


async def publish(log: Log, events: Sequence[Event]) -> None:
    await log.append([one for event in events for one in to_messages(event, log.partitions)])


async def recall(storage: Storage) -> tuple[Told, Topology]:
    """It starts from the log's checkpoints, if it has any."""
    ledger, source = Ledger(0), LogSource(storage, await storage.log.ends())
    await replay(source.only([TOPOLOGY]), ledger.apply)
    rows, _ = await answer(source, _RECALLED.query({}), Moment())
    defined: dict[tuple[str, str], TopologyEvent] = {
        key: replace(event, at=0)
        for key, event in ledger.topology.latest.items()
        if not isinstance(event, PartitionRemoved | ReservationRemoved)
    }
    return Told({row.worker: row.told for row in rows}, defined), ledger.topology


class _Recalled(Row, frozen=True):
    worker: str
    told: Any


def _scan(shard: Shard, query: Query[_Recalled], topology: Topology) -> Iterator[_Recalled]:
    for name, pool in query.pools(shard):
        if (facts := pool.worker).listed:
            told = ToldWorker(name, None, (facts.status, facts.reason))
            told.heard_at = facts.latest_at
            told.reported_at = max(facts.reported_at.values(), default=NEVER)
            if facts.declared:
                told.declared = pool_row(name, pool).capacity, facts.devices or None, facts.kind
            told.jobs = _jobs(shard, name, topology)
            yield _Recalled(name, told)


def _jobs(shard: Shard, worker: str, topology: Topology) -> dict[str, ListedJob]:
    facts: Mapping[str, Any] = shard.pools[worker].worker.jobs
    return {
        row.job: ListedJob(
            *(row.job, row.reserved, row.started_at and micros(row.started_at)),
            *(row.account, row.user, row.partition, facts[row.job].devices),
            suspended=row.suspended,
            double_booked=facts[row.job].double_booked,
            qos=row.qos,
            alias=row.alias,
            estimated=facts[row.job].estimated,
        )
        for row in JOBS.scan(shard, JOBS.query({"worker": worker}), topology)
    }


_RECALLED: Final = Table("recalled", _Recalled, ("worker",), _scan)
