"""What time it is in a log, so that one worker's fast clock moves no other worker's."""

import heapq
from collections.abc import Iterable

from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.rules import MAX_SKEW


def latest_two(times: Iterable[int]) -> list[int]:
    """All that `cluster_time` needs of any set of workers."""
    return heapq.nlargest(2, times)


def cluster_time(scheduler_time: int, worker_times: Iterable[int]) -> int:
    """The latest time that the scheduler or two workers have reached.

    `scheduler_time` is that of the latest round or definition. A worker that is only a little
    ahead of the rest is believed.
    """
    first, second, *_ = *latest_two(worker_times), NEVER, NEVER
    confirmed = max(scheduler_time, second)
    return max(confirmed, first) if first - confirmed <= MAX_SKEW else confirmed
