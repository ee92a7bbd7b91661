"""The explain command."""

import asyncio
from collections.abc import Mapping
from typing import Any, Final

import click
from msgspec.structs import asdict, fields

from resledger.cli import options
from resledger.cli.fetch import query_source, replaying
from resledger.cli.output import print_csv, print_json, print_table, printable
from resledger.cli.parquet import format_option, print_parquet
from resledger.projections.drift import sentences
from resledger.projections.drift.faults import Fault, group
from resledger.projections.history.question import Asked
from resledger.schemas import events
from resledger.schemas.amounts import Amount, amount, amounts, difference
from resledger.schemas.errors import BadInput
from resledger.schemas.json_form import to_json
from resledger.schemas.rows import encode_json
from resledger.schemas.times import spelling
from resledger.streams.history.auditing import audit
from resledger.streams.log.address import Address, EventsFile, parse_source
from resledger.streams.replay.reader import Source
from resledger.streams.replay.replay import Moment, ReplayBound, find_bound
from resledger.streams.replay.reproducer import reproduce
from resledger.streams.replay.timeline import (
    Focus,
    Timeline,
    TimelineEntry,
    job_with_alias,
    read_timeline,
)
from resledger.streams.transfer.copy import publish_events
from resledger.streams.transfer.sinks import open_sink

_TABLE_ROWS: Final = 200
_SAMPLES_SHOWN: Final = 3
_STEPS_SHOWN: Final = 20


def _new_file(text: str) -> EventsFile:
    address = parse_source(text)
    if not isinstance(address, EventsFile) or address.path is None or address.path.exists():
        raise BadInput("name a .jsonl or .avro file that does not exist yet")
    return address


@click.command()
@click.argument("worker")
@query_source
@click.option("--episode", "number", type=click.IntRange(1), help="1 is the worker's worst.")
@click.option("--around", type=options.TIME, help="Show the events around this time instead.")
@click.option("--job", help="Only this job's events, with statuses and reports.")
@click.option("--resource", help="Only this resource's episodes and figures.")
@click.option("--context", type=click.IntRange(0), default=5, show_default=True, metavar="EVENTS")
@click.option(
    "--export",
    type=options.Parsed("file", _new_file),
    help="Also write a small events file that reproduces this.",
)
@options.moment_options
@format_option
def explain(address: Address, moment: Moment, **asked: Any) -> None:
    """Show what happened on a worker, event by event.

    It shows the worker's worst episode, or the worst that is blamed on --job. With no episode, or
    with --at or --at-round, it shows the job's life, or else the last events.

    \b
    Examples:
      resledger explain n2 --from ledger.db
      resledger explain n2 --from ledger.db --around 2026-09-15T09:00:00Z --job 4242
      resledger explain n2 --from ledger.db --export bug-report.jsonl
    """
    if asked["number"] and asked["around"] is not None:
        raise click.UsageError("give --episode or --around, not both")
    asyncio.run(_explain(address, moment, **asked))


async def _explain(
    address: Address,
    moment: Moment,
    worker: str,
    number: int | None,
    around: int | None,
    job: str | None,
    resource: str | None,
    context: int,
    export: EventsFile | None,
    form: str,
) -> None:
    focus, fault = Focus(worker, None, job, around, context, form == "table"), None
    focus = focus._replace(to_export=export is not None)
    async with replaying(address) as source:
        bound = await find_bound(source, moment)
        if job:
            focus = focus._replace(job=await job_with_alias(source, bound, worker, job))
        if number or (around is None and moment == Moment()):
            focus, fault = await _on_episode(source, bound, focus, resource, number)
        timeline = await read_timeline(source, bound, focus)
        if not timeline.entries:
            whose = f"of job {job!r} on {worker!r}" if job else f"of the worker {worker!r}"
            raise BadInput(f"{address} has no events {whose} to show")
        if export:
            kept = await reproduce(source, bound, focus, timeline)
            async with open_sink(export) as sink:
                await publish_events(kept, sink)
            click.echo(f"Wrote {len(kept):,} events to {export}", err=True)
    if form == "table":
        _print_table(focus, fault, timeline, resource)
    else:
        _print_data(focus, timeline.entries, form)


async def _on_episode(
    source: Source, bound: ReplayBound, focus: Focus, resource: str | None, number: int | None
) -> tuple[Focus, Fault | None]:
    episodes = (
        await audit(source, Asked(where={"worker": (focus.worker,)}, resource=resource), bound)
    ).episodes
    faults = group(episodes)
    if number is None and focus.job:
        episodes = [one for one in episodes if any(focus.job in step.jobs for step in one.steps)]
    elif number and number > len(episodes):
        raise BadInput(f"there is no episode {number}: {focus.worker!r} has {len(episodes)}")
    if not episodes:
        return focus, None
    episode = episodes[(number or 1) - 1]
    return focus._replace(episode=episode), next(one for one in faults if episode in one.episodes)


