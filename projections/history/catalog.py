"""The questions."""

from collections.abc import Mapping
from typing import Any, Final

from resledger.projections.history.audit import AUDIT
from resledger.projections.history.digest import DIGESTS
from resledger.projections.history.efficiency import EFFICIENCY
from resledger.projections.history.episodes import EPISODES
from resledger.projections.history.figures import FIGURES
from resledger.projections.history.listings import CHANGES, NAMES, RUNS, STATUSES
from resledger.projections.history.question import Question
from resledger.projections.history.usage import USAGE
from resledger.projections.history.utilization import UTILIZATION

_ALL: Final[tuple[Question[Any], ...]] = (
    AUDIT,
    EPISODES,
    USAGE,
    UTILIZATION,
    EFFICIENCY,
    RUNS,
    STATUSES,
    FIGURES,
    CHANGES,
    NAMES,
    DIGESTS,
)
QUESTIONS: Final[Mapping[str, Question[Any]]] = {one.name: one for one in _ALL}
