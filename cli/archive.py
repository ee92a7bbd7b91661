"""The command that moves a log's old records to its archive."""

import asyncio
from typing import TYPE_CHECKING, cast

import click
from humanize import naturalsize

from resledger.cli import options
from resledger.cli.output import printable
from resledger.cli.process import progress_bar
from resledger.projections.drift.sentences import counted
from resledger.schemas.times import rfc3339
from resledger.streams.log.address import LogAddress
from resledger.streams.log.archive.log import WholeLog
from resledger.streams.log.archive.places import parse_place
from resledger.streams.log.open import open_log

if TYPE_CHECKING:
    from resledger.streams.transfer.archive import Archived


@click.command()
@options.log_option
@click.option(
    "--to",
    "place",
    required=True,
    type=options.Parsed("place", parse_place),
    help="A folder or s3://BUCKET/PREFIX. Earlier files that are elsewhere are copied to it.",
)
@click.option("--before", type=options.TIME, help="Move the records dated before this time.")
@click.option("--check", is_flag=True, help="First read every earlier file, to find any damage.")
def archive(address: LogAddress, place: str, before: int | None, check: bool) -> None:
    """Move a log's old records to an archive, and free their space.

    Records are deleted only once their copy has been read back. Every command then reads through
    the archive, so it must stay in reach of all that read the log. This is safe to kill, to repeat
    and to run beside stream workers.

    \b
    Examples:
      resledger archive --from ledger.db --to archive --before 2026-01-01T00:00:00Z
      resledger archive --from kafka://127.0.0.1:9092/prod --to s3://ledger/archive --check
    """
    if before is None and not check:
        raise click.UsageError("give --before, or --check, or both")
    done = asyncio.run(_archive(address, place, before, check))
    lines = []
    if check:
        lines.append(f"Checked {counted(len(done.earlier), 'file')}, and found no damage.")
    if moved := [file.place for file in done.earlier if file.place != place]:
        former = ", ".join(sorted(set(moved)))
        lines.append(f"The log now reads {counted(len(moved), 'file')} in {place}, not {former}.")
    if done.files:
        size = naturalsize(sum(file.size for file in done.files))
        lines.append(
            f"Archived {counted(done.records, 'record')} to {place}, "
            f"in {counted(len(done.files), 'file')} of {size}."
        )
    elif before is not None:
        lines.append("There is nothing to archive.")
    if done.kept_from is not None:
        lines.append(f"It stopped at an event dated {rfc3339(done.kept_from)}.")
    click.echo("\n".join(map(printable, lines)))


async def _archive(address: LogAddress, place: str, before: int | None, check: bool) -> "Archived":
    from resledger.streams.transfer.archive import archive  # Late, as Arrow is slow to load.

    with progress_bar("Archiving") as progress:
        # Opened to read first, which refuses a log that does not exist rather than creating it.
        async with open_log(address), open_log(address, write=True) as log:
            return await archive(cast(WholeLog, log), place, before, check, progress)
