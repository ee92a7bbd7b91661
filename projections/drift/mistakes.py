"""The causes: each mistake that a scheduler is known to make, its effect, and its sentence.

To add one, add a row. A predictor says by how much the difference would change, had the scheduler
made that mistake at each event between two reports. `attribution` does the rest.
"""

from collections.abc import Mapping
from typing import Final, NamedTuple

from resledger.projections.drift import effects
from resledger.projections.drift.effects import Predictor, each, each_resync, negated, on
from resledger.projections.fold.arithmetic import minus
from resledger.schemas.events import MAX_LONG
from resledger.schemas.rows import Cause


class Mistake(NamedTuple):
    cause: Cause
    sentence: str  # What follows "The scheduler".
    predict: Predictor
    rare: bool = False  # Considered only if no other fits.
    decisive: bool = False  # Its occasion is so unusual that a fit rules out the others.
    like_lag: bool = False  # An event that is only late would look the same.
    like_reset: bool = False  # Made for every job, it is a reset and no job's fault.
    loose: bool = False  # It fits so many amounts that a small one proves little.
    any_amount: bool = False  # It fits whatever the amount, so a match is never exact.
    guard: bool = False  # A missing guard is one mistake, however many ticks it lets through.
    most_jobs: int = MAX_LONG  # If it hits more at once, it is the event's fault and no job's.
    if_undone: Cause | None = None  # What it was, if the scheduler then catches up by itself.
    remedy: str | None = None


def _never(scene: object) -> effects.Variants:
    return ()


HARMLESS: Final = "awaiting-rebuild"
UNEXPLAINED: Final = "unexplained"
RESET: Final = "counter-reset"
SHARED_RELEASE: Final = "shared-release"
SEVERAL: Final = "several"
WRONG_WORKER: Final = "wrong-worker"

_MISTAKES: Final = (
    # An event is left out.
    Mistake(
        "missed-charge",
        "never charged {job}",
        each("start", lambda move: negated(move.after)),
        like_lag=True,
        if_undone="late-charge",
    ),
    Mistake(
        "missed-release",
        "never released {job}",
        each("end", lambda move: move.before),
        like_lag=True,
        if_undone="late-release",
    ),
    Mistake(
        "missed-resize",
        "ignored the resize of {job}",
        each("resize", lambda move: negated(move.amounts)),
        like_lag=True,
        if_undone="late-resize",
    ),
    Mistake(
        "missed-sample",
        "ignored a sample of {job}",
        each("sample", lambda move: negated(move.amounts)),
        rare=True,
        like_lag=True,
        guard=True,
        most_jobs=1,
    ),
    Mistake("late-charge", "charged {job} late", _never),
    Mistake("late-release", "released {job} late", _never),
    Mistake("late-resize", "applied the resize of {job} late", _never),
    # An event is doubled.
    Mistake(
        "double-charge",
        "charged {job} twice",
        each("start, start again", lambda move: move.after),
        like_lag=True,
    ),
    Mistake(
        "double-release",
        "released {job} twice",
        each(
            "end, end again", lambda move: negated(move.before), lambda move: negated(move.reserved)
        ),
        like_lag=True,
    ),
    Mistake(
        "double-resize",
        "counted the resize of {job} twice, or its old size as well as its new one",
        each("resize", lambda move: move.amounts, lambda move: move.before),
        like_lag=True,
    ),
    # An event is applied with the wrong amount.
    Mistake(
        "partial-charge",
        "charged only some resources of {job}",
        effects.some_resources("start"),
        like_lag=True,
        loose=True,
    ),
    Mistake(
        "partial-release",
        "released only some resources of {job}",
        effects.some_resources("end"),
        like_lag=True,
        loose=True,
    ),
    Mistake(
        "reservation-released",
        "released the reservation of {job}, and not what it had charged",
        on("charged", each("end", lambda move: minus(move.before, move.reserved))),
    ),
    Mistake("old-size-released", "released {job} at its size before a resize", effects.first_size),
    Mistake("wrong-unit", "counted {job} in another unit", effects.other_unit, loose=True),
    Mistake(
        SHARED_RELEASE,
        "freed the devices of {job}, though {victim} still held them",
        on("distinct", each("end", lambda move: minus(move.before, move.reserved))),
        decisive=True,
        remedy="In Slurm, `scontrol reconfigure` counts them again. Until then it can give them "
        "to another job.",
    ),
    Mistake(
        "sentinel-charged",
        'charged a "not measured" sample of {job}',
        effects.sentinels,
        guard=True,
        most_jobs=1,
    ),
    # A resync is taken for news.
    Mistake(
        "recounted-at-resync",
        "counted {job} again at a resync",
        each_resync(lambda move: move.reserved, lambda move: move.before),
        most_jobs=3,
    ),
    Mistake(
        "dropped-at-resync",
        "dropped {job} at a resync",
        each_resync(lambda move: negated(move.before)),
        like_reset=True,
        most_jobs=3,
    ),
    Mistake(
        "usage-reset-by-resync",
        "forgot the usage of {job} at a resync",
        effects.forgotten_usage,
        most_jobs=1,
    ),
    # The freeze is not honored.
    Mistake(
        "tick-while-frozen",
        "applied a sample of {job} to the frozen pool",
        effects.ticks_while_frozen,
        guard=True,
        most_jobs=1,
    ),
    Mistake(
        "charge-while-frozen",
        "charged or released {job} on the frozen pool",
        each("frozen", lambda move: move.amounts),
        like_lag=True,
    ),
    Mistake("reset-while-frozen", "reset the frozen pool at a round", effects.reset_while_frozen),
    Mistake("missed-thaw", "never caught up after a thaw", effects.missed_thaw, rare=True),
    Mistake(HARMLESS, "kept its frozen pool until the next round, which is harmless", _never),
    # The pool is changed for no job of the event's own.
    Mistake(
        "freed-others",
        "also freed other jobs when {job} finished",
        effects.falling(effects.freed_others),
    ),
    Mistake(
        RESET, "set its counter to zero", effects.falling(effects.whole_pool(negated)), rare=True
    ),
    Mistake("counter-doubled", "doubled its counter", effects.whole_pool(dict), rare=True),
    Mistake("counter-stuck", "did not move its counter", effects.stuck, rare=True, like_lag=True),
    Mistake(
        "early-release",
        "released {job} while it still ran",
        effects.dropped_unasked,
        rare=True,
        like_lag=True,
    ),
    Mistake(
        WRONG_WORKER,
        "charged {job} to one worker and released it from another",
        effects.unknown_job,
        any_amount=True,
        rare=True,
        like_lag=True,
    ),
)
MISTAKES: Final[Mapping[Cause, Mistake]] = {mistake.cause: mistake for mistake in _MISTAKES}
