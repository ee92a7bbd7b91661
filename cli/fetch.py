"""Getting an answer from whatever `--from` names."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Final, TypeGuard

import click

from resledger.cli import options
from resledger.cli.filters import say_if_unknown
from resledger.cli.output import printable
from resledger.cli.process import progress_bar
from resledger.projections.tables.catalog import POOLS, REMOVED
from resledger.projections.tables.query import Query, R, Table
from resledger.schemas.events import Event
from resledger.schemas.times import micros, rfc3339
from resledger.streams.log.address import Address, EventsFile, Service, parse_address
from resledger.streams.replay.answer import answer
from resledger.streams.replay.reader import Source, open_source
from resledger.streams.replay.replay import Moment, each_event, find_bound, replay

if TYPE_CHECKING:
    from resledger.api.client import Client

_REMOVALS_TOLD: Final = 8
query_source: Final = options.from_option(
    parse_address, f"A running worker's http(s):// address, {options.SOURCES}."
)


def is_live(address: Address, moment: Moment) -> TypeGuard[Service]:
    """Whether a service's tables have the answer. They know only the present."""
    return isinstance(address, Service) and moment == Moment()


def connect(service: Service) -> "Client":
    from resledger.api.client import Client  # Late, so that reading a file does not load aiohttp.

    return Client(service.url)


@asynccontextmanager
async def replaying(address: Address) -> AsyncIterator[Source]:
    """The events behind an address. A service has none to give, but says where they are."""
    if isinstance(address, Service):
        async with connect(address) as client:
            address = await client.log_address()
    with progress_bar("Replaying") as progress:
        async with open_source(address, progress) as source:
            yield source


async def feed(address: Address, moment: Moment, apply: Callable[[int, int, Event], None]) -> None:
    async with replaying(address) as source:
        rejected = await replay(source, each_event(apply), await find_bound(source, moment))
    warn_of_rejected(rejected)


def warn_of_rejected(count: int) -> None:
    if count:
        click.echo(f"Left out: {count:,} rejected. `resledger rejected` lists them.", err=True)


async def fetch_rows(
    address: Address, table: Table[R], where: Mapping[str, Any], moment: Moment
) -> list[R]:
    if is_live(address, moment):
        async with connect(address) as client:
            return await client.rows(table, **where)
    return await replay_for(address, table.query(where), moment)


async def replay_for(address: Address, query: Query[R], moment: Moment) -> list[R]:
    async with replaying(address) as source:
        rows, rejected = await answer(source, query, moment)
    warn_of_rejected(rejected)
    return rows


def can_ask_again(address: Address) -> bool:
    """A pipe can be read only once."""
    return not isinstance(address, EventsFile) or bool(address.path and address.path.is_file())


async def check_workers(address: Address, names: Collection[str], moment: Moment) -> None:
    """For an empty answer, which a mistyped name would give too."""
    if can_ask_again(address):
        if len(await fetch_rows(address, POOLS, {"worker": list(names)}, moment)) == len(names):
            return  # All are known, and a replay of the other workers would take far longer.
        removed = await fetch_rows(address, REMOVED, {"worker": list(names)}, moment)
        for one in removed[:_REMOVALS_TOLD]:
            when = rfc3339(micros(one.removed_at))
            click.echo(printable(f"{one.worker} was removed at {when}."), err=True)
        if not removed:
            pools = await fetch_rows(address, POOLS, {}, moment)
            say_if_unknown("worker", names, (pool.worker for pool in pools), "the pools table")
