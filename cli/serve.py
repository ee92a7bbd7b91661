"""The command that runs a stream worker."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final

import click

from resledger.cli import options
from resledger.cli.output import time_log_lines
from resledger.cli.process import stop_on_signal
from resledger.projections.shard.shard import is_compiled
from resledger.streams.log import schema_registry
from resledger.streams.log.address import Kafka, LogAddress
from resledger.streams.log.open import open_storage
from resledger.streams.log.protocol import Storage
from resledger.streams.util.secrets import api_token
from resledger.streams.util.tasks import race
from resledger.streams.worker.registry import use_registry

logger = logging.getLogger(__name__)

LISTENING: Final = "host", "port", "advertise", "no_auth", "no_tls"
_TIMING: Final = {"round_seconds": None, "checkpoint_seconds": 30, "session_seconds": 10}


def listening_options(command: Callable[..., Any]) -> Any:
    for option in reversed(
        [
            click.option(
                "--host", default="127.0.0.1", help="The address that the API listens on."
            ),
            click.option(
                "--port", type=click.IntRange(0, 65535), default=6066, help="0 picks a free one."
            ),
            click.option(
                "--advertise", metavar="URL", help="How other workers reach this one's API."
            ),
            click.option(
                "--no-auth",
                is_flag=True,
                help="Serve anyone who can connect, without RESLEDGER_TOKEN.",
            ),
            click.option(
                "--no-tls",
                is_flag=True,
                help="Let the token cross a private network in plain HTTP.",
            ),
        ]
    ):
        command = option(command)
    return command


@click.command(context_settings={"show_default": True, "auto_envvar_prefix": "RESLEDGER"})
@options.log_option
@listening_options
@click.option(
    "--round-every",
    "round_seconds",
    type=options.Seconds(0.1),
    envvar="RESLEDGER_ROUND_EVERY",
    help="Publish rounds on a timer, for a scheduler that sends none.",
)
@click.option(
    "--checkpoint-every",
    "checkpoint_seconds",
    type=options.Seconds(0.1),
    default=_TIMING["checkpoint_seconds"],
    envvar="RESLEDGER_CHECKPOINT_EVERY",
    help="A restart folds the events since the last checkpoint.",
)
@click.option(
    "--session-timeout",
    "session_seconds",
    type=options.Seconds(1, 1800),
    default=_TIMING["session_seconds"],
    envvar="RESLEDGER_SESSION_TIMEOUT",
    help="How long a silent worker keeps its partitions.",
)
@options.partitions_option
@click.option("--verbose", is_flag=True, help="Also log what Faust and the Kafka client do.")
def worker(address: LogAddress, partitions: int | None, verbose: bool, **settings: Any) -> None:
    """Fold a log and serve the table API.

    On Kafka, start more workers on the same namespace to share its partitions.
    Any --host but loopback needs a bearer token, in RESLEDGER_TOKEN or RESLEDGER_TOKEN_FILE,
    and a certificate, in RESLEDGER_TLS_CERT_FILE and RESLEDGER_TLS_KEY_FILE. Other workers'
    certificates are checked against RESLEDGER_TLS_CA_FILE, or else the system's authorities.

    \b
    Examples:
      resledger worker --from ledger.db
      resledger worker --from kafka://127.0.0.1:9092/prod --port 6067
    """
    time_log_lines()
    if verbose:
        logging.getLogger().setLevel(logging.INFO)
        logging.getLogger("aiokafka").setLevel(logging.INFO)
    asyncio.run(run(address, partitions, settings))


async def run(
    address: LogAddress,
    partitions: int | None,
    asked: dict[str, Any],
    beside: Callable[[Storage], Awaitable[None]] | None = None,
) -> None:
    """Until a signal, or until what runs `beside` it has ended."""
    from resledger.api.access import Access
    from resledger.api.server import add_routes
    from resledger.streams.worker.embedded import run_alone
    from resledger.streams.worker.run import Settings, claim_port

    access = Access.for_host(asked["host"], api_token(), asked.pop("no_auth"), asked.pop("no_tls"))
    if asked["advertise"]:
        access.check_advertised(asked["advertise"])
    port = claim_port(asked["host"], asked["port"])
    settings = Settings(**{**_TIMING, **asked, "port": port}, tls=access.serving)
    if not logging.getLogger().isEnabledFor(logging.INFO):
        logging.getLogger("faust").setLevel(logging.WARNING)
    work = run_alone
    if isinstance(address, Kafka):
        from resledger.streams.worker.faust_app import run_in_group as work
    if not is_compiled():
        logger.warning("This is plain Python. Installed with a C compiler, it folds faster.")
    async with open_storage(address, write=True, partitions=partitions) as storage:
        if schema_registry.is_configured():
            await use_registry(storage)
        logger.info("Folding %s. The page and the API are at %s", address, settings.url)
        stop = stop_on_signal()
        other = asyncio.ensure_future(race(stop.wait(), *([beside(storage)] if beside else [])))
        other.add_done_callback(lambda _: stop.set())
        try:
            await work(storage, settings, partial(add_routes, access=access), stop)
        finally:
            stop.set()
            await other
    logger.info("Stopped.")
