"""Liveness, readiness and Prometheus metrics, each for this worker alone."""

import asyncio
import time
from collections.abc import Iterator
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

from resledger.schemas.errors import LedgerError, Reason, Unavailable
from resledger.schemas.position import TOPOLOGY, Position
from resledger.schemas.times import SECOND, now
from resledger.streams.worker.owned_shards import OwnedShards

_LAG_SECONDS: Final = 3
# Prometheus sees no increase in a series that first appears with a value.
_ALWAYS_SHOWN: Final = dict.fromkeys(
    ["applied", *(f"rejected-{why}" for why in get_args(Reason))], 0
)


def routes(owned: OwnedShards) -> list[web.RouteDef]:
    async def alive(request: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def ready(request: web.Request) -> web.Response:
        if obstacle := _obstacle(owned):
            raise Unavailable(obstacle)
        return web.Response(text="ready\n")

    async def metrics(request: web.Request) -> web.Response:
        ends = readable = Position()
        with suppress(TimeoutError, LedgerError):  # The rest matter most when Kafka is away.
            ends, readable = await asyncio.wait_for(owned.extent(), _LAG_SECONDS)
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Metrics(owned, ends, readable))
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(registry), headers=headers)

    return [web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)]


def _obstacle(owned: OwnedShards) -> str | None:
    return owned.paused or owned.obstacle(dict.fromkeys(owned.position, 0))


class _Metrics(Collector):
    def __init__(self, owned: OwnedShards, ends: Position, readable: Position) -> None:
        self._owned = owned
        self._ends = ends
        self._readable = readable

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
        workers = [
            pool.worker for shard in shards for pool in shard.pools.values() if pool.worker.listed
        ]
        machines = [worker for worker in workers if worker.is_machine]
        frozen = [worker.frozen_since.at for worker in workers if worker.frozen_since]
        episodes = sum(
            run.is_drift
            for shard in shards
            for watch in shard.drift.watches.values()
            for _, run in watch.open_runs()
        )
        saved_at = min((held.saved_at for held in owned.held.values()), default=time.monotonic())
        for name, meaning, value in (
            ("ready", "1 if it can answer for its partitions.", _obstacle(owned) is None),
            ("workers", "Machines listed.", len(machines)),
            ("counters", "Pools listed that are not machines.", len(workers) - len(machines)),
            (
                "frozen_workers",
                "Machines that are RECONCILING or UNAVAIL.",
                sum(one.frozen for one in machines),
            ),
            (
                "longest_freeze_seconds",
                "Since the oldest present freeze began.",
                max(0, now() - min(frozen, default=now())) / SECOND,
            ),
            ("open_episodes", "Drift episodes not yet resolved.", episodes),
            (
                "checkpoint_age_seconds",
                "Since the least recently saved partition had nothing unsaved.",
                time.monotonic() - saved_at,
            ),
        ):
            yield GaugeMetricFamily(f"resledger_{name}", meaning, value)
