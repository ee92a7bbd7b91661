"""Up to when a log shows that a bridge was watching its cluster."""

import asyncio
import logging
from typing import Final

from resledger.schemas.errors import BadInput
from resledger.schemas.events import Event, Round
from resledger.schemas.times import SECOND, now, rfc3339
from resledger.streams.bridges.told import Told, recall
from resledger.streams.log.protocol import Storage
from resledger.streams.replay.reader import LogSource
from resledger.streams.replay.replay import each_event, replay

logger = logging.getLogger(__name__)

NO_CONTACT: Final = "no contact with the API server"
_WATCH_DELAY: Final = 2 * SECOND
_STOPPED_AFTER: Final = 120 * SECOND  # With no round for this long, no bridge is running.


async def resume(storage: Storage) -> tuple[Told, int]:
    """What a bridge told, and when it last had contact. That is 0 if it never did."""
    round_at = await _last_round(storage)
    told, _ = await recall(storage)
    return told, _watched_until(told, round_at)


async def told_after(storage: Storage, at: int) -> Told:
    """What a bridge has told, once that includes what happened at that time."""
    needed, round_at = at + _WATCH_DELAY, await _last_round(storage)
    if now() - _STOPPED_AFTER < round_at < needed:
        logger.info("Waiting for the bridge's next round.")
    while now() - _STOPPED_AFTER < round_at < needed:
        await asyncio.sleep(0.5)
        round_at = await _last_round(storage)
    told, _ = await recall(storage)
    if _watched_until(told, round_at) < needed:
        raise BadInput(
            f"{storage.log.address} does not know the pods of {rfc3339(at)}: "
            "take the dump while `resledger bridge kubernetes` is writing to it"
        )
    return told


async def _last_round(storage: Storage) -> int:
    """Every partition has the rounds, so it reads back from the end of one."""
    source, rounds = LogSource(storage, await storage.log.ends()), []

    def note(partition: int, offset: int, event: Event) -> None:
        if isinstance(event, Round):
            rounds.append(event.at)

    start, reach = source.ends[0], 1000
    while start and not rounds:
        start, reach = max(0, start - reach), 10 * reach
        await replay(source.only([0], {0: start}), each_event(note))
    return max(rounds, default=0)


def _watched_until(told: Told, round_at: int) -> int:
    """A bridge that has lost contact says so, and goes on sending rounds."""
    workers = told.workers.values()
    heard_at = max((worker.heard_at for worker in workers), default=0)
    lost = any(worker.status == ("RECONCILING", NO_CONTACT) for worker in workers)
    return heard_at if lost or not workers else max(heard_at, round_at)
