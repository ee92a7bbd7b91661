"""Checking a running service against a replay from offset 0, while events keep arriving."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from resledger.api.client import Client
from resledger.api.models import MAX_LIMIT
from resledger.projections.ledger import Ledger
from resledger.projections.tables.catalog import TABLES
from resledger.projections.tables.query import Key, Table
from resledger.schemas.errors import BadInput
from resledger.schemas.position import Position
from resledger.schemas.rows import Row
from resledger.streams.replay.reader import LogSource
from resledger.streams.replay.replay import replay


class Mismatch(NamedTuple):
    table: Table[Any]
    key: Key
    served: Row | None
    replayed: Row | None


class Verification(NamedTuple):
    rows: int
    position: Position
    difference: Mismatch | None


async def verify(source: LogSource, client: Client) -> Verification:
    """Each page states its position, so the replay is brought to exactly there to compare it."""
    ledger = Ledger(source.partitions)
    await replay(source, ledger.apply)
    position, compared = Position(source.ends), 0
    for table in TABLES.values():
        cursor, after = None, None
        while True:
            page = await client.page(table, limit=MAX_LIMIT, cursor=cursor, min_position=position)
            position = await _advance(source, ledger, position, Position.parse(page.position))
            served = {table.key_of(row): row for row in page.rows}
            limit = MAX_LIMIT if page.next else MAX_LIMIT + 1  # One more shows a missing end.
            replayed = {
                table.key_of(row): row for row in ledger.answer(table.query({}, after, limit))
            }
            for key in sorted(served | replayed):
                if served.get(key) != replayed.get(key):
                    difference = Mismatch(table, key, served.get(key), replayed.get(key))
                    return Verification(compared, position, difference)
                compared += 1
            if page.next is None:
                break
            cursor, after = page.next, table.key_of(page.rows[-1])
    return Verification(compared, position, None)


async def _advance(
    source: LogSource, ledger: Ledger, start: Mapping[int, int], end: Position
) -> Position:
    log = source.log
    ends = source.ends if end == start else await log.ends()
    if end.keys() != start.keys() or (end != start and any(end[p] > ends[p] for p in end)):
        raise BadInput(
            f"the service is at {end}, which is not in {log.address}: it has another log"
        )
    await replay(source.between(start, end), ledger.apply)
    return end
