"""How far the answers can be trusted to be of the present."""

import asyncio
import heapq
import time
from collections import deque
from contextlib import suppress
from typing import Final

import msgspec

from resledger.api.models import Heartbeat, State
from resledger.api.scatter_gather import HERE, ScatterGather
from resledger.projections.drift.silence import SILENCE
from resledger.projections.fold.facts import NEVER
from resledger.projections.tables.findings import time_of
from resledger.schemas.errors import BadInput, LedgerError
from resledger.schemas.position import Position
from resledger.schemas.times import as_datetime, now
from resledger.streams.util.tasks import race
from resledger.streams.worker.owned_shards import OwnedShards
from resledger.streams.worker.pulse import Pulse, PulseRequest

PULSE_PATH: Final = "/internal/v1/pulse"
_SAMPLE_SECONDS: Final = 3
_BEHIND_SECONDS: Final = 5
_BLIND_SECONDS: Final = 15
_LISTED_PARTITIONS: Final = 100


class Freshness:
    def __init__(self, owned: OwnedShards, gatherer: ScatterGather) -> None:
        self._owned = owned
        self._gatherer = gatherer
        # Where the log ended, and when. The first is the latest that should be folded by now.
        self._ends = deque([(time.monotonic(), Position())])

    async def keep_up(self) -> None:
        await race(self._sample_ends(), self._gather_time())

    async def _sample_ends(self) -> None:
        while True:
            with suppress(LedgerError):  # A heartbeat tells of it, if it lasts.
                _, readable = await self._owned.extent()
                self._ends.append((time.monotonic(), readable))
                self._due()
            await asyncio.sleep(_SAMPLE_SECONDS)

    async def _gather_time(self) -> None:
        """A finding such as a long freeze begins by the clocks of other stream workers too."""
        while True:
            with suppress(LedgerError):
                if self._owned.owners:
                    pulse = await self.pulse(Position(), with_activity=True)
                    self._owned.gathered_time = time_of(pulse.activity.clocks)
            await asyncio.sleep(_SAMPLE_SECONDS)

    async def pulse(
        self, at_least: Position, since: Position | None = None, with_activity: bool = False
    ) -> Pulse:
        """Of every partition."""
        shares = self._gatherer.by_owner(range(self._owned.log.partitions), at_least)
        asked = {url: PulseRequest(wanted, since, with_activity) for url, wanted in shares.items()}
        here = self._here(asked.pop(HERE))
        there = (
            self._gatherer.post(url, PULSE_PATH, one, Pulse, max(one.wanted))
            for url, one in asked.items()
        )
        pulses: list[Pulse] = await asyncio.gather(here, *there)
        for other in pulses[1:]:
            pulses[0].add(other)
        return pulses[0]

    async def serve_peer(self, body: bytes) -> bytes:
        try:
            asked = msgspec.json.decode(body, type=PulseRequest)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise BadInput(f"this is not a worker's request: {error}") from None
        return msgspec.json.encode(await self._here(asked))

    async def _here(self, asked: PulseRequest) -> Pulse:
        await self._gatherer.reach(asked.wanted)
        return Pulse.of(self._owned, asked)

    def heartbeat(self, pulse: Pulse) -> Heartbeat:
        activity, position, present = pulse.activity, Position(pulse.position), now()
        silent = (one for one in activity.by_partition.items() if one[1] < present - SILENCE)
        return Heartbeat(
            as_datetime(present),
            *self._state(pulse.paused, position),
            str(position),
            None if activity.latest_at == NEVER else as_datetime(activity.latest_at),
            _unfolded(self._ends[-1][1], position),
            activity.silent_workers,
            {name: as_datetime(at) for name, at in heapq.nsmallest(_LISTED_PARTITIONS, silent)},
        )

    def _state(self, paused: str | None, position: Position) -> tuple[State, str | None]:
        if paused:
            return "paused", f"the fold is {paused}"
        if (blind := time.monotonic() - self._ends[-1][0]) > _BLIND_SECONDS:
            return "behind", f"the log has not said where it ends for {blind:.0f} s"
        if late := _unfolded(self._due(), position):
            return "behind", f"{late:,} of the log's records have waited over {_BEHIND_SECONDS} s"
        return "live", None

    def _due(self) -> Position:
        while len(self._ends) > 1 and self._ends[1][0] < time.monotonic() - _BEHIND_SECONDS:
            self._ends.popleft()
        return self._ends[0][1]


def _unfolded(ends: Position, position: Position) -> int:
    return sum(max(0, end - position[partition]) for partition, end in ends.items())
