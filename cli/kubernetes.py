"""The commands that bring in Kubernetes' state: `bridge kubernetes` and `import kubernetes`."""

import asyncio
from collections import Counter
from datetime import tzinfo
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final

import click

from resledger.cli import options
from resledger.cli.bridge import Follow, run_bridge, to_log_option
from resledger.cli.publish import write
from resledger.schemas.errors import LedgerError
from resledger.schemas.events import PoolReported, ReportWithheld
from resledger.schemas.times import SECOND, now
from resledger.streams.bridges.kubernetes.cache_dump import Dump, read_dumps, reports
from resledger.streams.bridges.kubernetes.contact import told_after
from resledger.streams.bridges.saved_text import reading
from resledger.streams.log.address import LogAddress
from resledger.streams.log.open import open_storage

# After an outage, Kubernetes' controllers wait up to a minute before they list again.
_lag_option: Final = click.option(
    "--lag",
    type=options.Seconds(0),
    default=90,
    show_default=True,
    help="How far behind the pods a healthy controller's cache may be.",
)


@run_bridge("kubernetes")
@click.option("--kubeconfig", metavar="FILE", help="[default: $KUBECONFIG, or ~/.kube/config]")
@click.option("--context", help="[default: the kubeconfig's current one]")
@click.option("--in-cluster", is_flag=True, help="Use the service account of the pod it runs in.")
@click.option(
    "--poll-every", type=options.Seconds(1), default=30, help="Send a round and reports this often."
)
@click.option(
    "--resync-every", type=options.Seconds(0), default=3600, help="Repeat everything this often."
)
@_lag_option
@click.option("--polls", type=click.IntRange(1), help="Stop after this many.")
def bridge_kubernetes(
    kubeconfig: str | None, context: str | None, in_cluster: bool, **intervals: Any
) -> Follow:
    """Watch nodes, pods and quotas, read-only, and publish them, with quotas' figures to audit.

    \b
    Examples:
      resledger bridge kubernetes --to ledger.db --serve
      resledger bridge kubernetes --to ledger.db --context prod --polls 6
      resledger bridge kubernetes --to kafka://kafka:9092/prod --in-cluster
    """
    if in_cluster and (kubeconfig or context):
        raise click.UsageError("--in-cluster uses no --kubeconfig or --context")
    if not (find_spec("kubernetes") and find_spec("kubernetes.aio")):
        raise LedgerError('the Kubernetes bridge takes the extra: pip install ".[kubernetes]"')
    from resledger.streams.bridges.kubernetes.api import Access
    from resledger.streams.bridges.kubernetes.bridge import Intervals, follow

    access = Access(kubeconfig, context, in_cluster)
    return partial(follow, access=access, intervals=Intervals(**intervals))


@click.command("kubernetes")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@to_log_option
@options.zone_option("The zone of the scheduler's clock.  [default: UTC]", "UTC")
@_lag_option
def import_kubernetes(file: Path, target: LogAddress, zone: tzinfo, lag: float) -> None:
    """Append the cache dumps in kube-scheduler's log, as reports for the nodes.

    It takes two dumps to confirm a difference, and a bridge that was running through both.

    \b
    Example:
      kill -USR2 SCHEDULER_PID; sleep 10; kill -USR2 SCHEDULER_PID
      kubectl logs -n kube-system kube-scheduler-NODE --since 1m > scheduler.log
      resledger import kubernetes scheduler.log --to ledger.db
    """
    with reading(file) as text:
        dumps = read_dumps(text, zone, now())
    asyncio.run(_append(dumps, target, round(lag * SECOND)))


async def _append(dumps: list[Dump], target: LogAddress, lag: int) -> None:
    async with open_storage(target) as storage:
        told = await told_after(storage, dumps[-1].at)
    events = list(reports(dumps, told, lag))
    await write(events, target, None)
    kinds = Counter(type(event) for event in events)
    unknown = sum(node.name not in told.workers for node in dumps[-1].nodes)
    click.echo(
        f"Dumps: {len(dumps):,}. Reports: {kinds[PoolReported]:,} new, "
        f"{kinds[ReportWithheld]:,} withheld. Nodes that the log does not have: {unknown:,}."
    )
