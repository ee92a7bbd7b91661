"""The command that runs a local Kafka."""

from contextlib import suppress
from pathlib import Path

import click
import platformdirs

from resledger.cli.process import exit_on_sigterm
from resledger.infra.kafka import LocalKafka


@click.command(context_settings={"show_default": True})
@click.option("--port", type=click.IntRange(0, 65535), default=9092, help="0 picks a free one.")
@click.option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    default=lambda: platformdirs.user_data_path("resledger") / "kafka",
    show_default="in your user data folder",
    help="Where topics are kept between runs.",
)
def kafka(port: int, data: Path) -> None:
    """Run a single-node Apache Kafka on loopback, until Ctrl-C.

    It needs Java 17 or later, and Maven to fetch Apache's jars the first time.

    \b
    Example:
      resledger kafka --port 9092 --data ./kafka-data
    """
    exit_on_sigterm()
    with suppress(KeyboardInterrupt), LocalKafka(data, port) as broker:
        click.echo(f"Kafka is ready at kafka://{broker.server}/NAMESPACE, with its data in {data}")
        broker.wait()
