"""Polling Slurm and publishing what changed."""

import asyncio
import logging
import time
from dataclasses import dataclass
from itertools import count
from typing import Final, Self

from resledger.projections.fold.facts import NEVER
from resledger.schemas.errors import BadInput
from resledger.schemas.events import Event, Round, SchedulerStarted, TopologyEvent
from resledger.schemas.times import HOUR, Micros, now
from resledger.streams.bridges.slurm import commands, counters, definitions, scontrol
from resledger.streams.bridges.slurm.accounting import Accountant
from resledger.streams.bridges.slurm.commands import Config, PollFailed
from resledger.streams.bridges.slurm.counters import Counters, read_counters
from resledger.streams.bridges.slurm.model import Snapshot
from resledger.streams.bridges.slurm.runs import SeenRuns, forget_runs, note_told
from resledger.streams.bridges.slurm.sampler import Sampler
from resledger.streams.bridges.slurm.spelling import optional
from resledger.streams.bridges.slurm.translate import Context, Translator
from resledger.streams.bridges.told import Told, publish, recall
from resledger.streams.log.protocol import Log, Storage

logger = logging.getLogger(__name__)

_WAIT_FOR_RECORD: Final = 24 * HOUR
# A site with many associations takes long to print them. They get a fiftieth of the time at most.
_COUNTERS_REST: Final = 50
_UNREADABLE: Final = (BadInput, KeyError, ValueError)


@dataclass(frozen=True)
class Intervals:
    poll_every: float
    resync_every: float
    sample_every: float  # 0 takes no samples.
    polls: int | None


async def follow(storage: Storage, intervals: Intervals) -> None:
    """If it was to stop after some polls and the last one failed, that failure is raised."""
    bridge = await _Bridge.recalling(storage, intervals)
    failure: PollFailed | None = None
    for number in count(1):
        began, failed_before = time.monotonic(), failure
        failure = await bridge.poll(number)
        if failure and not failed_before:
            logger.warning("%s. The nodes are RECONCILING until Slurm answers.", failure)
        elif not failure and (failed_before or number == 1):
            logger.info("Slurm answers. Publishing to %s.", storage.log.address)
        if number == intervals.polls:
            break
        await asyncio.sleep(began + intervals.poll_every - time.monotonic())
    if failure:
        raise failure


class _Bridge:
    @classmethod
    async def recalling(cls, storage: Storage, intervals: Intervals) -> Self:
        told, topology = await recall(storage)
        dates = {
            name: one.at for (kind, name), one in topology.latest.items() if kind == "scheduler"
        }
        # In a log with no note, from the last report, or else from the end of what was imported.
        workers = told.workers.values()
        heard = [one.reported_at for one in workers], [one.heard_at for one in workers], [now()]
        read_until = dates.get("accounting") or next(
            max(some) for some in heard if max(some, default=NEVER) > 0
        )
        seen: SeenRuns = {}
        accountant = Accountant(read_until, seen)
        await accountant.recall(storage)
        for worker in workers:
            for job in worker.jobs.values():
                note_told(seen, worker.name, job, job.started_at)
        return cls(storage.log, told, seen, accountant, intervals, dates.get("controller", NEVER))

    def __init__(
        self,
        log: Log,
        told: Told,
        seen: SeenRuns,
        accountant: Accountant,
        intervals: Intervals,
        booted: int,
    ) -> None:
        self._log, self._told, self._intervals, self._booted = log, told, intervals, booted
        self._seen, self._accountant = seen, accountant
        self._translator = Translator(told, seen)
        self._sampler = Sampler(intervals.sample_every)
        self._counters = Counters()
        self._distrusted: set[str] = set()
        self._resync_at = self._counters_at = 0.0

    async def poll(self, number: int) -> PollFailed | None:
        everything, translator = time.monotonic() >= self._resync_at, self._translator
        try:
            config, snapshot, events = await self._read(everything)
        except PollFailed as failure:
            self._resync_at = self._counters_at = 0
            await publish(self._log, [*translator.lost_contact(now()), Round(now(), number)])
            return failure
        if everything:
            self._resync_at = time.monotonic() + self._intervals.resync_every
        await publish(self._log, events)
        if config.has_accounting:
            async for records in self._accountant.news(translator.at, everything):
                # A record would bring a deleted node back.
                deleted = sorted({one.worker for one in records} - self._told.workers.keys())
                removals = [e for name in deleted for e in self._told.remove(translator.at, name)]
                await publish(self._log, [*records, *removals])
            await publish(self._log, self._accountant.progress())
        forget_runs(self._seen, translator.at - _WAIT_FOR_RECORD * config.has_accounting)
        samples = await self._sampler.sample(snapshot, config.is_privileged, translator.at)
        await publish(self._log, [*samples, Round(max(now(), translator.at), number)])
        return None

    async def _read(self, everything: bool) -> tuple[Config, Snapshot, list[Event]]:
        config = await commands.read_config()
        if everything:
            await commands.check_visibility(config)
        earlier = None
        if (began := time.monotonic()) >= self._counters_at:
            earlier = await self._read_counters(config)
            self._counters_at = began + _COUNTERS_REST * (time.monotonic() - began)
        at = now()
        snapshot, claims = await commands.take_snapshot(self._distrusted)
        if earlier and earlier.by_name:
            await self._read_counters(config)
        partitions = await commands.show("partition")
        defined = self._define(config, snapshot, partitions, await commands.show("reservation"))
        hidden = definitions.hidden_nodes(snapshot, defined)
        if snapshot.doubts.keys() <= snapshot.nodes.keys():
            defined.append(definitions.order(snapshot, hidden))
        partition_qos = {
            fields["PartitionName"]: qos
            for fields, _ in scontrol.records(partitions, "PartitionName")
            if (qos := optional(fields.get("QoS")))
        }
        observed = counters.observe(self._counters, earlier, snapshot, claims, partition_qos)
        running = {id_ for worker in self._told.workers.values() for id_ in worker.jobs}
        vanished = running - snapshot.jobs.keys() - snapshot.unreadable.keys()
        ends = await self._accountant.ends(vanished) if config.has_accounting else {}
        # Nothing below can fail, so what is taken as told does get published.
        context = Context(observed, hidden, ends)
        events = list(self._translator.translate(snapshot, at, everything, context))
        topology = self._told.define(self._translator.at, defined)
        if config.booted and config.booted > self._booted:
            self._booted = config.booted
            topology.insert(0, SchedulerStarted(Micros(config.booted)))
        return config, snapshot, [*topology, *events]

    async def _read_counters(self, config: Config) -> Counters | None:
        try:
            self._counters = await read_counters(config)
        except (*_UNREADABLE, PollFailed) as error:
            logger.warning("Licenses and limits go unjudged: %r.", error)
            return None
        return self._counters

    def _define(
        self, config: Config, snapshot: Snapshot, partitions: str, reservations: str
    ) -> list[TopologyEvent]:
        parents, told = self._counters.parents, self._told.defined
        try:
            return [
                *definitions.accounts(parents),
                *definitions.partitions(partitions, config, parents),
                *definitions.reservations(reservations, config, parents, snapshot, told),
            ]
        except _UNREADABLE as error:
            logger.warning("The definitions stay as they were: %r is not as expected.", error)
            return list(told.values())