def _print_data(focus: Focus, entries: list[TimelineEntry], form: str) -> None:
    if form == "json":
        timeline = [{**asdict(entry), "event": to_json(entry.event)} for entry in entries]
        print_json({"worker": focus.worker, "episode": focus.episode, "timeline": timeline})
        return
    names = [name for name in TimelineEntry.__struct_fields__ if name != "event"]
    if form == "parquet":
        types = {field.name: field.type for field in fields(TimelineEntry)}
        columns = {name: (types[name], [getattr(one, name) for one in entries]) for name in names}
        texts = [encode_json(to_json(one.event)).decode() for one in entries]
        print_parquet(columns | {"event": (str, texts)})
        return
    cells = ([*(getattr(one, name) for name in names), to_json(one.event)] for one in entries)
    print_csv([*names, "event"], cells)


def _print_table(
    focus: Focus, fault: Fault | None, timeline: Timeline, resource: str | None
) -> None:
    spell = spelling(entry.at for entry in timeline.entries)
    if fault:
        peaks, steps = sentences.peaks(fault), fault.steps if len(fault.steps) > 1 else []
        lines = [f"{focus.worker} was off by up to {peaks}. {sentences.sentence(fault, spell)}"]
        lines += [f"  {sentences.step_sentence(one, spell)}" for one in steps[:_STEPS_SHOWN]]
        if len(steps) > _STEPS_SHOWN:
            lines.append(f"  {len(steps) - _STEPS_SHOWN} more steps: see audit --format json")
        click.echo("\n".join(map(printable, lines)) + "\n")
    resource = resource or (focus.episode.resource if focus.episode else None)
    rows = [_row(entry, focus, resource) for entry in timeline.entries]
    for row, entry in zip(rows, timeline.entries):
        if run := timeline.folded.get(entry.offset):
            row[-2] = f"{run[0]:,} rounds, until {spell(run[1].at)}"
    if (hidden := len(rows) - _TABLE_ROWS) > 1:
        gap = ["...", *[""] * 6, f"{hidden:,} more events: see --format csv"]
        rows[_TABLE_ROWS // 2 : -_TABLE_ROWS // 2] = [gap]
    print_table(["offset", "at", "status", "ledger", "scheduler", "drift", "event", "note"], rows)


def _row(entry: TimelineEntry, focus: Focus, resource: str | None) -> list[Any]:
    def shown(figures: Mapping[str, Amount] | None, sign: bool = False) -> str:
        if resource is None or figures is None:
            return amounts(figures or {}, sign)
        return amount(resource, figures[resource], sign) if resource in figures else ""

    ours = {resource: 0, **entry.ledger} if resource else entry.ledger
    drift = {
        name: difference(told, ours.get(name, 0)) for name, told in (entry.reported or {}).items()
    }
    notes = ["<== CULPRIT"] * entry.culprit + ([entry.refused] if entry.refused else [])
    job = focus.job or (focus.episode.job if focus.episode else None)
    return [
        *(entry.offset, entry.at, entry.status, shown(ours), shown(entry.reported)),
        shown({name: by for name, by in drift.items() if by}, sign=True),
        f"{entry.type} {_details(entry.event, job)}".strip(),
        " ".join(notes),
    ]


def _details(event: events.Event, job: str | None) -> str:
    match event:
        case events.JobStarted() | events.JobResized():
            return f"{event.job}: {amounts(event.reserved)}" + ", suspended" * event.suspended
        case events.JobAccounted():
            return f"{event.job}: {amounts(event.reserved)}"
        case events.ReportWithheld():
            return event.reason
        case events.JobFinished():
            return event.job
        case events.WorkerDeclared():
            return amounts(event.capacity)
        case events.WorkerStatus():
            return event.status + (f": {event.reason}" if event.reason else "")
        case events.Round():
            return str(event.round)
        case events.Resync():
            return f"of {len(event.jobs)}" + ", complete" * event.complete
        case events.Rusage():
            samples = [
                f"{name}: {resource} {_sample(resource, sample)}"
                for resource, by_job in event.usage.items()
                for name, sample in by_job.items()
                if job in (None, name)
            ]
            return ", ".join(samples[:_SAMPLES_SHOWN] + ["..."] * (len(samples) > _SAMPLES_SHOWN))
    return ""


def _sample(resource: str, sample: Amount) -> str:
    return amount(resource, sample) if 0 <= sample <= events.MAX_AMOUNT else "not measured"
