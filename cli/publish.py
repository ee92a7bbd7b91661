"""The commands that write events."""

import asyncio
from collections.abc import Iterable
from pathlib import Path
from random import Random
from typing import Final

import click

from resledger.cli import options
from resledger.cli.process import progress_bar, stop_on_signal
from resledger.projections.drift.sentences import counted
from resledger.schemas.errors import BadInput
from resledger.schemas.events import Event
from resledger.schemas.rows import Cause
from resledger.streams.log.address import EventsFile, Kafka, SourceAddress, parse_source
from resledger.streams.replay.reader import FileSource, open_source
from resledger.streams.simulation import cluster
from resledger.streams.simulation.faulty_scheduler import FAULTS, DeltaScheduler
from resledger.streams.transfer.copy import Published, publish_events, publish_file, publish_log
from resledger.streams.transfer.sinks import Sink, open_sink
from resledger.streams.transfer.stdin import follow
from resledger.streams.transfer.whole_file import is_new

_STDIN: Final = EventsFile(None)

to_option: Final = click.option(
    "--to",
    "target",
    required=True,
    type=options.Parsed("log", parse_source),
    envvar="RESLEDGER_TO",
    show_envvar=True,
    help=f"Where to append: {options.SOURCES}.",
)


@click.command()
@options.from_option(parse_source, f"What to read: {options.SOURCES}.")
@to_option
@options.partitions_option
def publish(address: SourceAddress, target: SourceAddress, partitions: int | None) -> int:
    """Append events to a log. This also exports and imports.

    A file with any invalid line appends nothing. Standard input is followed line by line: a bad
    line is reported and set aside, and makes the exit status 2. If a publish to a log is cut short,
    run it again: it leaves out what it has already appended.

    \b
    Examples:
      resledger publish --from events.jsonl --to ledger.db
      my-scheduler | resledger publish --from - --to kafka://127.0.0.1:9092/prod
      resledger publish --from kafka://127.0.0.1:9092/prod --to backup.avro
    """
    if address != _STDIN and _identity(address) == _identity(target):
        raise BadInput(f"--from and --to are both {address}")
    exported = target.path if isinstance(target, EventsFile) else None
    if (
        exported
        and not isinstance(address, EventsFile)
        and exported.is_file()
        and not is_new(exported)
    ):
        raise BadInput(
            f"{target} is not empty, and an export would repeat its events: name a new file"
        )
    if address == _STDIN:
        return 2 if asyncio.run(_follow(target, partitions)).left_out else 0
    asyncio.run(_copy(address, target, partitions))
    return 0


def _identity(address: SourceAddress) -> Kafka | Path | None:
    return address if isinstance(address, Kafka) else address.path and address.path.resolve()


async def _follow(target: SourceAddress, partitions: int | None) -> Published:
    async with open_sink(target, partitions, live=True) as sink:
        # A stream of its own: Python aborts at exit if a thread is blocked reading sys.stdin.
        stream = open(0, "rb", closefd=False)  # noqa: SIM115
        published = await follow(stream, sink, stop_on_signal())
    _report(published, target, sink)
    return published


async def _copy(address: SourceAddress, target: SourceAddress, partitions: int | None) -> None:
    with progress_bar("Reading") as progress:
        async with open_source(address, progress) as source, open_sink(target, partitions) as sink:
            if isinstance(source, FileSource):
                published = await publish_file(source, sink)
            else:
                published = await publish_log(source, sink)
    _report(published, target, sink)


async def write(events: Iterable[Event], target: SourceAddress, partitions: int | None) -> None:
    async with open_sink(target, partitions) as sink:
        published = await publish_events(events, sink)
    _report(published, target, sink)


def _report(published: Published, target: SourceAddress, sink: Sink) -> None:
    summary = f"Published {counted(published.events, 'event')} to {target}"
    if published.left_out:
        summary += f" and left out {published.left_out:,} invalid"
    if sink.position:
        summary += f", up to position {sink.position}"
    if sink.held:
        summary += f"\nThe log already held {counted(sink.held, 'record')} of them."
    if published.partial_rounds:
        rounds = counted(published.partial_rounds, "round")
        summary += f"\nLeft out {rounds} that did not reach every partition."
    click.echo(summary, err=target == _STDIN)


@click.command(context_settings={"show_default": True})
@to_option
@click.option("--seed", default=0, help="The same seed gives the same events.")
@click.option("--workers", type=click.IntRange(1, 100_000), default=100)
@click.option("--jobs-per-worker", type=click.IntRange(0), default=8, help="Not counting arrays.")
@click.option("--minutes", type=click.IntRange(1), default=10, help="Of the cluster's time.")
@click.option("--start", type=options.TIME, default="2026-01-01T00:00:00Z")
@click.option("--reports/--no-reports", default=True, help="A scheduler's figures, every 10 s.")
@click.option(
    "--fault",
    "faults",
    type=click.Choice(FAULTS),
    metavar="CAUSE",
    multiple=True,
    help=f"A fault of that scheduler, any number of: {', '.join(FAULTS)}.",
)
@click.option("--fault-rate", type=click.FloatRange(0, 1), default=0.1, help="Per opportunity.")
@options.partitions_option
def simulate(
    target: SourceAddress,
    seed: int,
    workers: int,
    jobs_per_worker: int,
    minutes: int,
    start: int,
    reports: bool,
    faults: tuple[Cause, ...],
    fault_rate: float,
    partitions: int | None,
) -> None:
    """Write the events of a simulated cluster, with array bursts, rejoins and resyncs.

    \b
    Examples:
      resledger simulate --to ledger.db --workers 500 --minutes 30
      resledger simulate --to ledger.db --fault tick-while-frozen
    """
    if faults and not reports:
        raise click.UsageError("a --fault shows only in reports: leave out --no-reports")
    workload = cluster.Workload(workers, minutes * 6, jobs_per_worker, tick_every=3)
    events = cluster.simulate(workload, seed, start)
    if reports:
        chance = Random(seed).random
        scheduler = DeltaScheduler(lambda cause, _: cause in faults and chance() < fault_rate)
        events = scheduler.report_on(events, cluster.STEP)
    asyncio.run(write(events, target, partitions))
