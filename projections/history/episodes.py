"""An audit's episodes alone, as a list like any other."""

from collections.abc import Mapping
from typing import Any, Final

from msgspec.structs import replace

from resledger.projections.drift.verdict import conclude
from resledger.projections.fold.topology import Topology
from resledger.projections.history.audit import AUDIT
from resledger.projections.history.question import Asked, Database, Question
from resledger.schemas.rows import Episode


def _as_audit(asked: Asked) -> Asked:
    return replace(asked, where={n: some for n, some in asked.where.items() if n in AUDIT.filters})


def _select(database: Database, asked: Asked) -> Any:
    return AUDIT.select(database, _as_audit(asked))


def _combine(partials: list[Any], asked: Asked, topology: Topology) -> list[Episode]:
    episodes = conclude(*AUDIT.combine(partials, _as_audit(asked), topology)).episodes
    wanted: Mapping[str, set[str | None]] = {n: set(some) for n, some in asked.where.items()}
    return [one for one in episodes if all(getattr(one, n) in wanted[n] for n in wanted)]


EPISODES: Final[Question[list[Episode]]] = Question(
    "episodes",
    "The episodes of drift, worst first",
    Episode,
    AUDIT.tables,
    _select,
    _combine,
    takes=("resource",),
    filters=("worker", "basis", "cause", "job", "kind"),
    partial=AUDIT.partial,
)
