"""The parameters of the questions about a period."""

from collections.abc import Mapping
from typing import Any, Final, get_args

from resledger.api import parameters as p
from resledger.api.models import DEFAULT_LIMIT, MAX_ANSWER
from resledger.api.parameters import Parameter
from resledger.projections.history.buckets import zone_named
from resledger.projections.history.figures import MAX_POINTS
from resledger.projections.history.question import Asked, Bucket, Question
from resledger.projections.history.rates import parse_rates
from resledger.schemas.events import Basis
from resledger.schemas.times import END_OF_TIME

_TEXT: Final = {"type": "string"}
_TIME: Final = p.MOMENT._replace(read=lambda text: min(max(0, p.MOMENT.read(text)), END_OF_TIME))
_TAKEN: Final[Mapping[str, Parameter]] = {
    "since": _TIME._replace(description="The period's start."),
    "until": _TIME._replace(description="Its end. The default is the cluster's time."),
    "bucket": p.one_of({one: one for one in get_args(Bucket)}),
    "zone": Parameter(_TEXT, lambda name: zone_named(name).key, "Of buckets, such as Europe/Oslo."),
    "rollup": p.column(bool)._replace(description="Count each account in those above it too."),
    "rates": Parameter(_TEXT, parse_rates, "The text of a TOML file of prices."),
    "resource": p.column(str),
    "top": p.count(1, 10**9)._replace(description="Only so many of the worst."),
    "points": p.count(1, MAX_POINTS)._replace(description="How many parts to cut it into."),
    "unconfirmed": p.column(bool)._replace(description="Also list the unconfirmed runs."),
    "containing": p.column(str),
}


def for_question(question: Question[Any], partitions: int) -> dict[str, Parameter]:
    declared = {name: _TAKEN[name] for name in ("since", "until", *question.takes)}
    if question.groups:
        group = f"({'|'.join(question.groups)})"
        by = p.text(f"({group}(,{group})*)?", lambda text: text.split(","), f"use {group}")
        declared["by"] = by._replace(many=True, description="A row for each. Empty for a total.")
    declared |= {name: p.column(str | None)._replace(many=True) for name in question.filters}
    declared |= {"hosts": p.HOSTS} if "worker" in declared else {}
    if question.answer:
        limit = p.count(1, MAX_ANSWER)._replace(description=f"The default is {DEFAULT_LIMIT:,}.")
        declared |= p.for_skipping(question.answer) | {"limit": limit}
    return declared | p.for_position(partitions)


def read_asked(question: Question[Any], given: dict[str, Any]) -> Asked:
    """Takes its values out of those given."""
    p.join_hosts(given)
    by = [name for some in given.pop("by", [question.default_by]) for name in some if name]
    where = {name: tuple(given.pop(name)) for name in question.filters if name in given}
    taken = {name: given.pop(name) for name in _TAKEN if name in given}
    return Asked(**taken, by=tuple(dict.fromkeys(by)), where=where)


def for_explaining(partitions: int) -> dict[str, Parameter]:
    return {
        "worker": p.column(str)._replace(required=True),
        "resource": p.column(str)._replace(description="Of the episode."),
        "basis": p.column(Basis)._replace(description="Of the episode."),
        "first_seen": _TIME._replace(description="Of the episode. The default is the worst one."),
        "around": _TIME._replace(description="Show the events around this time instead."),
        "job": p.column(str)._replace(description="Only this job's events, statuses and reports."),
        "context": p.count(0, 1000)._replace(description="Events on each side. The default is 5."),
        **p.for_position(partitions),
    }
