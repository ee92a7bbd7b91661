"""Answering a question about a period from whichever workers own its partitions."""

import asyncio
from typing import Any, Final, Generic, NamedTuple, cast

import msgspec

from resledger.api.scatter_gather import HERE, S, ScatterGather
from resledger.projections.history.catalog import QUESTIONS
from resledger.projections.history.question import A, Asked, Question, check_size, time_now
from resledger.projections.history.saved import Clock
from resledger.projections.shard.shard import count_rejected
from resledger.schemas.errors import BadInput
from resledger.schemas.position import Position
from resledger.streams.history.local import partitions_of
from resledger.streams.worker import histories
from resledger.streams.worker.owned_shards import OwnedShards

HISTORY_PATH: Final = "/internal/v1/history"
_PEER_SECONDS: Final = 240
_CLOCKS: Final = "clocks"  # Asked of a peer in place of a question.


class _PeerRequest(msgspec.Struct):
    question: str
    asked: Asked
    now: int | None
    wanted: dict[int, int]


class _Reply(msgspec.Struct, Generic[S]):
    found: S
    position: dict[int, int]
    rejected: int = 0


class Answered(NamedTuple, Generic[A]):
    answer: A
    position: Position
    rejected: int


class HistoryGatherer:
    def __init__(self, owned: OwnedShards, tables: ScatterGather) -> None:
        self._owned = owned
        self._tables = tables

    async def ask(self, question: Question[A], asked: Asked, at_least: Position) -> Answered[A]:
        question.check(asked)
        owned, now = self._owned, None
        shares = self._tables.by_owner(partitions_of(asked.workers, owned.log.partitions), at_least)
        if question.needs_clock(asked) and (len(shares) > 1 or asked.workers is not None):
            everyone = self._tables.by_owner(range(owned.log.partitions), at_least)
            clocks = await self._everywhere(_CLOCKS, asked, None, everyone, list[Clock])
            now = time_now((clock for one in clocks for clock in one.found), owned.topology)
        replies = await self._everywhere(question.name, asked, now, shares, question.partial)
        partials, topology = [one.found for one in replies], owned.settled_topology()
        check_size(sum(len(one) for one in partials if isinstance(one, list)))
        answer = await asyncio.to_thread(question.combine, partials, asked, topology)
        rejected = sum(one.rejected for one in replies) + count_rejected(topology.counts.items())
        return Answered(answer, _position(replies), rejected)

    async def serve_peer(self, body: bytes) -> bytes:
        try:
            request = msgspec.json.decode(body, type=_PeerRequest)
            if request.question != _CLOCKS:
                QUESTIONS[request.question].check(request.asked)
        except (msgspec.DecodeError, KeyError, RecursionError, UnicodeError) as error:
            raise BadInput(f"this is not a worker's request: {error}") from None
        return msgspec.json.encode(await self._here(request))

    async def _everywhere(
        self, name: str, asked: Asked, now: int | None, shares: dict[str, Any], kind: Any
    ) -> list[_Reply[Any]]:
        """This worker's reply is the last."""
        requests = {url: _PeerRequest(name, asked, now, wanted) for url, wanted in shares.items()}
        here, shape = requests.pop(HERE), cast(Any, _Reply)[kind]
        there = (
            self._tables.post(url, HISTORY_PATH, one, shape, max(one.wanted), _PEER_SECONDS)
            for url, one in requests.items()
        )
        return await asyncio.gather(*there, self._here(here))

    async def _here(self, request: _PeerRequest) -> _Reply[Any]:
        owned, wanted = self._owned, request.wanted
        await self._tables.reach(wanted)
        if request.question == _CLOCKS:
            return _Reply([one.recorder.clock for one in histories.attached(owned, wanted)], {})
        question = QUESTIONS[request.question]
        return _Reply(*await histories.select(owned, wanted, question, request.asked, request.now))


def _position(replies: list[_Reply[Any]]) -> Position:
    return Position(item for one in replies for item in one.position.items())
