"""Samples of running jobs' memory, from `sstat`."""

import logging
import os
import pwd
import re
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Final

from resledger.projections.fold.rules import FROZEN_STATUSES
from resledger.schemas.events import Rusage, saturate
from resledger.schemas.times import Micros
from resledger.streams.bridges.slurm import commands
from resledger.streams.bridges.slurm.model import Snapshot
from resledger.streams.bridges.slurm.spelling import names

logger = logging.getLogger(__name__)

_JOBS_PER_POLL: Final = 200  # sstat asks every node of every job that it is given.


class Sampler:
    def __init__(self, seconds: float) -> None:
        """Every job is sampled about that often, or with 0 never."""
        self._seconds, self._due_at = seconds, 0.0
        self._waiting: deque[str] = deque()
        self._has_warned = False

    async def sample(self, snapshot: Snapshot, is_privileged: bool, at: Micros) -> list[Rusage]:
        if not self._seconds:
            return []
        running = self._reachable(snapshot, is_privileged)
        if not self._waiting and time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + self._seconds
            self._waiting.extend(sorted(running))
        batch: list[str] = []
        while self._waiting and len(batch) < _JOBS_PER_POLL:
            if (job := self._waiting.popleft()) in running:
                batch.append(job)
        try:
            return await _sample(batch, at) if batch else []
        except commands.PollFailed as error:
            logger.warning("No memory samples this time: %s.", error)
            return []

    def _reachable(self, snapshot: Snapshot, is_privileged: bool) -> set[str]:
        """To others, operators too, sstat gives no rows and no error, while slurmd logs one."""
        user = None if is_privileged else pwd.getpwuid(os.geteuid()).pw_name
        if user and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Slurm gives %s the memory of its own jobs only. For samples of all, run the "
                "bridge as root or SlurmUser.",
                user,
            )
        up = {name for name, node in snapshot.nodes.items() if node.status not in FROZEN_STATUSES}
        return {
            id_
            for id_, job in snapshot.jobs.items()
            if job.holding and user in (None, job.labels.user) and up.issuperset(job.allocations)
        }


async def _sample(jobs: Sequence[str], at: Micros) -> list[Rusage]:
    """A step on several nodes has only a total, so those nodes get no sample of its job."""
    fields = "JobID%64,NodeList%999,TRESUsageInTot%999"
    listing = await commands.ask(
        "sstat", "-a", "-n", "-P", "--noconvert", "-j", ",".join(jobs), "-o", fields
    )
    rows = (line.split("|") for line in listing.splitlines() if line.count("|") == 2)
    # The task that has its array's own id brings every other task's steps with it.
    steps, asked = {step: rest for step, *rest in rows}, set(jobs)
    used: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    unknown: set[tuple[str, str]] = set()
    for step, (nodes, usage) in steps.items():
        job, on = step.partition(".")[0], names(nodes)
        if len(on) > 1:
            unknown.update((node, job) for node in on)
        elif on and job in asked and (memory := re.search(r"\bmem=(\d+)(?:,|$)", usage)):
            used[on[0]][job] += int(memory[1])
    return [
        Rusage(at, node, {"mem": samples})
        for node, of_node in used.items()
        if (
            samples := {
                job: saturate(n) for job, n in of_node.items() if (node, job) not in unknown
            }
        )
    ]
