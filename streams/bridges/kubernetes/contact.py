"""Up to when a log shows that a bridge was watching its cluster."""

from typing import Final

from resledger.projections.tables.catalog import ROUNDS
from resledger.schemas.times import micros
from resledger.streams.bridges.told import Told
from resledger.streams.log.protocol import Storage
from resledger.streams.replay.answer import answer
from resledger.streams.replay.reader import LogSource
from resledger.streams.replay.replay import Moment

NO_CONTACT: Final = "no contact with the API server"


async def last_round(storage: Storage) -> int:
    source = LogSource(storage, await storage.log.ends())
    rounds, _ = await answer(source, ROUNDS.query({}), Moment())
    return max((micros(row.at) for row in rounds), default=0)


def watched_until(told: Told, round_at: int) -> int:
    """0 if it never was. A bridge that has lost contact says so, and goes on sending rounds."""
    workers = told.workers.values()
    heard_at = max((worker.heard_at for worker in workers), default=0)
    lost = any(worker.status == ("RECONCILING", NO_CONTACT) for worker in workers)
    return heard_at if lost or not workers else max(heard_at, round_at)
