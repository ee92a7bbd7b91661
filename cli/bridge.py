"""What the commands of all bridges share."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, Final

import click

from resledger.cli import options, serve
from resledger.cli.output import time_log_lines
from resledger.cli.process import stop_on_signal
from resledger.streams.log.address import LogAddress, parse_log
from resledger.streams.log.open import open_storage
from resledger.streams.log.protocol import Storage
from resledger.streams.util.tasks import race

Follow = Callable[[Storage], Awaitable[None]]

to_log_option: Final = click.option(
    "--to",
    "target",
    required=True,
    type=options.Parsed("log", parse_log),
    envvar="RESLEDGER_TO",
    help="The bridge's log: an embedded one (.db) or kafka://HOST:PORT/NAMESPACE.",
)


@click.group()
def bridge() -> None:
    """Follow a running scheduler.

    \b
    Example:
      resledger bridge slurm --to ledger.db --serve
    """


@click.group("import")
def import_() -> None:
    """Append what a scheduler's own commands printed.

    \b
    Example:
      resledger import sacct dump.txt --to ledger.db
    """


def run_bridge(name: str) -> Callable[[Callable[..., Follow]], click.Command]:
    """Makes `bridge NAME` of a function that takes its own options and gives what is to run."""

    def decorate(make: Callable[..., Follow]) -> click.Command:
        @to_log_option
        @click.option(
            "--serve", "serves", is_flag=True, help="Also run a stream worker and its page."
        )
        @serve.listening_options
        @options.partitions_option
        @wraps(make)
        def command(target: LogAddress, serves: bool, partitions: int | None, **asked: Any) -> None:
            listening = {option: asked.pop(option) for option in serve.LISTENING}
            follow = make(**asked)
            time_log_lines()
            if serves:
                asyncio.run(serve.run(target, partitions, listening, follow))
            else:
                asyncio.run(_run(target, partitions, follow))

        settings = {"show_default": True, "auto_envvar_prefix": "RESLEDGER"}
        return click.command(name, context_settings=settings)(command)

    return decorate


async def _run(target: LogAddress, partitions: int | None, follow: Follow) -> None:
    async with open_storage(target, write=True, partitions=partitions) as storage:
        await race(follow(storage), stop_on_signal().wait())
