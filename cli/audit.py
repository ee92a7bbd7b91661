"""The audit command."""

import asyncio
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Final

import click
import humanize
from msgspec.structs import astuple

from resledger.cli import options
from resledger.cli.asking import as_parameters
from resledger.cli.fetch import (
    can_ask_again,
    check_workers,
    connect,
    fetch_rows,
    is_live,
    query_source,
    replaying,
)
from resledger.cli.filters import say_if_unknown
from resledger.cli.output import (
    DRIFT_FOUND,
    NO_VERDICT,
    print_json,
    print_table,
    printable,
)
from resledger.cli.parquet import format_option, show_rows
from resledger.projections.drift import sentences
from resledger.projections.drift.faults import Fault, group
from resledger.projections.drift.sentences import Spell, counted
from resledger.projections.drift.verdict import Audit, Scope
from resledger.projections.history.audit import AUDIT, scope_of
from resledger.projections.history.question import Asked
from resledger.projections.tables.catalog import REPORTS
from resledger.schemas import hosts
from resledger.schemas.rows import Episode, UnconfirmedRun
from resledger.schemas.times import SECOND, micros, now, spelling
from resledger.streams.history.auditing import audit as audit_source
from resledger.streams.log.address import Address
from resledger.streams.replay.replay import Moment, find_bound

_SECONDS_SPELT_OUT: Final = 300


@click.command()
@query_source
@click.option("--worker", type=options.WORKERS, help="Only these workers, such as gpu[01-04].")
@click.option("--resource", help="Only this resource.")
@click.option("--unconfirmed", is_flag=True, help="Also list the runs that are not episodes.")
@options.period_options(
    "Only what had not ended by this time.", "Only what had begun by this time."
)
@options.moment_options
@format_option
def audit(
    address: Address,
    worker: frozenset[str] | None,
    resource: str | None,
    unconfirmed: bool,
    since: int,
    until: int | None,
    moment: Moment,
    form: str,
) -> int:
    """Find where a scheduler's figures drifted from the ledger's, since when, and why.

    The exit status is 3 if there is drift. Otherwise it is 4 if no report could be compared, or
    if some differed and the timing was too poor to judge them.

    \b
    Examples:
      resledger audit --from ledger.db
      resledger audit --from kafka://127.0.0.1:9092/prod --resource mem --since 2026-09-15T00:00:00Z
    """
    where: dict[str, Any] = {"worker": tuple(worker)} if worker else {}
    asked = Asked(since, until, where, resource=resource, unconfirmed=unconfirmed)
    result = asyncio.run(run_audit(address, asked, moment))
    if form == "table":
        print_audit(result)
    elif form == "json":
        print_json(result)
        _echo(sentences.caveats(result), err=True)
    else:
        if result.unconfirmed is None:
            show_rows(result.episodes, Episode, form)
        else:
            show_rows(result.unconfirmed, UnconfirmedRun, form)
        _echo(_summary(result, group(result.episodes)), err=True)
    if latest := result.latest_event_at:
        click.echo(_how_fresh(latest), err=True)
    if not result.reports_compared and can_ask_again(address):
        asyncio.run(_check_filters(address, scope_of(asked), moment))
    if result.found_drift:
        return DRIFT_FOUND
    return NO_VERDICT if result.reports_unjudged or not result.reports_compared else 0


def _how_fresh(latest: datetime) -> str:
    """A clean audit says nothing of the time since a bridge died."""
    seconds = max(0, now() - micros(latest)) // SECOND
    age = f"{seconds} s" if seconds < _SECONDS_SPELT_OUT else humanize.naturaldelta(seconds)
    return f"The newest event is {age} old: {spelling([latest])(latest)}."


async def _check_filters(address: Address, scope: Scope, moment: Moment) -> None:
    if scope.workers:
        await check_workers(address, scope.workers, moment)
    if scope.resource:
        known = (row.resource for row in await fetch_rows(address, REPORTS, {}, moment))
        say_if_unknown("resource", [scope.resource], known, "any report")


async def run_audit(address: Address, asked: Asked, moment: Moment) -> Audit:
    if not is_live(address, moment):
        async with replaying(address) as source:
            return await audit_source(source, asked, await find_bound(source, moment))
    async with connect(address) as client:
        answer = await client.audit(**as_parameters(AUDIT, asked))
    if short := answer.short_of_evidence:
        note = f"An audit of the log itself keeps more evidence on {hosts.collect(short)}."
        click.echo(printable(note), err=True)
    return Audit(*astuple(answer)[: len(Audit.__struct_fields__)])


def print_audit(result: Audit) -> None:
    faults = group(result.episodes)
    if faults:
        names = ["worker", "peak", "since", "lasted", "cause", "what_happened"]
        print_table(names, (_row(one, spelling(sentences.moments([one]))) for one in faults))
        click.echo()
    if result.unconfirmed:
        click.echo("Unconfirmed runs:")
        show_rows(result.unconfirmed, UnconfirmedRun, "table")
        click.echo()
    _echo(_summary(result, faults))


def _row(fault: Fault, spell: Spell) -> list[str]:
    end = fault.resolved_at
    return [
        ", ".join(fault.workers),
        sentences.peaks(fault),
        spell(fault.first_seen),
        humanize.naturaldelta(end - fault.first_seen) if end else "still open",
        fault.shared.cause,
        sentences.sentence(fault, spell),
    ]


def _summary(result: Audit, faults: list[Fault]) -> Iterator[str]:
    if result.reports_compared:
        found = counted(len(result.episodes), "episode") if faults else "no episodes"
        if len(faults) < len(result.episodes):
            found = f"{counted(len(faults), 'fault')} in {found}"
        unconfirmed = counted(result.unconfirmed_runs, "unconfirmed run")
        yield f"Compared {counted(result.reports_compared, 'report')}: {found}, {unconfirmed}."
    yield from sentences.caveats(result)


def _echo(lines: Iterator[str], err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)
