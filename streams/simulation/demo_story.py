"""The incident behind this project, on a cluster of three workers."""

from collections.abc import Iterator
from typing import Any, Final

from resledger.schemas.events import Event
from resledger.schemas.json_form import from_json
from resledger.schemas.times import SECOND, Micros, micros
from resledger.streams.simulation.faulty_scheduler import DeltaScheduler

START: Final = micros("2026-09-15T09:00:00Z")
_JOB: Final = {"job": "4242", "reserved": {"cpu": 2, "mem": "1G"}}

Act = tuple[str, list[Event]]


def acts() -> Iterator[Act]:
    """What happens, in words and as events. Each act ends with a round and with reports."""
    scheduler = DeltaScheduler(lambda cause, worker: cause == "tick-while-frozen")
    clock = START

    def act(number: int, story: str, *happenings: dict[str, Any]) -> Act:
        nonlocal clock
        events = []
        for fields in (*happenings, {"type": "round", "round": number}):
            clock = Micros(clock + SECOND)
            events.append(from_json({"at": clock // SECOND, **fields}))
            scheduler.observe(events[-1])
        clock = Micros(clock + SECOND)
        return story, [*events, *scheduler.reports(clock)]

    def on(worker: str, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": kind, "worker": worker, **fields}

    resync = on("n2", "resync", complete=True, jobs=[_JOB])
    tick = on("n2", "rusage", usage={"mem": {"4242": "3G"}})
    yield act(
        1,
        "Jobs start. Job 4242 on n2 reserved 1 GiB and uses 3 GiB.",
        *(on(f"n{n}", "worker_declared", capacity={"cpu": 16, "mem": "64G"}) for n in (1, 2, 3)),
        on("n1", "job_started", job="4241", reserved={"cpu": 8, "mem": "16G"}, account="bio"),
        on("n2", "job_started", **_JOB, account="ml"),
        on("n3", "job_started", job="4243", reserved={"cpu": 4, "mem": "8G"}, account="chem"),
        tick,
    )
    yield act(
        2,
        "n2 loses contact, so its pool is frozen. It resyncs, and a tick arrives.",
        on("n2", "worker_status", status="RECONCILING"),
        resync,
        tick,
    )
    yield act(
        3,
        "Another resync and tick. The scheduler adds the same 2 GiB overage once more.",
        resync,
        tick,
        on("n3", "job_finished", job="4243"),
    )
    yield act(
        4,
        "n2 rejoins, and the next rebuild wipes out the scheduler's evidence.",
        on("n2", "worker_status", status="OK"),
        tick,
    )
