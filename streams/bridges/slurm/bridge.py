"""Polling Slurm and publishing what changed."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass
from itertools import count
from typing import Final

from msgspec.structs import replace

from resledger.projections.fold.topology import subject
from resledger.projections.ledger import Ledger
from resledger.schemas.events import (
    Event,
    PartitionDefined,
    PartitionRemoved,
    ReservationDefined,
    ReservationRemoved,
    Round,
    TopologyEvent,
)
from resledger.schemas.position import TOPOLOGY
from resledger.schemas.times import Micros, now
from resledger.streams.bridges.slurm import commands
from resledger.streams.bridges.slurm.translate import Translator
from resledger.streams.log.protocol import Storage
from resledger.streams.log.routing import to_messages
from resledger.streams.replay.reader import LogSource
from resledger.streams.replay.replay import replay

logger = logging.getLogger(__name__)

_JOBS_PER_SAMPLE: Final = 200


@dataclass(frozen=True)
class Intervals:
    poll_every: float
    resync_every: float
    sample_every: float  # 0 takes no samples.
    polls: int | None


class Bridge:
    def __init__(self, storage: Storage, intervals: Intervals) -> None:
        self._storage = storage
        self._log = storage.log
        self._intervals = intervals
        self._defined: dict[tuple[str, str], TopologyEvent] = {}  # Dated 0, to compare.
        self._translator = Translator()
        self._resync_at = self._sample_at = 0.0
        self._unsampled: deque[str] = deque()

    async def run(self) -> None:
        """If it was to stop after some polls and the last one failed, that failure is raised."""
        await self._recall()
        failure: commands.PollFailed | None = None
        for number in count(1):
            began, failed_before = time.monotonic(), failure
            try:
                events, failure = await self._poll(), None
            except commands.PollFailed as error:
                events, failure = list(self._translator.lost_contact(now())), error
                self._resync_at = 0
            await self._publish([*events, Round(now(), number)])
            if failure and not failed_before:
                logger.warning("%s. The nodes are RECONCILING until Slurm answers.", failure)
            elif not failure and (failed_before or number == 1):
                logger.info("Slurm answers. Publishing to %s.", self._log.address)
            if number == self._intervals.polls:
                break
            await asyncio.sleep(began + self._intervals.poll_every - time.monotonic())
        if failure:
            raise failure

    async def _recall(self) -> None:
        """What an earlier run defined, so that what has gone since is removed or frozen."""
        ledger, source = Ledger(0), LogSource(self._storage, await self._log.ends())
        await replay(source.only([TOPOLOGY]), ledger.apply)
        topology = ledger.topology
        self._defined = {
            key: replace(event, at=0)
            for key, event in topology.latest.items()
            if isinstance(event, PartitionDefined | ReservationDefined)
        }
        self._translator = Translator(topology.defined.partitions_of)

    async def _poll(self) -> list[Event]:
        everything = time.monotonic() >= self._resync_at
        if everything:
            await commands.check_visibility()
        at = now()
        snapshot = await commands.take_snapshot()
        defined = {subject(event): event for event in await commands.definitions(snapshot)}
        # Nothing below can fail, so what the translator takes as told does get published.
        if everything:
            self._resync_at = time.monotonic() + self._intervals.resync_every
        events = [
            *self._redefine(defined, at),
            *self._translator.translate(snapshot, at, everything),
        ]
        return events + await self._sample()

    def _redefine(self, defined: dict[tuple[str, str], TopologyEvent], at: Micros) -> list[Event]:
        before, self._defined = self._defined, defined
        return [
            *(
                PartitionRemoved(at, name) if kind == "partition" else ReservationRemoved(at, name)
                for kind, name in before.keys() - defined.keys()
            ),
            *(replace(event, at=at) for key, event in defined.items() if before.get(key) != event),
        ]

    async def _sample(self) -> list[Event]:
        """At most one batch a poll, since sstat asks every node of every job that it is given."""
        running = self._translator.running_where_reachable()
        if (
            self._intervals.sample_every
            and not self._unsampled
            and time.monotonic() >= self._sample_at
        ):
            self._sample_at = time.monotonic() + self._intervals.sample_every
            self._unsampled.extend(sorted(running))
        batch: list[str] = []
        while self._unsampled and len(batch) < _JOBS_PER_SAMPLE:
            if (job := self._unsampled.popleft()) in running:
                batch.append(job)
        try:
            return list(await commands.sample_memory(batch, now())) if batch else []
        except commands.PollFailed as error:
            logger.warning("No memory samples this time: %s.", error)
            return []

    async def _publish(self, events: list[Event]) -> None:
        partitions = self._log.partitions
        await self._log.append([one for event in events for one in to_messages(event, partitions)])
