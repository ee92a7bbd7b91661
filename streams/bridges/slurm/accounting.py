"""Following a live Slurm's accounting, so that each run is billed as Slurm bills it.

It asks `sacct` for the runs that have ended since it last asked, and a while before, since records
arrive late. Now and then it notes in the log how far it has read. So after an outage of the bridge
or of slurmdbd it goes on from there, and leaves out the records that the log has gained since.
"""

import logging
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from typing import Final

from resledger.projections.fold.facts import NEVER
from resledger.schemas.errors import BadInput
from resledger.schemas.events import AccountingRead, Event, JobAccounted, JobStarted, Resync
from resledger.schemas.times import HOUR, SECOND, Micros, as_datetime
from resledger.streams.bridges.slurm import commands, sacct, sacct_table
from resledger.streams.bridges.slurm.records import AccountedRun, beside, linked, records
from resledger.streams.bridges.slurm.runs import SeenRun, SeenRuns, note_told, run_at
from resledger.streams.log.protocol import Storage
from resledger.streams.replay.reader import LogSource
from resledger.streams.replay.replay import each_event, replay

logger = logging.getLogger(__name__)

_ENDED: Final = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,RS,TO"
_LATENESS: Final = 600 * SECOND  # A later record is found only for a run that a poll has seen.
_AT_A_TIME: Final = 6 * HOUR
_IDS_AT_A_TIME: Final = 500
_REST: Final = 5  # After a failure, in multiples of the time that it took.


class Accountant:
    def __init__(self, read_until: int, seen: SeenRuns) -> None:
        self._since, self._noted = read_until, NEVER
        self._seen = seen
        # The records that the log has, by node and job.
        self._held: dict[tuple[str, str], list[JobAccounted]] = defaultdict(list)
        self._retry_at = 0.0
        self._is_failing = False

    async def recall(self, storage: Storage) -> None:
        """The part of the log that has the runs which it will ask for again."""
        log, since_ms = storage.log, max(0, self._since - 2 * _LATENESS) // 1000
        starts = await log.appended_since(range(log.partitions), since_ms)
        await replay(
            LogSource(storage, await log.ends()).only(starts, starts), each_event(self._note)
        )

    def _note(self, partition: int, offset: int, event: Event) -> None:
        if isinstance(event, JobAccounted) and event.end >= self._since - _LATENESS:
            self._held[event.worker, event.job].append(event)
        elif isinstance(event, JobAccounted):
            self._seen.get(event.job, {}).pop(event.start, None)
        elif isinstance(event, JobStarted):
            note_told(self._seen, event.worker, event, event.at)
        elif isinstance(event, Resync):
            for job in event.jobs:
                note_told(self._seen, event.worker, job, job.started_at)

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
        is_whole, first = await _is_all_sent(), min(self._since, until)
        while True:
            last = min(until, first + _AT_A_TIME)
            if (runs := await self._ended(max(0, first - _LATENESS), last)) is None:
                return
            yield list(self._records(runs, at))
            self._since, first = last if is_whole else self._since, last
            self._forget_held()
            if last == until:
                break
        if everything and overdue:
            runs = await self._of_jobs(overdue) or []
            yield list(self._records([one for one in runs if self._run_of(one)], at))

    def progress(self) -> list[Event]:
        """To be published after the records."""
        if self._since < self._noted + _LATENESS:
            return []
        self._noted = self._since
        return [AccountingRead(Micros(self._since))]

    def _records(self, runs: list[AccountedRun], at: Micros) -> Iterator[JobAccounted]:
        for run in sorted(runs, key=lambda one: one.end or 0):
            if run.alias and self._is_known(run.alias, run) and not self._is_known(run.id, run):
                run = replace(run, id=run.alias, alias=None)  # An import named it so.
            if (seen := self._run_of(run)) and run.end and run.state != "RESIZING":
                seen.is_recorded = True
            held = [self._held[node, run.id] for node in run.nodes]
            spans = ({(one.start, one.end) for one in some} for some in held)
            if run.end is None or all((run.start, run.end) in some for some in spans):
                continue
            splits, pauses = ([seen.first, seen.last], seen.suspensions) if seen else ([], [])
            for record, some in zip(records(run, at, splits, pauses), held):
                yield from beside(record, some)
                some.append(record)

    def _is_known(self, name: str, run: AccountedRun) -> bool:
        return run.start in self._seen.get(name, ()) or bool(self._held.get((run.nodes[0], name)))

    def _run_of(self, run: AccountedRun) -> SeenRun | None:
        return run_at(self._seen.get(run.id, {}), run.start)

    def _forget_held(self) -> None:
        oldest = self._since - _LATENESS
        for key, some in list(self._held.items()):
            if all(one.end < oldest for one in some):
                del self._held[key]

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
            some = ",".join(ids[first : first + _IDS_AT_A_TIME])
            if (runs := await self._ask("-j", some)) is None:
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


async def _is_all_sent() -> bool:
    """The controller queues its records while slurmdbd is away, and sends them in its own time."""
    with suppress(commands.PollFailed):
        return not re.search(r"DBD Agent queue size: *[1-9]", await commands.ask("sdiag"))
    return True


def _gone(runs: Collection[SeenRun]) -> list[int]:
    return [run.gone_at for run in runs if run.gone_at is not None and not run.is_recorded]
