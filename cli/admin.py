"""Commands for checking a deployment and putting it right."""

import asyncio

import click
import msgspec

from resledger.cli import options
from resledger.cli.fetch import connect
from resledger.cli.output import DRIFT_FOUND, print_rows, printable
from resledger.cli.process import progress_bar
from resledger.schemas import avro
from resledger.schemas.errors import BadInput
from resledger.schemas.rows import Rejected, encode_json
from resledger.streams.log.address import LogAddress, Service, parse_address
from resledger.streams.log.open import open_log, open_storage
from resledger.streams.log.protocol import DERIVED
from resledger.streams.replay.reader import open_log_source
from resledger.streams.replay.replay import replay
from resledger.streams.worker import registry


def _parse_service(text: str) -> Service:
    if isinstance(address := parse_address(text), Service):
        return address
    raise BadInput(f"{text} is not a worker's address, such as http://127.0.0.1:6066")


@click.command()
@options.log_option
@click.option(
    "--service",
    type=options.Parsed("url", _parse_service),
    default="http://127.0.0.1:6066",
    show_default=True,
    help="Any one of the log's workers.",
)
def verify(address: LogAddress, service: Service) -> int:
    """Compare a running service's tables with a replay from offset 0.

    Events may keep arriving. It names the first difference, and then the exit status is 3.

    \b
    Example:
      resledger verify --from kafka://127.0.0.1:9092/prod --service http://127.0.0.1:6066
    """
    return asyncio.run(_verify(address, service))


async def _verify(address: LogAddress, service: Service) -> int:
    from resledger.api.verify import verify

    with progress_bar("Replaying") as progress:
        async with open_log_source(address, progress) as source, connect(service) as client:
            await client.tables()  # Fails before the replay if the service is not there.
            verdict = await verify(source, client)
    if verdict.difference is None:
        click.echo(f"All {verdict.rows:,} rows equal the replay, at position {verdict.position}")
        return 0
    table, key, served, replayed = verdict.difference
    place = f"{table.name} row {'/'.join(map(str, msgspec.to_builtins(key)))}"
    click.echo(printable(f"The first difference is in {place}, at position {verdict.position}"))
    if served is None or replayed is None:
        click.echo(f"  only the {'service' if served else 'replay'} has that row")
        return DRIFT_FOUND
    for column in table.columns:
        if (theirs := getattr(served, column)) != (ours := getattr(replayed, column)):
            service_has, replay_has = (encode_json(one).decode() for one in (theirs, ours))
            click.echo(
                printable(f"  {column}: the service has {service_has}, the replay {replay_has}")
            )
    return DRIFT_FOUND


@click.command()
@options.log_option
def reset(address: LogAddress) -> None:
    """Discard everything derived from a log: checkpoints, milestones, pools and drift.

    Stop the workers first. Started again, they derive it all from offset 0. Events and rejected
    records are not touched.

    \b
    Example:
      resledger reset --from kafka://127.0.0.1:9092/prod
    """
    asyncio.run(_reset(address))
    click.echo(f"Discarded what was derived from {address}. Start the workers to derive it again.")


async def _reset(address: LogAddress) -> None:
    async with open_log(address):  # Refuses a log that does not exist, rather than creating it.
        pass
    async with open_storage(address, write=True) as storage:
        await storage.outputs.discard(DERIVED)


@click.command("use-registry")
@options.log_option
def use_registry(address: LogAddress) -> None:
    """Record in a log that its producers use a Schema Registry. This cannot be undone.

    A worker that starts with RESLEDGER_REGISTRY does the same. If workers have already rejected
    records for want of a registry, stop them first: what they derived is discarded.

    \b
    Example:
      resledger use-registry --from kafka://127.0.0.1:9092/prod
    """

    async def mark() -> None:
        async with open_log(address), open_storage(address, write=True) as storage:
            await registry.use_registry(storage)

    asyncio.run(mark())
    click.echo(f"{address} uses a Schema Registry. Set RESLEDGER_REGISTRY for all that read it.")


@click.command()
@options.log_option
@options.format_option
def rejected(address: LogAddress, form: str) -> None:
    """List the records, and the lines of standard input, that were not valid events.

    JSON and CSV include each one's key and value, in base64.

    \b
    Example:
      resledger rejected --from kafka://127.0.0.1:9092/prod --format json
    """
    columns = Rejected.__struct_fields__
    print_rows(asyncio.run(_rejected(address)), columns[:-2] if form == "table" else columns, form)


async def _rejected(address: LogAddress) -> list[Rejected]:
    with progress_bar("Replaying") as progress:
        async with open_log_source(address, progress) as source:
            # From the log itself, so that the list is whole even if no worker has run.
            found: list[Rejected] = []
            await replay(source, lambda batch: found.extend(batch.rejected))
            kept = await source.outputs.read_output("rejected")
    lines = (value for key, value in kept.items() if key.startswith(b"stdin/"))
    found += [Rejected(**avro.unpack(line)[1]) for line in lines]
    return sorted(found, key=lambda one: (one.received_at, one.log_partition or 0, one.offset))
