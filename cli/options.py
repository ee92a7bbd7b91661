"""Options that several commands share."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Final

import click
from click.core import ParameterSource

from resledger.projections.history.buckets import zone_named
from resledger.schemas import hosts
from resledger.schemas.errors import BadInput
from resledger.schemas.typed_times import parse_time
from resledger.streams.log.address import parse_log
from resledger.streams.replay.replay import Moment

SOURCES: Final = "a .jsonl or .avro file, -, an embedded log (.db), or kafka://HOST:PORT/NAMESPACE"


class Parsed(click.ParamType):
    """A value read by one of our own parsers."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except BadInput as error:
            self.fail(str(error), param, ctx)


class Seconds(click.FloatRange):
    name = "seconds"

    def __init__(self, least: float, most: float = 86400) -> None:
        super().__init__(least, most)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(seconds := super().convert(value, param, ctx)):
            self.fail("that is not a number", param, ctx)
        return seconds


def _time(text: str) -> int:
    context = click.get_current_context()
    given = context.get_parameter_source("zone") not in (None, ParameterSource.DEFAULT)
    return parse_time(text, context.params["zone"] if given else None)


TIME: Final = Parsed("time", _time)


def _workers(text: str) -> frozenset[str]:
    """A name that is no host list, or only looks like one, still finds its worker."""
    with suppress(BadInput):
        return frozenset([text, *hosts.expand(text)])
    return frozenset([text])


WORKERS: Final = Parsed("hosts", _workers)
# A name that has a comma still finds itself.
NAMES: Final = Parsed("names", lambda text: {text, *filter(None, map(str.strip, text.split(",")))})


def zone_option(what: str, default: str | None = None) -> Callable[[Any], Any]:
    """It is read first, since it is also the zone of the other options' times."""
    return click.option(
        "--zone", type=Parsed("zone", zone_named), default=default, is_eager=True, help=what
    )


def from_option(parse: Callable[[str], object], what: str) -> Callable[[Any], Any]:
    return click.option(
        "--from",
        "address",
        required=True,
        type=Parsed("source", parse),
        envvar="RESLEDGER_FROM",
        show_envvar=True,
        help=what,
    )


log_option: Final = from_option(parse_log, "An embedded log (.db) or kafka://HOST:PORT/NAMESPACE.")
partitions_option: Final = click.option(
    "--partitions",
    type=click.IntRange(1, 1024),
    envvar="RESLEDGER_PARTITIONS",
    help="Partitions of a new Kafka log. The count can never change.  [default: 12]",
)


def moment_options(command: Callable[..., Any]) -> Any:
    """Gives the command one `moment`."""

    @click.option("--at", type=TIME, help="Fold only the events dated at or before this time.")
    @click.option("--at-round", type=int, metavar="N", help="Fold up to the latest round N.")
    @wraps(command)
    def with_moment(at: int | None, at_round: int | None, **others: Any) -> Any:
        if at is not None and at_round is not None:
            raise click.UsageError("give --at or --at-round, not both")
        return command(moment=Moment(at, at_round), **others)

    return with_moment


def period_options(since_help: str, until_help: str) -> Callable[[Any], Any]:
    def decorate(command: Callable[..., Any]) -> Any:
        @click.option("--since", type=TIME, help=since_help)
        @click.option("--until", type=TIME, help=until_help)
        @wraps(command)
        def with_period(since: int | None, until: int | None, **others: Any) -> Any:
            if until is not None and (since or 0) > until:
                raise click.UsageError("--since is after --until")
            return command(since=since or 0, until=until, **others)

        return with_period

    return decorate
