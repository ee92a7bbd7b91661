"""The audit command."""

import asyncio
from collections.abc import Iterator

import click
import humanize

from resledger.cli import options
from resledger.cli.fetch import (
    can_ask_again,
    check_workers,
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
    print_rows,
    print_table,
    printable,
)
from resledger.projections.drift import sentences
from resledger.projections.drift.faults import Fault, group
from resledger.projections.drift.sentences import Spell, counted
from resledger.projections.drift.verdict import Audit, Scope, conclude, tally_tables
from resledger.projections.shard.shard import count_rejected
from resledger.projections.tables.catalog import COUNTS, DRIFT, REPORTS, TIMING, WITHHELD
from resledger.schemas.rows import UnconfirmedRun
from resledger.schemas.times import END_OF_TIME, spelling
from resledger.streams.log.address import Address
from resledger.streams.replay.auditing import audit as audit_source
from resledger.streams.replay.replay import Moment, find_bound


@click.command()
@query_source
@click.option("--worker", type=options.WORKERS, help="Only these workers, such as gpu[01-04].")
@click.option("--resource", help="Only this resource.")
@click.option("--unconfirmed", is_flag=True, help="Also list the runs that are not episodes.")
@options.period_options(
    "Only what had not ended by this time.", "Only what had begun by this time."
)
@options.moment_options
@options.format_option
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
    scope = Scope(worker, resource, since, END_OF_TIME if until is None else until, unconfirmed)
    result = asyncio.run(run_audit(address, scope, moment))
    if form == "table":
        print_audit(result)
    elif form == "json":
        print_json(result)
        _echo(sentences.caveats(result), err=True)
    else:
        if result.unconfirmed is None:
            print_rows(result.episodes, DRIFT.columns, form)
        else:
            print_rows(result.unconfirmed, UnconfirmedRun.__struct_fields__, form)
        _echo(_summary(result, group(result.episodes)), err=True)
    if not result.reports_compared and can_ask_again(address):
        asyncio.run(_check_filters(address, scope, moment))
    if is_live(address, moment) and not unconfirmed:
        click.echo("A service keeps recent episodes only. For all, audit its log.", err=True)
    if result.found_drift:
        return DRIFT_FOUND
    return NO_VERDICT if result.reports_unjudged or not result.reports_compared else 0


async def _check_filters(address: Address, scope: Scope, moment: Moment) -> None:
    if scope.workers:
        await check_workers(address, scope.workers, moment)
    if scope.resource:
        known = (row.resource for row in await fetch_rows(address, REPORTS, {}, moment))
        say_if_unknown("resource", [scope.resource], known, "any report")


async def run_audit(address: Address, scope: Scope, moment: Moment) -> Audit:
    if is_live(address, moment) and not scope.list_unconfirmed:
        where = {} if scope.only_worker is None else {"worker": scope.only_worker}
        tally = tally_tables(
            scope,
            await fetch_rows(address, DRIFT, where, moment),
            await fetch_rows(address, REPORTS, where, moment),
            await fetch_rows(address, TIMING, where, moment),
            await fetch_rows(address, WITHHELD, where, moment),
        )
        counts = await fetch_rows(address, COUNTS, {}, moment)
        return conclude(tally, count_rejected((row.reason, row.count) for row in counts))
    async with replaying(address) as source:
        return await audit_source(source, scope, await find_bound(source, moment))


def print_audit(result: Audit) -> None:
    faults = group(result.episodes)
    if faults:
        names = ["worker", "peak", "since", "lasted", "cause", "what_happened"]
        print_table(names, (_row(one, spelling(sentences.moments([one]))) for one in faults))
        click.echo()
    if result.unconfirmed:
        click.echo("Unconfirmed runs:")
        print_rows(result.unconfirmed, UnconfirmedRun.__struct_fields__, "table")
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
