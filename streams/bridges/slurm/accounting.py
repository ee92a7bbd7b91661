"""Following a live Slurm's accounting, so that each run is billed as Slurm bills it.

It asks `sacct` for the runs that have ended since it last asked, and a while before, since records
arrive late. Where it has got to is kept in the log itself: each worker knows the latest end among
its records. So after an outage of the bridge or of slurmdbd it just goes on from there.
"""

import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterator
from datetime import UTC
from typing import Final

from resledger.projections.fold.facts import NEVER
from resledger.schemas.errors import BadInput
from resledger.schemas.events import JobAccounted
from resledger.schemas.times import HOUR, SECOND, Micros, as_datetime
from resledger.streams.bridges.slurm import commands, sacct, sacct_table
from resledger.streams.bridges.slurm.records import AccountedRun, linked, records
from resledger.streams.bridges.slurm.runs import SeenRun, run_at
from resledger.streams.bridges.told import Told

logger = logging.getLogger(__name__)

_ENDED: Final = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,RS,TO"
_LATENESS: Final = 600 * SECOND  # A later record is found only for a run that a poll has seen.
_AT_A_TIME: Final = 6 * HOUR
_IDS_AT_A_TIME: Final = 500
_REST: Final = 5  # After a failure, in multiples of the time that it took.


class Accountant:
    def __init__(self, told: Told, seen: dict[str, dict[int, SeenRun]]) -> None:
        self._seen = seen
        workers = told.workers.values()
        # A worker that no bridge declared comes from an import, which is whole as far as it goes.
        self._floors = {
            one.name: one.accounted_until if one.declared else one.heard_at for one in workers
        }
        accounted = max((one.accounted_until for one in workers), default=NEVER)
        heard = max((one.heard_at for one in workers), default=NEVER)
        # The last append may have reached only some workers.
        self._since = heard if accounted == NEVER else accounted - _AT_A_TIME
        self._published: dict[tuple[str, int, tuple[str, ...]], int] = {}  # With each one's end.
        self._retry_at = 0.0
        self._is_failing = False

    async def ends(self, jobs: Collection[str]) -> dict[tuple[str, str], list[int]]:
        """By node and job, when each of these jobs' runs left the node."""
        found = defaultdict(list)
        for run in await self._of_jobs(jobs) or ():
            for node in set(run.nodes) - run.continues_on if run.end else ():
                found[node, run.id].append(int(run.end or 0))
        return dict(found)

    async def news(self, at: Micros, everything: bool) -> AsyncIterator[list[JobAccounted]]:
        """The records that the log lacks. Publish each list before asking for the next."""
        gone = {id_: min(ats) for id_, runs in self._seen.items() if (ats := _gone(runs.values()))}
        overdue = [id_ for id_, gone_at in gone.items() if gone_at < at - _LATENESS]
        if not everything and not self._is_failing and len(gone) == len(overdue):
            return
        until = at // SECOND * SECOND - SECOND  # No more can end within a second that is over.
        self._since = until if self._since == NEVER else min(self._since, until)
        while True:
            last = min(until, self._since + _AT_A_TIME)
            if (runs := await self._ended(max(0, self._since - _LATENESS), last)) is None:
                return
            yield list(self._records(runs, at))
            self._since = last
            if last == until:
                break
        if everything and overdue:
            runs = await self._of_jobs(overdue) or []
            yield list(self._records([one for one in runs if self._run_of(one)], at))
        self._forget_published()

    def _records(self, runs: list[AccountedRun], at: Micros) -> Iterator[JobAccounted]:
        for run in sorted(runs, key=lambda one: one.end or 0):
            key, seen = (run.id, run.start, run.nodes), self._run_of(run)
            if seen and run.end and run.state != "RESIZING":
                seen.is_recorded = True
            if run.end is None or key in self._published:
                continue
            self._published[key] = run.end
            splits, pauses = ([seen.first, seen.last], seen.suspensions) if seen else ([], [])
            for record in records(run, at, splits, pauses):
                if run.end > self._floors.get(record.worker, NEVER):
                    yield record

    def _run_of(self, run: AccountedRun) -> SeenRun | None:
        return run_at(self._seen.get(run.id, {}), run.start)

    def _forget_published(self) -> None:
        oldest = self._since - _LATENESS
        self._published = {key: end for key, end in self._published.items() if end >= oldest}

    async def _ended(self, first: int, last: int) -> list[AccountedRun] | None:
        times = [f"{as_datetime(one):%Y-%m-%dT%H:%M:%S}" for one in (first, last)]
        runs = await self._ask("-s", _ENDED, "-S", times[0], "-E", times[1])
        resized = {run.id for run in runs or () if run.state == "RESIZING"}
        if runs is None or (parts := await self._of_jobs(resized)) is None:
            return None
        # The part before a resize waits for the next, which says on which nodes the job went on.
        return [run for run in runs if run.id not in resized] + [
            run
            for run in parts
            if run.end
            and first <= run.end <= last
            and (run.continues_on or run.state != "RESIZING")
        ]

    async def _of_jobs(self, jobs: Collection[str]) -> list[AccountedRun] | None:
        ids, found = sorted(jobs), []
        for first in range(0, len(ids), _IDS_AT_A_TIME):
            if (
                runs := await self._ask("-j", ",".join(ids[first : first + _IDS_AT_A_TIME]))
            ) is None:
                return None
            found += [run for run in runs if run.id in jobs]  # An array's id brings all its tasks.
        return linked(found)

    async def _ask(self, *which: str) -> list[AccountedRun] | None:
        if (began := time.monotonic()) < self._retry_at:
            return None
        try:
            text = await commands.ask("sacct", "--local", *sacct_table.OPTIONS, *which)
            rows = list(sacct_table.rows(text, None, "|"))
        except (commands.PollFailed, BadInput) as error:
            if not self._is_failing:
                logger.warning("%s. Usage is an estimate until accounting answers.", error)
            self._is_failing = True
            self._retry_at = began + _REST * (time.monotonic() - began)
            return None
        if self._is_failing:
            logger.info("Accounting answers.")
        self._is_failing, dump = False, sacct.Dump()
        for _, row in rows:
            try:
                dump.add(row, UTC)
            except BadInput as error:
                logger.warning("Job %s stays an estimate: %s.", row["jobidraw"], error)
        return dump.runs


def _gone(runs: Collection[SeenRun]) -> list[int]:
    return [run.gone_at for run in runs if run.gone_at is not None and not run.is_recorded]
