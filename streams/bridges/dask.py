"""A plugin that publishes where Dask's scheduler puts tasks, and what it counts as in use."""

import asyncio
import os
from collections.abc import Mapping
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState
from tornado.ioloop import PeriodicCallback

from resledger import schemas
from resledger.schemas.events import MAX_NAME_LENGTH
from resledger.streams.blocking_producer import BlockingProducer


class LedgerPlugin(SchedulerPlugin):
    """Register it with `client.register_plugin(LedgerPlugin("dask.db"))`."""

    name = "resledger"
    idempotent = True

    def __init__(self, log: str | os.PathLike[str], *, resync_seconds: float = 10) -> None:
        self._log, self._resync_seconds = log, resync_seconds
        self._workers: dict[str, WorkerState] = {}  # Those that the log has, by address.
        self._placed: dict[Key, str] = {}  # The address at which the log has each task.
        self._last_at = 0

    async def start(self, scheduler: Scheduler) -> None:
        self._producer = await asyncio.to_thread(BlockingProducer, self._log)
        self._scheduler = scheduler
        self._timer = PeriodicCallback(self._resync_all, 1000 * self._resync_seconds)
        self._timer.start()
        self._resync_all()

    async def close(self) -> None:
        self._timer.stop()
        for address in list(self._workers):
            self.remove_worker(self._scheduler, address)
        await asyncio.to_thread(self._producer.close)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._resync(scheduler.workers[worker])

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        if gone := self._workers.pop(worker, None):
            self._producer.publish(schemas.WorkerStatus(self._now(), str(gone.name), "REMOVED"))

    def transition(self, key: Key, *_: Any, **__: Any) -> None:
        self._follow(self._scheduler.tasks[key])

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == "stealing" and msg[0] == "confirm":  # A steal is no transition.
            self._follow(self._scheduler.tasks[msg[1]])

    def _follow(self, task: TaskState) -> None:
        old, new = self._workers.get(self._placed.pop(task.key, "")), None
        if task.processing_on and task.resource_restrictions:
            self._placed[task.key] = task.processing_on.address
            new = self._workers.get(task.processing_on.address)
        if old and old is not new:
            self._publish(old, schemas.JobFinished(self._now(), str(old.name), _id(task)))
        if new and new is not old:
            reserved = _amounts(task.resource_restrictions)
            self._publish(new, schemas.JobStarted(self._now(), str(new.name), _id(task), reserved))

    def _resync_all(self) -> None:
        for worker in self._scheduler.workers.values():
            self._resync(worker)

    def _resync(self, worker: WorkerState) -> None:
        at, name = self._now(), str(worker.name)
        tasks = [task for task in worker.processing if task.resource_restrictions]
        self._workers[worker.address] = worker
        self._placed.update({task.key: worker.address for task in tasks})
        jobs = [schemas.ListedJob(_id(one), _amounts(one.resource_restrictions)) for one in tasks]
        self._publish(
            worker,
            # Dask counts the tasks that wait on a worker too, and sets no limit on those.
            schemas.WorkerDeclared(at, name, {}, kind="queue"),
            schemas.WorkerStatus(at, name, "OK"),
            schemas.Resync(at, name, True, tuple(jobs)),
        )

    def _publish(self, worker: WorkerState, *events: schemas.Event) -> None:
        """With a report after each event, a mistake has only one suspect."""
        # Dask stops counting for a worker before it releases the tasks of one that has left.
        if self._scheduler.workers.get(worker.address) is worker:
            at, in_use = self._now(), _amounts(worker.used_resources)
            events += (schemas.PoolReported(at, str(worker.name), in_use, in_order=True),)
        self._producer.publish(*events)

    def _now(self) -> schemas.Micros:
        """Ever later, even if the clock is set back, so that no event is stale."""
        self._last_at = max(schemas.now(), self._last_at + 1)
        return schemas.Micros(self._last_at)


def _id(task: TaskState) -> str:
    return str(task.key)[-MAX_NAME_LENGTH:]  # A key ends with what tells it from others.


def _amounts(resources: Mapping[str, float] | None) -> dict[str, Any]:
    return {name: float(amount) for name, amount in (resources or {}).items()}
