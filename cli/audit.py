"""The audit command."""

import asyncio
from collections.abc import Mapping
from typing import Any, Final

import click
import humanize

from resledger.cli import options
from resledger.cli.fetch import fetch_rows, is_live, query_source, replaying
from resledger.cli.output import (
    DRIFT_FOUND,
    counted,
    print_json,
    print_rows,
    print_table,
    short_time,
)
from resledger.projections.drift.verdict import Audit, Scope, conclude, tally_tables
from resledger.projections.ledger import count_rejected
from resledger.projections.tables.catalog import COUNTS, DRIFT, REPORTS
from resledger.schemas.amounts import amount
from resledger.schemas.rows import Cause, Episode
from resledger.schemas.times import END_OF_TIME
from resledger.streams.log.address import Address
from resledger.streams.replay.auditing import audit as audit_source
from resledger.streams.replay.replay import Moment, find_bound

_MISTAKES: Final[Mapping[Cause, str]] = {
    "tick-while-frozen": "applied a sample of {job} to the frozen pool",
    "charge-while-frozen": "charged or released {job} on the frozen pool",
    "reset-while-frozen": "reset the frozen pool at a round",
    "sentinel-charged": 'charged a "not measured" sample of {job}',
    "usage-reset-by-resync": "forgot the usage of {job} at a resync",
    "missed-charge": "never charged {job}",
    "double-charge": "charged {job} twice",
    "missed-release": "never released {job}",
    "double-release": "released {job} twice",
    "shared-release": "freed the devices of {job}, though another job holds them",
    "awaiting-rebuild": "kept its frozen pool until the next round, which is harmless",
}


@click.command()
@query_source
@click.option("--worker", help="Only this worker.")
@click.option("--resource", help="Only this resource.")
@options.period_options(
    "Only what had not ended by this time.", "Only what had begun by this time."
)
@options.moment_options
@options.format_option
def audit(
    address: Address,
    worker: str | None,
    resource: str | None,
    since: int,
    until: int | None,
    moment: Moment,
    form: str,
) -> int:
    """Find where a scheduler's figures drifted from the ledger's, since when, and why.

    The exit status is 3 if there is drift.

    \b
    Examples:
      resledger audit --from ledger.db
      resledger audit --from kafka://127.0.0.1:9092/prod --resource mem --since 2026-09-15T00:00:00Z
    """
    scope = Scope(worker, resource, since, END_OF_TIME if until is None else until)
    result = asyncio.run(run_audit(address, scope, moment))
    if form == "table":
        print_audit(result)
    else:
        print_json(result) if form == "json" else print_rows(result.episodes, DRIFT.columns, form)
        if form == "csv" or not result.reports_compared or result.rejected_records:
            click.echo(summary(result), err=True)
    if is_live(address, moment):
        click.echo("A service keeps recent episodes only. For all, audit its log.", err=True)
    return DRIFT_FOUND if result.found_drift else 0


async def run_audit(address: Address, scope: Scope, moment: Moment) -> Audit:
    if is_live(address, moment):
        where = {} if scope.worker is None else {"worker": scope.worker}
        episodes = await fetch_rows(address, DRIFT, where, moment)
        tally = tally_tables(scope, episodes, await fetch_rows(address, REPORTS, where, moment))
        counts = await fetch_rows(address, COUNTS, {}, moment)
        return conclude(tally, count_rejected((row.reason, row.count) for row in counts))
    async with replaying(address) as source:
        return await audit_source(source, scope, await find_bound(source, moment))


def print_audit(result: Audit) -> None:
    if result.episodes:
        names = ["worker", "resource", "peak", "since", "lasted", "cause", "what_happened"]
        print_table(names, map(_row, result.episodes))
        click.echo()
    click.echo(summary(result))


def _row(episode: Episode) -> list[Any]:
    lasted = "still open"
    if episode.resolved_at:
        lasted = humanize.naturaldelta(episode.resolved_at - episode.first_seen)
    resource = episode.resource + f" ({episode.basis})" * (episode.basis != "charged")
    peak = amount(episode.resource, episode.peak, sign=True)
    return [
        episode.worker,
        resource,
        peak,
        episode.first_seen,
        lasted,
        episode.cause,
        sentence(episode),
    ]


def sentence(episode: Episode) -> str:
    causes = sorted({one.cause for one in episode.explanations})
    if episode.cause != "unexplained":
        job = f"job {episode.job}" if episode.job else "one or more jobs"
        mistake = _MISTAKES[episode.cause].format(job=job)
        if event := episode.event:
            return f"The scheduler {mistake} ({event.type} at {short_time(event.at)})."
        return f"The scheduler {mistake} ({episode.candidates} events fit equally well)."
    if causes == ["awaiting-rebuild"]:
        return "The scheduler may only be awaiting its next round, but has not agreed again yet."
    if causes:
        fitting = " or ".join(causes) if episode.candidates == len(episode.explanations) else None
        return f"The amount fits {fitting or 'several causes'}, and the log cannot say which."
    return "No event that the scheduler could have mishandled accounts for the amount."


def summary(result: Audit) -> str:
    if not result.reports_compared:
        text = "Nothing could be compared: there are no pool_reported events in this scope."
    else:
        found = counted(len(result.episodes), "episode") if result.episodes else "no episodes"
        unconfirmed = counted(result.unconfirmed_runs, "unconfirmed run")
        text = f"Compared {counted(result.reports_compared, 'report')}: {found}, {unconfirmed}."
    if result.rejected_records:
        text += (
            f"\nThe ledger lacks {counted(result.rejected_records, 'rejected record')}, which can "
            "cause or hide drift: see `resledger rejected`."
        )
    return text
