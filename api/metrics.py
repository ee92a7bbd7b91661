"""Prometheus metrics. Those made here are of this stream worker alone, so they can be summed."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Final, get_args

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from resledger.api.health import obstacle
from resledger.projections.drift.removal import ended_by_removal
from resledger.projections.fold.facts import NEVER
from resledger.projections.tables.findings import LASTING_KINDS, open_findings
from resledger.schemas.errors import LedgerError, Reason
from resledger.schemas.position import TOPOLOGY, Position
from resledger.schemas.times import SECOND, now
from resledger.streams.worker.lookout import cluster_time
from resledger.streams.worker.owned_shards import OwnedShards
from resledger.streams.worker.pulse import Activity

_LAG_SECONDS: Final = 3
# Prometheus sees no increase in a series that first appears with a value.
_ALWAYS_SHOWN: Final = dict.fromkeys(
    ["applied", *(f"rejected-{why}" for why in get_args(Reason))], 0
)


def route(owned: OwnedShards, cluster: Callable[[], Awaitable[list[Metric]]]) -> web.RouteDef:
    async def extent() -> tuple[Position, Position]:
        with suppress(TimeoutError, LedgerError):  # The rest matter most when Kafka is away.
            return await asyncio.wait_for(owned.extent(), _LAG_SECONDS)
        return Position(), Position()

    async def metrics(request: web.Request) -> web.Response:
        (ends, readable), others = await asyncio.gather(extent(), cluster())
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Metrics(owned, ends, readable, others))
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(registry), headers=headers)

    return web.get("/metrics", metrics)


class _Metrics(Collector):
    def __init__(
        self, owned: OwnedShards, ends: Position, readable: Position, others: list[Metric]
    ) -> None:
        self._owned = owned
        self._ends = ends
        self._readable = readable
        self._others = others

    def collect(self) -> Iterator[Metric]:
        owned = self._owned
        shards = [held.shard for held in owned.held.values()]
        lag = GaugeMetricFamily(
            "resledger_lag_records", "Records not yet folded.", labels=["partition"]
        )
        for shard in shards if self._ends else ():
            lag.add_metric(
                [str(shard.partition)], max(0, self._ends[shard.partition] - shard.offset)
            )
        yield lag
        if self._ends:
            mine = [TOPOLOGY, *owned.held]
            yield GaugeMetricFamily(
                "resledger_held_back_records",
                "Records that cannot be read until a producer's open transaction ends.",
                sum(max(0, self._ends[p] - self._readable[p]) for p in mine),
            )
        events = CounterMetricFamily("resledger_events", "Events, by outcome.", labels=["outcome"])
        ignored = CounterMetricFamily(
            "resledger_amounts_ignored",
            "Samples and reported figures, by reason.",
            labels=["reason"],
        )
        for outcome, count in sorted({**_ALWAYS_SHOWN, **owned.outcomes}.items()):
            of_an_amount = outcome.startswith(("ignored-sample", "ignored-figure"))
            (ignored if of_an_amount else events).add_metric([outcome], count)
        yield from (events, ignored)
        corrections = sum(shard.corrections for shard in shards)
        yield CounterMetricFamily("resledger_rebuild_corrections", "Workers healed.", corrections)
        saved_at = min((held.saved_at for held in owned.held.values()), default=time.monotonic())
        yield from _gauges(
            ("ready", "1 if it can answer for its partitions.", obstacle(owned) is None),
            (
                "checkpoint_age_seconds",
                "Since the least recently saved partition had nothing unsaved.",
                time.monotonic() - saved_at,
            ),
        )
        yield from _of_the_cluster(owned)
        yield from self._others


def _of_the_cluster(owned: OwnedShards) -> Iterator[Metric]:
    """Not of a shard that is being restored, whose state is old, or that another may now have."""
    shards = [held.shard for held in owned.served]
    workers = [
        pool.worker for shard in shards for pool in shard.pools.values() if pool.worker.listed
    ]
    machines = [worker for worker in workers if worker.is_machine]
    frozen = [worker.frozen_since.at for worker in workers if worker.frozen_since]
    episodes = sum(
        run.is_drift and ended_by_removal(watch.state, run, None) is None
        for shard in shards
        for watch in shard.drift.watches.values()
        for _, run in watch.open_runs()
    )
    activity = Activity.of(shards, owned.topology)
    yield from _gauges(
        ("workers", "Machines listed.", len(machines)),
        ("counters", "Pools listed that are not machines.", len(workers) - len(machines)),
        (
            "frozen_workers",
            "Machines that are RECONCILING or UNAVAIL.",
            sum(one.frozen for one in machines),
        ),
        (
            "silent_workers",
            "Workers that used to be reported, and have had no event for 5 minutes.",
            activity.silent_workers,
        ),
        (
            "longest_freeze_seconds",
            "Since the oldest present freeze began.",
            _age(min(frozen, default=now())),
        ),
        ("open_episodes", "Drift episodes not yet resolved.", episodes),
    )
    if activity.latest_at != NEVER:
        meaning = "Since the date of any worker's newest event. Take the least of all instances."
        yield from _gauges(("last_event_age_seconds", meaning, _age(activity.latest_at)))
    present = cluster_time(owned)
    kinds = Counter(
        one.kind for shard in shards for one in open_findings(shard, owned.topology, present)
    )
    findings = GaugeMetricFamily("resledger_findings", "Findings that hold.", labels=["kind"])
    for kind in LASTING_KINDS:
        findings.add_metric([kind], kinds[kind])
    yield findings


def _age(at: int) -> float:
    return max(0, now() - at) / SECOND


def _gauges(*gauges: tuple[str, str, float]) -> Iterator[Metric]:
    return (GaugeMetricFamily(f"resledger_{name}", meaning, n) for name, meaning, n in gauges)
