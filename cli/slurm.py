"""The commands that bring in Slurm's state: `bridge slurm`, `import slurm` and `import sacct`."""

import asyncio
from collections.abc import Iterator
from datetime import tzinfo
from functools import partial
from pathlib import Path
from typing import Any, Final

import click

from resledger.cli import options
from resledger.cli.bridge import Follow, run_bridge
from resledger.cli.fetch import feed
from resledger.cli.output import print_table, printable
from resledger.cli.publish import to_option, write
from resledger.schemas.errors import BadInput
from resledger.schemas.times import HOUR, SECOND, Micros, as_datetime, now
from resledger.streams.bridges.saved_text import reading
from resledger.streams.bridges.slurm import sacct
from resledger.streams.bridges.slurm.bridge import Intervals, follow
from resledger.streams.bridges.slurm.sacct_import import ImportPlanner, Plan, Runaway
from resledger.streams.bridges.slurm.snapshot_files import read_snapshot
from resledger.streams.bridges.slurm.translate import Translator
from resledger.streams.log.address import EventsFile, Kafka, SourceAddress
from resledger.streams.log.open import open_log
from resledger.streams.replay.replay import Moment

_FILE: Final = click.Path(dir_okay=False, path_type=Path)

zone_option: Final = options.zone_option("The zone of the files' times.  [default: this machine's]")


@run_bridge("slurm")
@click.option("--poll-every", type=options.Seconds(0.1), default=30)
@click.option(
    "--resync-every", default=600, help="Repeat everything this often.", type=options.Seconds(0)
)
@click.option(
    "--sample-every", default=120, help="Memory, by sstat. 0 is never.", type=options.Seconds(0)
)
@click.option("--polls", type=click.IntRange(1), help="Stop after this many.")
def bridge_slurm(**intervals: Any) -> Follow:
    """Poll Slurm, read-only, and publish what changed, with Slurm's own figures to audit.

    \b
    Examples:
      resledger bridge slurm --to ledger.db --serve
      resledger bridge slurm --to ledger.db --polls 3 --poll-every 10
      resledger bridge slurm --to kafka://127.0.0.1:9092/prod
    """
    return partial(follow, intervals=Intervals(**intervals))


@click.command("slurm")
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


@click.command("sacct")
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
    """Bill the jobs in a dump of `sacct` as Slurm does. None is counted twice.

    \b
    Example:
      sacct -a -D -X -P --noconvert -S 2026-09-01 > dump.txt \\
        -o JobIDRaw,JobID,Account,User,Partition,QOS,State,Start,End,Elapsed,NodeList,AllocTRES
      resledger import sacct dump.txt --to ledger.db
    """
    with reading(file) as text:
        dump = sacct.read_dump(text, columns.split(",") if columns else None, delimiter, zone)
        runs = dump.runs
        if any((run.end or run.start) > now() + HOUR for run in runs):
            raise BadInput("its times are in the future: give the cluster's zone with --zone")
    # A running job's elapsed time dates the dump. Failing that, the file's own date does.
    clocks = [run.start + run.elapsed for run in runs if run.end is None and run.elapsed]
    dumped_at = max(clocks, default=int(file.stat().st_mtime) * SECOND)
    planner = ImportPlanner(runs)
    asyncio.run(_read_target(target, partitions, planner))
    plan = planner.plan(min(dumped_at, now()))
    asyncio.run(write(plan.events, target, partitions))
    click.echo("\n".join(map(printable, _notes(dump, plan))), err=target == EventsFile(None))
    if plan.runaways:
        _print_runaways(plan.runaways)


def _notes(dump: sacct.Dump, plan: Plan) -> Iterator[str]:
    known = f"{plan.known:,} already in the log"
    yield f"Jobs: {plan.new:,} new, {known}, {dump.never_ran:,} never ran."
    if plan.corrected:
        yield f"{plan.corrected:,} of those in the log are now billed by this dump."
    if plan.split:
        yield f"{plan.split:,} ran on several nodes. Their even split is an estimate."
    if plan.billed_twice:
        yield (
            f"{len(plan.billed_twice):,} shrank, such as {plan.billed_twice[0]}, and Slurm counts "
            "the time before that in both parts. So does usage."
        )
    yield from dump.notes()
    if dump.runs and not any(run.labels.account for run in dump.runs):
        yield "No job has an Account, so usage by account will not tell them apart."


def _print_runaways(runaways: list[Runaway]) -> None:
    click.echo("\nAccounting calls these running, and the controller no longer knows them:")
    stale = "may have ended after this dump was taken: dump again"
    rows = (
        [
            run.id,
            run.labels.account,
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
