"""The commands that bring in Slurm's state: `bridge slurm`, `import slurm` and `import sacct`."""

import asyncio
from datetime import tzinfo
from pathlib import Path
from typing import Any, Final

import click

from resledger.cli import options
from resledger.cli.fetch import feed
from resledger.cli.output import print_table, time_log_lines
from resledger.cli.process import stop_on_signal
from resledger.cli.publish import to_option, write
from resledger.schemas.errors import BadInput
from resledger.schemas.times import HOUR, SECOND, Micros, as_datetime, now
from resledger.streams.bridges.slurm import sacct
from resledger.streams.bridges.slurm.bridge import Bridge, Intervals
from resledger.streams.bridges.slurm.sacct_import import ImportPlanner, Runaway
from resledger.streams.bridges.slurm.snapshot_files import read_snapshot, reading
from resledger.streams.bridges.slurm.translate import Translator
from resledger.streams.log.address import EventsFile, Kafka, LogAddress, SourceAddress, parse_log
from resledger.streams.log.open import open_log, open_storage
from resledger.streams.replay.replay import Moment
from resledger.streams.util.tasks import race

_FILE: Final = click.Path(dir_okay=False, path_type=Path)

zone_option: Final = options.zone_option("The zone of the files' times.  [default: this machine's]")


@click.group()
def bridge() -> None:
    """Follow a running scheduler.

    \b
    Example:
      resledger bridge slurm --to ledger.db
    """


@bridge.command("slurm", context_settings={"show_default": True, "auto_envvar_prefix": "RESLEDGER"})
@click.option(
    "--to",
    "target",
    required=True,
    type=options.Parsed("log", parse_log),
    envvar="RESLEDGER_TO",
    help="An embedded log (.db) or kafka://HOST:PORT/NAMESPACE.",
)
@click.option("--poll-every", type=options.Seconds(0.1), default=30)
@click.option(
    "--resync-every", default=600, help="Repeat everything this often.", type=options.Seconds(0)
)
@click.option(
    "--sample-every", default=120, help="Memory, by sstat. 0 is never.", type=options.Seconds(0)
)
@click.option("--polls", type=click.IntRange(1), help="Stop after this many.")
@options.partitions_option
def bridge_slurm(target: LogAddress, partitions: int | None, **intervals: Any) -> None:
    """Poll Slurm, read-only, and publish what changed, with Slurm's own figures to audit.

    \b
    Examples:
      resledger bridge slurm --to ledger.db --polls 3 --poll-every 10
      resledger bridge slurm --to kafka://127.0.0.1:9092/prod
    """
    time_log_lines()

    async def run() -> None:
        async with open_storage(target, write=True, partitions=partitions) as storage:
            await race(Bridge(storage, Intervals(**intervals)).run(), stop_on_signal().wait())

    asyncio.run(run())


@click.group("import")
def import_() -> None:
    """Append what a scheduler's own commands printed.

    \b
    Example:
      resledger import sacct dump.txt --to ledger.db
    """


@import_.command("slurm")
@click.option(
    "--nodes", type=_FILE, required=True, help="From `scontrol -a -d show node`, or JSON."
)
@click.option("--jobs", type=_FILE, required=True, help="From `scontrol -a -d show job`, or JSON.")
@to_option
@click.option("--at", type=options.TIME, help="When the snapshot was taken.  [default: now]")
@zone_option
@options.partitions_option
def import_slurm(
    nodes: Path,
    jobs: Path,
    target: SourceAddress,
    at: Micros | None,
    zone: tzinfo | None,
    partitions: int | None,
) -> None:
    """Append one saved snapshot. It takes two to confirm a difference.

    \b
    Example:
      resledger import slurm --nodes nodes.txt --jobs jobs.txt --to ledger.db
    """
    snapshot = read_snapshot(nodes, jobs, zone)
    events = Translator().translate(snapshot, now() if at is None else at, everything=True)
    asyncio.run(write(list(events), target, partitions))


@import_.command("sacct")
@click.argument("file", type=_FILE)
@to_option
@click.option("--columns", help="For a dump with no header: sacct's names, with commas between.")
@click.option("--delimiter", help="If it cannot be told from the first line.")
@zone_option
@options.partitions_option
def import_sacct(
    file: Path,
    target: SourceAddress,
    columns: str | None,
    delimiter: str | None,
    zone: tzinfo | None,
    partitions: int | None,
) -> None:
    """Append the jobs in a dump of `sacct -P`. Those that the log already holds are left out.

    \b
    Example:
      sacct -a -D -X -P --noconvert -S 2026-09-01 \\
        -o JobIDRaw,Account,User,Partition,Start,End,Elapsed,NodeList,AllocTRES > dump.txt
      resledger import sacct dump.txt --to ledger.db
    """
    with reading(file) as text:
        runs, never_ran = sacct.read_runs(
            text, columns.split(",") if columns else None, delimiter, zone
        )
        if any((run.end or run.start) > now() + HOUR for run in runs):
            raise BadInput("its times are in the future: give the cluster's zone with --zone")
    # A running job's elapsed time dates the dump. Failing that, the file's own date does.
    clocks = [run.start + run.elapsed for run in runs if run.end is None and run.elapsed]
    dumped_at = max(clocks, default=int(file.stat().st_mtime) * SECOND)
    planner = ImportPlanner(runs)
    asyncio.run(_read_target(target, partitions, planner))
    plan = planner.plan(dumped_at)
    asyncio.run(write(plan.events, target, partitions))
    notes = [f"Jobs: {plan.new:,} new, {plan.known:,} already in the log, {never_ran:,} never ran."]
    if plan.estimated:
        notes.append(f"{plan.estimated:,} ran on several nodes. Their even split is an estimate.")
    if runs and not any(run.account for run in runs):
        notes.append("No job has an Account, so usage by account will not tell them apart.")
    piped = target == EventsFile(None)
    click.echo("\n".join(notes), err=piped)
    if plan.runaways:
        _print_runaways(plan.runaways)


def _print_runaways(runaways: list[Runaway]) -> None:
    click.echo("\nAccounting calls these running, and the controller no longer knows them:")
    stale = "may have ended after this dump was taken: dump again"
    rows = (
        [
            run.id,
            run.account,
            tuple(run.nodes),
            *map(as_datetime, (run.start, seen)),
            "runaway" if certain else stale,
        ]
        for run, seen, certain in runaways
    )
    print_table(["job", "account", "nodes", "started", "last_seen", "verdict"], rows)


async def _read_target(
    target: SourceAddress, partitions: int | None, planner: ImportPlanner
) -> None:
    if isinstance(target, Kafka):
        async with open_log(target, write=True, partitions=partitions):
            pass
    elif target.path is None or not target.path.exists() or not target.path.stat().st_size:
        return
    await feed(target, Moment(), planner.apply)
