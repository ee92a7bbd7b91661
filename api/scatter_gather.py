"""Answering a query from whichever workers own the partitions that it needs."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Final, Generic, TypeVar, cast

import aiohttp
import msgspec

from resledger.api import tls
from resledger.api.access import Access
from resledger.api.models import Problem
from resledger.projections.tables.catalog import SERVED
from resledger.projections.tables.fit import FIT, NoSuchPartition
from resledger.projections.tables.query import Query, R, combine, select
from resledger.schemas.errors import BadInput, Unavailable
from resledger.schemas.partitioning import partition_of
from resledger.schemas.position import TOPOLOGY, Position
from resledger.streams.worker.owned_shards import OwnedShards

S = TypeVar("S")

_TRIES: Final = 5
WAIT_SECONDS: Final = 5  # For `min_position`.
_GRACE_SECONDS: Final = 0.25  # Without one: a restore is a 503 and not a queue of requests.
HERE: Final = ""  # Also for a partition with no known owner, which is then refused here.
PEER_PATH: Final = "/internal/v1/select"


class PeerRequest(msgspec.Struct):
    table: str
    where: dict[str, Any]
    after: tuple[Any, ...] | None
    limit: Annotated[int, msgspec.Meta(ge=1, le=10**10)] | None
    arguments: Any
    wanted: dict[int, int]  # The partitions to read, and the offset that each must have reached.
    sort: tuple[str, ...] = ()
    containing: str = ""


class Selection(msgspec.Struct, Generic[S]):
    rows: list[S]
    position: dict[int, int]


class ScatterGather:
    def __init__(self, owned: OwnedShards, peers: aiohttp.ClientSession, access: Access) -> None:
        self._owned = owned
        self._peers = peers
        self._access = access

    async def answer(self, query: Query[R], at_least: Position) -> tuple[list[R], Position]:
        owned, partitions = self._owned, self._owned.log.partitions
        at_least = Position(at_least)
        for _ in range(_TRIES):
            selections = await self._select_everywhere(query, at_least)
            definitions = {owned.topology.offset, *(one.position[TOPOLOGY] for one in selections)}
            if len(definitions) == 1 or not query.table.joins_topology:
                position = Position(item for one in selections for item in one.position.items())
                position[TOPOLOGY] = owned.topology.offset
                rows = [one.rows for one in selections]
                return combine(query, rows, partitions, owned.topology), position
            at_least[TOPOLOGY] = max(definitions)
        raise Unavailable("the topology is changing too fast for the workers to agree on it")

    async def _select_everywhere(self, query: Query[R], at_least: Position) -> list[Selection[Any]]:
        partitions = self._owned.log.partitions
        worker = query.only_worker
        needed = range(partitions) if worker is None else [partition_of(worker, partitions)]
        by_owner = self.by_owner(needed, at_least)
        here = self._select_here(query, by_owner.pop(HERE))
        if not by_owner:
            return [await here]
        there = (self._ask(url, query, wanted) for url, wanted in by_owner.items())
        return await asyncio.gather(here, *there)

    def by_owner(self, partitions: Iterable[int], at_least: Position) -> dict[str, dict[int, int]]:
        """The offsets that each must have reached. This worker is always among them."""
        shares: dict[str, dict[int, int]] = defaultdict(
            lambda: {TOPOLOGY: at_least.get(TOPOLOGY, 0)}
        )
        for partition in (*partitions, TOPOLOGY):
            shares[self._owned.owners.get(partition, HERE)][partition] = at_least.get(partition, 0)
        return shares

    async def reach(self, wanted: Mapping[int, int]) -> None:
        await self._owned.reach(wanted, WAIT_SECONDS if any(wanted.values()) else _GRACE_SECONDS)

    async def _select_here(self, query: Query[R], wanted: Mapping[int, int]) -> Selection[Any]:
        owned = self._owned
        await self.reach(wanted)
        shards = [owned.held[partition].shard for partition in wanted if partition != TOPOLOGY]
        position = {TOPOLOGY: owned.topology.offset} | {one.partition: one.offset for one in shards}
        return Selection(select(query, shards, owned.topology), position)

    async def serve_peer(self, body: bytes) -> bytes:
        """Never forwards, so workers that disagree about owners cannot pass a request around."""
        try:
            asked = msgspec.json.decode(body, type=PeerRequest)
            table = FIT if asked.table == FIT.name else SERVED[asked.table]
            arguments = table.arguments and msgspec.convert(asked.arguments, table.arguments)
            query = table.query(
                asked.where, asked.after, asked.limit, arguments, asked.sort, asked.containing
            )
        except (msgspec.DecodeError, KeyError, RecursionError, UnicodeError) as error:
            raise BadInput(f"this is not a worker's request: {error}") from None
        return msgspec.json.encode(await self._select_here(query, asked.wanted))

    async def _ask(self, url: str, query: Query[R], wanted: dict[int, int]) -> Selection[Any]:
        table, where = query.table, {**query.where, **query.among}
        asked = PeerRequest(
            table.name,
            where,
            query.after,
            query.limit,
            query.arguments,
            wanted,
            query.sort,
            query.containing,
        )
        shape = cast(Any, Selection)[table.partial or table.row]
        selection: Selection[Any] = await self.post(url, PEER_PATH, asked, shape, max(wanted))
        return selection

    async def post(
        self, url: str, path: str, asked: object, shape: Any, partition: int, seconds: float = 0
    ) -> Any:
        """Ask the owner of a partition. `seconds` is how much longer than usual it may take."""
        if not self._access.may_call(url):
            raise Unavailable(
                f"the worker at {url} has no TLS, so this one will not send it the token: "
                "give all workers a certificate, or all --no-tls"
            )
        timeout = aiohttp.ClientTimeout(2 * WAIT_SECONDS + seconds, connect=2 * WAIT_SECONDS)
        try:
            async with self._peers.post(
                url.rstrip("/") + path,
                data=msgspec.json.encode(asked),
                allow_redirects=False,
                timeout=timeout,
            ) as response:
                body = await response.read()
            if response.status != 200:
                detail = msgspec.json.decode(body, type=Problem).detail
                if response.status == 400:
                    raise BadInput(detail)
                if response.status == 404 and getattr(asked, "table", None) == FIT.name:
                    raise NoSuchPartition(detail)
                raise Unavailable(f"the worker at {url} says: {detail}")
            return msgspec.json.decode(body, type=shape)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            cause = isinstance(error, aiohttp.ClientSSLError) and tls.explain(error, url)
            raise Unavailable(
                f"the worker at {url}, which owns partition {partition}, does not answer"
                + (f": {cause}" if cause else "")
            ) from None
