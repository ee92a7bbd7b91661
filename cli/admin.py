"""Commands for checking a deployment and putting it right."""

import asyncio
import logging

import click

from resledger.cli import options
from resledger.cli.fetch import connect
from resledger.cli.output import DRIFT_FOUND, printable
from resledger.cli.parquet import format_option, show_rows
from resledger.cli.process import progress_bar
from resledger.schemas import avro
from resledger.schemas.errors import BadInput
from resledger.schemas.rows import Rejected, encode_json
from resledger.streams.history.folder import discard_history, history_root
from resledger.streams.log.address import Embedded, LogAddress, Service, parse_address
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
@click.option("--local", is_flag=True, help="Check this machine's history, and no service.")
def verify(address: LogAddress, service: Service, local: bool) -> int:
    """Compare a running service's tables and history with a replay from offset 0.

    Events may keep arriving. It names the first difference, and then the exit status is 3.

    \b
    Examples:
      resledger verify --from kafka://127.0.0.1:9092/prod --service http://127.0.0.1:6066
      resledger verify --from ledger.db --local
    """
    return asyncio.run(_verify(address, None if local else service))


async def _verify(address: LogAddress, service: Service | None) -> int:
    from resledger.api.verify import verify, verify_folder

    with progress_bar("Replaying") as progress:
        async with open_log_source(address, progress) as source:
            if service is None:
                verdict = await verify_folder(source)
            else:
                async with connect(service) as client:
                    await client.tables()  # Fails before the replay if the service is not there.
                    verdict = await verify(source, client)
    if verdict.difference is None:
        click.echo(f"All {verdict.rows:,} rows equal the replay, at position {verdict.position}")
        return 0
    (place, kept, replayed), keeper = verdict.difference, "service" if service else "folder"
    click.echo(printable(f"The first difference is in {place}, at position {verdict.position}"))
    if kept is None or replayed is None:
        click.echo(f"  only the {keeper if kept else 'replay'} has that row")
        return DRIFT_FOUND
    for column in kept.__struct_fields__:
        if (theirs := getattr(kept, column)) != (ours := getattr(replayed, column)):
            it_has, replay_has = (encode_json(one).decode() for one in (theirs, ours))
            click.echo(printable(f"  {column}: the {keeper} has {it_has}, the replay {replay_has}"))
    return DRIFT_FOUND


@click.command("catch-up")
@options.log_option
def catch_up(address: LogAddress) -> None:
    """Bring a log's checkpoints and history up to date, and exit.

    Run it from cron if you run no worker, and queries will replay only what came since. Where
    workers run on a Kafka log, it leaves the checkpoints to them and fills this machine's history.

    \b
    Example:
      resledger catch-up --from ledger.db
    """
    logging.getLogger("resledger").setLevel(logging.WARNING)  # A worker's news would mislead here.
    click.echo(printable(asyncio.run(_catch_up(address))))


async def _catch_up(address: LogAddress) -> str:
    from resledger.streams.worker import catch_up

    with progress_bar("Catching up") as progress:
        async with open_log(address) as log:
            ends, is_served = await log.ends(), await catch_up.has_workers(address)
            if is_served and isinstance(address, Embedded):
                return f"A worker is running on {address}, and keeps it up to date."
            if not is_served:
                async with open_storage(address, write=True) as storage:
                    await catch_up.catch_up(storage, ends, progress)
            await catch_up.catch_up_history(log, ends, progress)
    done = "History is" if is_served else "Checkpoints and history are"
    root = history_root(address, writing=True)
    return f"{done} up to position {ends}. The history is in {root}"


@click.command()
@options.log_option
def reset(address: LogAddress) -> None:
    """Discard everything derived from a log: checkpoints, milestones, pools, drift and history.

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
    discard_history(address)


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
@format_option
def rejected(address: LogAddress, form: str) -> None:
    """List the records, and the lines of standard input, that were not valid events.

    JSON and CSV include each one's key and value, in base64.

    \b
    Example:
      resledger rejected --from kafka://127.0.0.1:9092/prod --format json
    """
    columns = Rejected.__struct_fields__
    rows = asyncio.run(_rejected(address))
    show_rows(rows, Rejected, form, columns[:-2] if form == "table" else columns)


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
