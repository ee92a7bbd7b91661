"""Getting an answer from whatever `--from` names."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any, Final

import click

from resledger.cli import options
from resledger.projections.ledger import Ledger
from resledger.projections.query import R, Table
from resledger.schemas.events import Event
from resledger.streams.address import Address, Service, parse_address
from resledger.streams.replay import Moment, read_until, replay
from resledger.streams.source import Source, open_source

query_source: Final = options.from_option(
    parse_address, f"A running worker's http:// address, {options.SOURCES}."
)


@asynccontextmanager
async def replaying(address: Address) -> AsyncIterator[Source]:
    """The events behind an address. A service has none to give, but says where they are."""
    if isinstance(address, Service):
        from resledger.api.client import Client

        async with Client(address.url) as client:
            address = await client.log_address()
    with options.progress_bar("Replaying") as progress:
        async with open_source(address, progress) as source:
            yield source


async def replayed(address: Address, moment: Moment, worker: str | None = None) -> Ledger:
    async with replaying(address) as source:
        ledger = await replay(source, moment, None if worker is None else [worker])
    warn_of_rejected(ledger.rejected)
    return ledger


async def feed(address: Address, moment: Moment, apply: Callable[[int, int, Event], None]) -> None:
    rejected = 0
    async with replaying(address) as source, aclosing(read_until(source, moment, None)) as batches:
        async for batch in batches:
            rejected += len(batch.rejected)
            for offset, event in batch.events:
                apply(batch.partition, offset, event)
    warn_of_rejected(rejected)


def warn_of_rejected(count: int) -> None:
    if count:
        click.echo(f"Left out: {count:,} rejected. `resledger rejected` lists them.", err=True)


async def fetch_rows(
    address: Address, table: Table[R], where: Mapping[str, Any], moment: Moment
) -> list[R]:
    if isinstance(address, Service) and moment == Moment():
        from resledger.api.client import Client

        async with Client(address.url) as client:
            return await client.rows(table, **where)
    query = table.query(where)  # Refuses a bad filter before the replay rather than after it.
    return (await replayed(address, moment, where.get("worker"))).answer(query)
