"""Checking a running service against a replay from offset 0, while events keep arriving."""

from collections.abc import Callable, Mapping
from typing import Final, NamedTuple

import msgspec

from resledger.api.client import Client
from resledger.api.models import MAX_LIMIT
from resledger.projections.history.digest import DIGESTS
from resledger.projections.history.question import Asked
from resledger.projections.tables.catalog import TABLES
from resledger.projections.tables.query import Key, R
from resledger.schemas.errors import BadInput
from resledger.schemas.history_rows import DigestRow
from resledger.schemas.position import Position
from resledger.schemas.rows import Row
from resledger.schemas.times import END_OF_TIME, SECOND
from resledger.streams.history.folder import history_root
from resledger.streams.history.local import LocalHistory, empty_history, open_history
from resledger.streams.replay.reader import LogSource
from resledger.streams.replay.replay import replay

_END: Final = Asked(until=END_OF_TIME // SECOND * SECOND)  # So that no row depends on a clock.


class Mismatch(NamedTuple):
    place: str  # Such as "pools row n1".
    kept: Row | None
    replayed: Row | None


class Verification(NamedTuple):
    rows: int
    position: Position
    difference: Mismatch | None


async def verify(source: LogSource, client: Client) -> Verification:
    """Each answer states its position, so the replay is brought to exactly there to compare it."""
    with empty_history(source.partitions) as history:
        await replay(source, history.apply)
        position, compared, ledger = Position(source.ends), 0, history.ledger
        for table in TABLES.values():
            cursor, after = None, None
            while True:
                page = await client.page(
                    table, limit=MAX_LIMIT, cursor=cursor, min_position=position
                )
                position = await _advance(source, history, position, Position.parse(page.position))
                limit = MAX_LIMIT if page.next else MAX_LIMIT + 1  # One more shows a missing end.
                replayed = ledger.answer(table.query({}, after, limit))
                if difference := _first(f"{table.name} row", table.key_of, page.rows, replayed):
                    return Verification(compared, position, difference)
                compared += len(replayed)
                if page.next is None:
                    break
                cursor, after = page.next, table.key_of(page.rows[-1])
        served = await client.answer(DIGESTS, until=_END.end // SECOND, min_position=position)
        position = await _advance(source, history, position, Position.parse(served.position))
        return _compare_history(served.rows, history, compared)


async def verify_folder(source: LogSource) -> Verification:
    """The history that this machine has, and what follows from it up to the log's end."""
    async with open_history(source) as kept:
        if not kept.resumed:
            raise BadInput(
                f"there is no history of {source.log.address} in "
                f"{history_root(source.log.address)}: `resledger catch-up` derives it"
            )
        digests, position = kept.ask(DIGESTS, _END), kept.position
    with empty_history(source.partitions) as history:
        await replay(source.between(dict.fromkeys(position, 0), position), history.apply)
        return _compare_history(digests, history, 0)


def _compare_history(kept: list[DigestRow], history: LocalHistory, compared: int) -> Verification:
    replayed = history.ask(DIGESTS, _END)
    difference = _first("the history of", lambda row: (row.table, row.worker), kept, replayed)
    return Verification(compared + sum(row.rows for row in kept), history.position, difference)


def _first(
    what: str, key_of: Callable[[R], Key], kept: list[R], replayed: list[R]
) -> Mismatch | None:
    theirs, ours = ({key_of(row): row for row in rows} for rows in (kept, replayed))
    for key in sorted(theirs | ours):
        if theirs.get(key) != ours.get(key):
            place = f"{what} {'/'.join(map(str, msgspec.to_builtins(key)))}"
            return Mismatch(place, theirs.get(key), ours.get(key))
    return None


async def _advance(
    source: LogSource, history: LocalHistory, start: Mapping[int, int], end: Position
) -> Position:
    log = source.log
    ends = source.ends if end == start else await log.ends()
    if end.keys() != start.keys() or (end != start and any(end[p] > ends[p] for p in end)):
        raise BadInput(
            f"the service is at {end}, which is not in {log.address}: it has another log"
        )
    await replay(source.between(start, end), history.apply)
    return end
