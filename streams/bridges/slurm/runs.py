"""What polling has seen of each run that accounting lacks: its split, and when it was suspended."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from resledger.schemas.events import Amounts, JobStarted, ListedJob, Suspension
from resledger.schemas.times import Micros
from resledger.streams.bridges.slurm.model import SlurmJob


@dataclass
class SeenRun:
    start: int
    # Its reservation on each node, when first and when last seen. A shrink tells them apart.
    first: dict[str, Amounts] = field(default_factory=dict)
    last: dict[str, Amounts] = field(default_factory=dict)
    suspensions: list[Suspension] = field(default_factory=list)
    suspended_at: Micros | None = None
    gone_at: int | None = None
    is_recorded: bool = False

    def note_share(self, node: str, reserved: Amounts) -> None:
        self.first.setdefault(node, reserved)
        self.last[node] = reserved

    def note_suspension(self, job: SlurmJob) -> Suspension | None:
        """A suspension that began and ended unseen, if there was one.

        Slurm gives the time of the last change and how long the job had run before it. What is
        left of the time since the start is all its suspensions so far.
        """
        if (changed := job.suspended_or_resumed) is None:
            return None
        known = sum(one.end - one.start for one in self.suspensions)
        began, more = self.suspended_at, changed - self.start - job.ran_before - known
        self.suspended_at = changed if job.suspended else None
        if more <= 0:
            return None
        start = Micros(changed - more) if began is None else began
        self.suspensions.append(Suspension(start, Micros(start + more)))
        return self.suspensions[-1] if began is None else None


SeenRuns = dict[str, dict[int, SeenRun]]  # By job and start.


def run_at(runs: Mapping[int, SeenRun], start: int) -> SeenRun | None:
    """Of one job's runs, the one that a record with this start is of, or is a later part of."""
    begun = max((one for one in runs if one <= start), default=None)
    run = None if begun is None else runs[begun]
    return run if run and (begun == start or (run.gone_at or start) >= start) else None


def forget_runs(seen: SeenRuns, before: int) -> None:
    """Drop those that are over, and have their record or have waited for one since `before`."""
    for id_, runs in list(seen.items()):
        for start, run in list(runs.items()):
            if run.gone_at is not None and (run.is_recorded or run.gone_at < before):
                del runs[start]
        if not runs:
            del seen[id_]


def note_told(seen: SeenRuns, node: str, job: ListedJob | JobStarted, start: int | None) -> None:
    """What an earlier bridge, or an import, has told the log."""
    if start is not None:
        seen.setdefault(job.job, {}).setdefault(start, SeenRun(start)).note_share(
            node, job.reserved
        )
