"""A log's partitions merged into one sequence that folds to the same tables."""

import heapq
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing

from resledger.schemas.bulk_decode import RECORDS_WORTH_LOADING
from resledger.schemas.events import Event, Round
from resledger.schemas.position import TOPOLOGY
from resledger.streams.log.decode import decode
from resledger.streams.log.protocol import RecordBatch
from resledger.streams.replay.reader import LogSource
from resledger.streams.replay.replay import each_event, replay


class _Cursor:
    def __init__(self, batches: AsyncGenerator[RecordBatch, None], source: LogSource) -> None:
        self.events: deque[Event] = deque()
        self.rejected = 0
        self._batches = batches
        self._log = source.log
        self._bulk = sum(source.ends.values()) > RECORDS_WORTH_LOADING

    async def refill(self) -> None:
        while not self.events and (batch := await anext(self._batches, None)):
            decoded = await decode(batch, self._log, bulk=self._bulk)
            self.events.extend(event for _, event in decoded.events)
            self.rejected += len(decoded.rejected)


class Export:
    """Each partition keeps its order, and between them time decides.

    A round waits until every partition has come to one, and is given once. So each event stays on
    its own side of each marker, however it is dated. A round that some partition lacks at that
    point is left out: a restore would send it to all, and so put later events before it.
    """

    def __init__(self, source: LogSource) -> None:
        self.partial_rounds: set[Round] = set()
        self._source = source
        self._reached: dict[Round, set[int]] = {}  # Found only if need be, as that takes a pass.
        self._cursors: dict[int, _Cursor] = {}

    @property
    def rejected(self) -> int:
        """How many records were left out because they are not valid events."""
        return sum(cursor.rejected for cursor in self._cursors.values())

    async def events(self) -> AsyncGenerator[Event, None]:
        log, ends, cursors = self._source.log, self._source.ends, self._cursors
        ready: list[tuple[int, int]] = []  # A heap of each cursor's next time, and the cursor.
        held: dict[int, Round] = {}  # The cursors whose next event is a round.
        given: set[Round] = set()

        async def line_up(partition: int) -> None:
            cursor = cursors[partition]
            await cursor.refill()
            if cursor.events and isinstance(cursor.events[0], Round):
                held[partition] = cursor.events[0]
            elif cursor.events:
                heapq.heappush(ready, (cursor.events[0].at, partition))

        async with AsyncExitStack() as exits:
            for partition in ends:
                batches = await exits.enter_async_context(aclosing(log.read({partition: 0}, ends)))
                cursors[partition] = _Cursor(batches, self._source)
                await line_up(partition)
            while ready or held:
                if held and all(partition == TOPOLOGY for _, partition in ready):
                    marker = await self._next_round(held, given)
                    if not ready or marker.at < ready[0][0]:
                        reached = [p for p in held if held[p] == marker]
                        if len(reached) == log.partitions and marker not in self.partial_rounds:
                            given.add(marker)
                            yield marker
                        elif marker not in given:
                            self.partial_rounds.add(marker)
                        for partition in reached:
                            del held[partition]
                            cursors[partition].events.popleft()
                            await line_up(partition)
                        continue
                _, partition = heapq.heappop(ready)
                yield cursors[partition].events.popleft()
                await line_up(partition)

    async def _next_round(self, held: dict[int, Round], given: set[Round]) -> Round:
        """Where the partitions differ, one that will be left out goes first."""
        markers = set(held.values())
        if len(markers) > 1:
            self._reached = self._reached or await self._find_rounds()
            whole = {one for one in markers if len(self._reached[one]) == self._source.partitions}
            markers = markers - (whole - given - self.partial_rounds) or markers
        return min(markers, key=lambda marker: (marker.at, marker.round))

    async def _find_rounds(self) -> dict[Round, set[int]]:
        reached = defaultdict(set)

        def note(partition: int, offset: int, event: Event) -> None:
            if isinstance(event, Round):
                reached[event].add(partition)

        await replay(self._source, each_event(note), workers=())
        return reached
