"""Answering a query from whichever workers own the partitions that it needs."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Final, Generic

import aiohttp
import msgspec

from resledger.projections.ledger import TOPOLOGY
from resledger.projections.tables import TABLES, Query, R, combine, select
from resledger.schemas.errors import BadInput, Unavailable
from resledger.streams.node import Node
from resledger.streams.position import Position
from resledger.streams.records import partition_of

WAIT_SECONDS: Final = 5  # For `min_position`.
_GRACE_SECONDS: Final = 0.25  # Without one: a restore is a 503 and not a queue of requests.
_HERE: Final = ""  # Also for a partition with no known owner, which is then refused here.
PEER_PATH: Final = "/internal/v1/select"


class PeerRequest(msgspec.Struct):
    table: str
    where: dict[str, Any]
    after: tuple[Any, ...] | None
    limit: int | None
    wanted: dict[int, int]  # The partitions to read, and the offset that each must have reached.


class Selection(msgspec.Struct, Generic[R]):
    rows: list[R]
    position: dict[int, int]


class Gatherer:
    def __init__(self, node: Node, peers: aiohttp.ClientSession) -> None:
        self._node = node
        self._peers = peers

    async def answer(self, query: Query[R], at_least: Position) -> tuple[list[R], Position]:
        node, partitions = self._node, self._node.log.partitions
        if any(partition >= partitions for partition in at_least):
            raise BadInput(
                f"min_position is from another log: this one has {partitions} partitions"
            )
        worker = query.where.get("worker")
        needed = range(partitions) if worker is None else [partition_of(worker, partitions)]
        by_owner: dict[str, dict[int, int]] = defaultdict(dict)
        for partition in (*needed, TOPOLOGY):
            by_owner[node.owners.get(partition, _HERE)][partition] = at_least.get(partition, 0)
        here = self.select_here(query, by_owner.pop(_HERE))
        if by_owner:
            there = (self._ask(url, query, wanted) for url, wanted in by_owner.items())
            selections = await asyncio.gather(here, *there)
        else:
            selections = [await here]
        position = Position()
        for selection in selections:
            position.update(selection.position)
        position[TOPOLOGY] = node.topology.offset
        rows = combine(query, [one.rows for one in selections], partitions, node.topology)
        return rows, position

    async def select_here(self, query: Query[R], wanted: Mapping[int, int]) -> Selection[R]:
        await self._node.reach(wanted, WAIT_SECONDS if any(wanted.values()) else _GRACE_SECONDS)
        shards = [self._node.held[partition].shard for partition in wanted if partition != TOPOLOGY]
        return Selection(select(query, shards), {one.partition: one.offset for one in shards})

    async def serve_peer(self, body: bytes) -> bytes:
        """Never forwards, so workers that disagree about owners cannot pass a request around."""
        try:
            asked = msgspec.json.decode(body, type=PeerRequest)
            query = TABLES[asked.table].query(asked.where, asked.after, asked.limit)
        except (msgspec.DecodeError, KeyError, RecursionError, UnicodeError) as error:
            raise BadInput(f"this is not a worker's request: {error}") from None
        return msgspec.json.encode(await self.select_here(query, asked.wanted))

    async def _ask(self, url: str, query: Query[R], wanted: dict[int, int]) -> Selection[R]:
        asked = PeerRequest(query.table.name, dict(query.where), query.after, query.limit, wanted)
        try:
            async with self._peers.post(
                url.rstrip("/") + PEER_PATH, data=msgspec.json.encode(asked), allow_redirects=False
            ) as response:
                body = await response.read()
            if response.status != 200:
                raise Unavailable(
                    f"the worker at {url} says: {msgspec.json.decode(body)['detail']}"
                )
            return msgspec.json.decode(body, type=Selection[query.table.row])  # type: ignore[name-defined]
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, KeyError):
            raise Unavailable(
                f"the worker at {url}, which owns partition {min(wanted)}, does not answer"
            ) from None
