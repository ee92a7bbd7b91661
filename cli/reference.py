"""Commands that print something for another tool to use."""

import click
from click.shell_completion import get_completion_class

from resledger.cli.output import print_json
from resledger.schemas import avro
from resledger.schemas.errors import BadInput


@click.command()
@click.argument("name", required=False)
@click.option("--fingerprints", is_flag=True, help="Print each version's fingerprint instead.")
def schemas(name: str | None, fingerprints: bool) -> None:
    """Print the Avro schema of one event or output, or all of them by name.

    A record begins with the bytes C3 01 and then its schema's fingerprint, as printed. A name
    alone gives the newest version.

    \b
    Examples:
      resledger schemas job_started > job_started.avsc
      resledger schemas pool.v1
      resledger schemas --fingerprints
    """
    public = {one.name: one.definition for one in avro.all_schemas().values()}
    public = {key: value for key, value in public.items() if not key.startswith("checkpoint")}
    versions = {f"{one.name}.v{one.version}": one for one in avro.all_schemas().values()}
    if name in versions and not fingerprints:
        print_json(versions[name].definition)
        return
    if name is not None and name not in public:
        raise BadInput(f"there is no schema {name!r}: use {', '.join(public)}")
    if fingerprints:
        for one in avro.all_schemas().values():
            if one.name == name or (name is None and one.name in public):
                click.echo(f"{one.header[2:].hex()}  {one.name} v{one.version}")
    else:
        print_json(public if name is None else public[name])


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and options in a shell.

    \b
    Example:
      eval "$(resledger completion bash)"
    """
    if kind := get_completion_class(shell):
        click.echo(
            kind(context.find_root().command, {}, "resledger", "_RESLEDGER_COMPLETE").source()
        )
