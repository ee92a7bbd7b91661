"""The entry point: the list of commands, and how failures become messages and exit statuses."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from typing import Final

import click

from resledger.cli.output import PrintableFormatter, printable
from resledger.infra.kafka import BrokerError
from resledger.schemas.errors import BadInput, LedgerError
from resledger.streams.util.process import tune_gc

_INTERRUPTED: Final = 130


def _commands() -> Iterator[click.Command]:
    """Each is imported only when it is reached. Those that should answer at once come first."""
    from resledger.cli import questions

    yield from questions.COMMANDS
    from resledger.cli import audit, tables

    yield from (audit.audit, *tables.COMMANDS)
    from resledger.cli import (
        admin,
        archive,
        bridge,
        broker,
        demo,
        explain,
        fit,
        kubernetes,
        publish,
        reference,
        serve,
        slurm,
        sql,
    )

    for command in slurm.bridge_slurm, kubernetes.bridge_kubernetes:
        bridge.bridge.add_command(command)
    for command in slurm.import_slurm, slurm.import_sacct, kubernetes.import_kubernetes:
        bridge.import_.add_command(command)
    yield from (
        archive.archive,
        broker.kafka,
        fit.fit,
        demo.demo,
        explain.explain,
        publish.publish,
        publish.simulate,
        reference.completion,
        reference.schemas,
        bridge.bridge,
        bridge.import_,
        admin.catch_up,
        admin.rejected,
        admin.reset,
        admin.use_registry,
        admin.verify,
        serve.worker,
        sql.sql,
    )


class _LazyGroup(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for command in _commands():
            self.add_command(command)
            if command.name == cmd_name:
                return command
        return None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(str(command.name) for command in _commands())


@click.group(
    cls=_LazyGroup,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "auto_envvar_prefix": "RESLEDGER",
    },
)
@click.version_option(package_name="resledger")
def cli() -> None:
    """An event-sourced resource ledger for batch clusters.

    \b
    Example:     resledger demo
    Exit status: 0 fine, 1 failure, 2 bad usage or input, 3 drift found, 4 no verdict.
    """


def main() -> None:
    tune_gc()
    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter())
    # The libraries log each retry as an error. What they give up on reaches us as an exception.
    logging.basicConfig(level=logging.CRITICAL, handlers=[handler])
    logging.getLogger("resledger").setLevel(logging.INFO)
    try:
        status = cli.main(prog_name="resledger", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        status = _INTERRUPTED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            place = f"{error.filename}: " if error.filename else ""
            click.echo(printable(f"resledger: {place}{error.strerror or error}"), err=True)
        # Or Python would try the rest of the output again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except (LedgerError, BrokerError) as error:
        click.echo(f"resledger: {printable(str(error))}", err=True)
        status = 2 if isinstance(error, BadInput) else 1
    gc.freeze()  # Or Python would search all its objects for garbage on its way out.
    sys.exit(status)
