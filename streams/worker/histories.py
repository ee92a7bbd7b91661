"""A stream worker's history: deriving what it lacks, and answering from it.

A shard's history is attached when it has reached exactly the shard's offset, and from then on it is
given each batch. Whatever goes wrong with it, it is only detached. The tables are served all the
while, and a follower with a shard of its own brings it up to the fold again.
"""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any, Final

from resledger.projections.history.question import Asked, Question, time_now
from resledger.projections.shard.shard import count_rejected
from resledger.schemas.errors import Unavailable
from resledger.schemas.position import TOPOLOGY
from resledger.streams.history.folder import DamagedFile, history_root, usual_root
from resledger.streams.history.follower import Follower, in_thread
from resledger.streams.history.partition import PartitionHistory
from resledger.streams.history.view import View
from resledger.streams.worker.owned_shard import OwnedShard
from resledger.streams.worker.owned_shards import OwnedShards

logger = logging.getLogger(__name__)

_NEAR: Final = 10_000  # Records. The fold waits while a follower does the last so many.
_LOOK_SECONDS: Final = 0.2
_RETRY_SECONDS: Final = 30


async def keep_histories(owned: OwnedShards) -> None:
    usual, root = usual_root(owned.log.address), history_root(owned.log.address, writing=True)
    if root != usual:
        logger.warning("History is kept in %s, since %s cannot be written.", root, usual)
    while True:
        for held in list(owned.held.values()):
            if held.history is None:
                with held.guarding_history():
                    await attach(owned, held)
        failed = any(held.history_failure for held in owned.held.values())
        await asyncio.sleep(_RETRY_SECONDS if failed else _LOOK_SECONDS)


async def attach(owned: OwnedShards, held: OwnedShard, afresh: bool = False) -> None:
    shard = held.shard
    follower = await Follower.open(owned.log, shard.partition, afresh)
    history, began = follower.history, follower.history.offset
    held.history_failure = None
    if shard.offset - began > _NEAR:
        logger.info("Deriving the history of partition %d from offset %d.", shard.partition, began)
    while not 0 <= shard.offset - history.offset <= _NEAR:
        await follower.advance(shard.offset)
        await asyncio.sleep(_LOOK_SECONDS * (shard.offset < history.offset))
    async with owned.querying, owned.busy[shard.partition]:
        await follower.advance(shard.offset)
        # A Schema Registry can make events of records that were rejected when this was written.
        if not began or history.recorder.rejected == count_rejected(shard.counts.items()):
            await follower.commit()
            held.attach(history)
            return
    await attach(owned, held, afresh=True)


def attached(owned: OwnedShards, wanted: Mapping[int, int]) -> list[PartitionHistory]:
    if obstacle := owned.obstacle(wanted):
        raise Unavailable(obstacle)
    histories = []
    for partition in wanted.keys() - {TOPOLOGY}:
        held = owned.held[partition]
        if held.history and not held.history.folder.is_current:
            held.detach()
        if held.history is None:
            state = held.history_failure or "is still being derived"
            raise Unavailable(f"the history of partition {partition} {state}")
        histories.append(held.history)
    return histories


async def select(
    owned: OwnedShards,
    wanted: Mapping[int, int],
    question: Question[Any],
    asked: Asked,
    now: int | None,
) -> tuple[Any, dict[int, int], int]:
    """What these partitions give, their position, and how many of their records were rejected.

    Without `now`, they must be all that the cluster's time depends on.
    """
    async with owned.querying:
        try:
            return await _select(owned, wanted, question, asked, now)
        except DamagedFile as error:
            # Those that are whole are soon attached again.
            async with owned.standing_still(wanted):
                for partition in wanted.keys() & owned.held.keys():
                    owned.held[partition].detach()
            raise Unavailable(f"{error}, and is being derived again") from None


async def _select(
    owned: OwnedShards,
    wanted: Mapping[int, int],
    question: Question[Any],
    asked: Asked,
    now: int | None,
) -> tuple[Any, dict[int, int], int]:
    async with owned.standing_still(wanted):
        histories, topology = attached(owned, wanted), owned.settled_topology()
        changes = owned.topology_changes.rows.copy()
        position = {partition: owned.position[partition] for partition in wanted}
        rejected = sum(one.recorder.rejected for one in histories)
        if now is None:
            now = time_now((one.recorder.clock for one in histories), topology)
        snapshots = await in_thread(
            lambda: [one.snapshot(question.tables, asked.end) for one in histories]
        )
    horizon = now if (until := question.horizon(asked)) is None else until
    view = View(snapshots, topology, changes, horizon)
    return await in_thread(view.select, question, asked), position, rejected
