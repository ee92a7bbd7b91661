"""The fit command."""

import asyncio
import re
from typing import Any, Final

import click

from resledger.cli import options
from resledger.cli.fetch import connect, is_live, query_source, replay_for
from resledger.cli.parquet import format_option, show_rows
from resledger.projections.tables.fit import FIT, FitRequest, parse_need
from resledger.schemas.amounts import Amount
from resledger.schemas.errors import BadInput
from resledger.schemas.rows import FitRow
from resledger.schemas.times import now
from resledger.schemas.typed_times import UNLIMITED_SECONDS, parse_duration
from resledger.streams.log.address import Address
from resledger.streams.replay.replay import Moment

_SURELY_BYTES: Final = 1 << 26  # No machine has that many MiB.


def _need(text: str) -> dict[str, Amount]:
    need = parse_need(re.sub(r"(?<![^, ])gres[/:]", "", text))
    bare = re.search(r"(?:^|,) *mem *= *\+?([\d.]+) *(?:,|$)", text)
    if bare and 0 < need["mem"] < _SURELY_BYTES:
        raise BadInput(
            f"mem={bare[1]} needs a unit: {bare[1]}M as in Slurm, or {bare[1]}B for bytes"
        )
    return need


def _time_limit(text: str) -> int:
    return UNLIMITED_SECONDS if text.upper() in ("UNLIMITED", "INFINITE") else parse_duration(text)


@click.command()
@query_source
@click.option("--account", required=True)
@click.option("--partition", required=True)
@click.option(
    "--need", required=True, type=options.Parsed("need", _need), help="cpu=8,gpu=0.5,mem=16G"
)
@click.option(
    "--time",
    "seconds",
    type=options.Parsed("limit", _time_limit),
    help="The job's time limit, as in sbatch.  [default: the partition's]",
)
@options.moment_options
@format_option
def fit(address: Address, moment: Moment, form: str, **request: Any) -> None:
    """Show which of a partition's workers could take a request, and why the others could not.

    \b
    Example:
      resledger fit --from http://127.0.0.1:6066 --account ml --partition gpu --need cpu=8,gpu=2
    """
    show_rows(asyncio.run(_fit(address, moment, **request)), FitRow, form)


async def _fit(
    address: Address,
    moment: Moment,
    account: str,
    partition: str,
    need: dict[str, Amount],
    seconds: int | None,
) -> list[FitRow]:
    if is_live(address, moment):
        async with connect(address) as client:
            return await client.fit(account, partition, need, seconds=seconds or None)
    request = FitRequest(account, partition, need, now() if moment == Moment() else None, seconds)
    return await replay_for(address, FIT.query({}, arguments=request), moment)
