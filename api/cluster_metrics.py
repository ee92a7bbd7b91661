"""Use and drift by cluster partition and by account.

A label keeps only its largest values, and the rest are summed under one. Stream workers would each
choose differently, and then no sum over them would be right. So one alone exports these, for the
whole cluster: the owner of log partition 0.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Final

from prometheus_client.core import GaugeMetricFamily, Metric

from resledger.api.freshness import Freshness
from resledger.api.scatter_gather import ScatterGather
from resledger.projections.drift.mistakes import HARMLESS
from resledger.projections.tables.aggregates import ACCOUNTS, PARTITIONS
from resledger.projections.tables.catalog import DRIFT, REPORTS
from resledger.projections.tables.query import R, Table
from resledger.schemas.errors import LedgerError
from resledger.schemas.position import Position
from resledger.schemas.rows import Episode
from resledger.schemas.times import SECOND, now
from resledger.streams.worker.owned_shards import OwnedShards

_MOST_NAMES: Final = 100
_MOST_RESOURCES: Final = 16
_OTHER: Final = "(other)"
_NONE: Final = "(none)"
_PATIENCE_SECONDS: Final = 5
_REST: Final = 20  # The sums are used again for this many times as long as they took,
_LONGEST_REST: Final = 60  # and for so many seconds at most.
_WORKERS_AT_A_TIME: Final = 1000

Figures = list[tuple[str, Mapping[str, Any]]]  # Amounts by resource, each with its label.


class ClusterMetrics:
    def __init__(self, owned: OwnedShards, gatherer: ScatterGather, freshness: Freshness) -> None:
        self._owned = owned
        self._gatherer = gatherer
        self._freshness = freshness
        self._last: list[Metric] = []
        self._good_until = 0.0

    async def collect(self) -> list[Metric]:
        """Nothing while any partition cannot be read, and never a partial sum."""
        if not self._owned.owns(0):
            return []
        if (began := time.monotonic()) >= self._good_until:
            metrics: list[Metric] = []
            with suppress(TimeoutError, LedgerError):
                metrics = await asyncio.wait_for(self._gather(), _PATIENCE_SECONDS)
                rest = min(_LONGEST_REST, _REST * (time.monotonic() - began))
                self._good_until = began + rest
            self._last = metrics
        return self._last

    async def _rows(self, table: Table[R], **where: object) -> list[R]:
        await asyncio.sleep(0)
        return (await self._gatherer.answer(table.query(where), Position()))[0]

    async def _gather(self) -> list[Metric]:
        partitions, accounts = await self._rows(PARTITIONS), await self._rows(ACCOUNTS)
        episodes = await self._rows(DRIFT, resolved_at=None)
        drift = await self._differences([one for one in episodes if one.cause != HARMLESS])
        activity = (await self._freshness.pulse(Position(), with_activity=True)).activity
        partitions_of = self._owned.topology.defined.partitions_of
        by_partition: dict[str, Figures] = {
            "capacity": [(one.partition, one.capacity) for one in partitions],
            "in_use": [(one.partition, one.in_use) for one in partitions],
            "drift": [
                (name, amounts)
                for (kind, worker), amounts in drift.items()
                if kind == "machine"
                for name in partitions_of.get(worker, [_NONE])
            ],
        }
        by_account: dict[str, Figures] = {
            "in_use": [(one.account or _NONE, one.in_use) for one in accounts],
            "drift": [
                (_account_of(worker), amounts)
                for (kind, worker), amounts in drift.items()
                if kind == "account"
            ],
        }
        return [
            *_gauges("partition", by_partition),
            *_gauges("account", by_account),
            _ages(activity.by_partition),
        ]

    async def _differences(self, episodes: list[Episode]) -> dict[tuple[str, str], Counter[str]]:
        """Their size at the latest report. Two bases can show one leak, so the greater counts."""
        kinds = {(one.worker, one.resource, one.basis): one.kind for one in episodes}
        workers = sorted({one.worker for one in episodes})
        drift: dict[tuple[str, str], Any] = defaultdict(Counter)
        for at in range(0, len(workers), _WORKERS_AT_A_TIME):
            for one in await self._rows(REPORTS, worker=workers[at : at + _WORKERS_AT_A_TIME]):
                if kind := kinds.get((one.worker, one.resource, one.basis)):
                    drift[kind, one.worker] |= {one.resource: abs(one.reported - one.ledger)}
        return drift


def _account_of(counter: str) -> str:
    """The Slurm bridge names an account's counters account/NAME, and a user's account/NAME/USER."""
    return counter.removeprefix("account/")


_MEANINGS: Final = {
    "capacity": "What its machines offer.",
    "in_use": "What the ledger has in use.",
    "drift": "The size of the differences in open episodes.",
}


def _gauges(label: str, families: Mapping[str, Figures]) -> Iterator[Metric]:
    every = [figure for figures in families.values() for figure in figures]
    counts = Counter(resource for _, amounts in every for resource in amounts)
    resources = _keeping(counts, _MOST_RESOURCES)
    named = _keeping(_shares(families.values()), _MOST_NAMES)
    for name, figures in families.items():
        sums: dict[tuple[str, str], float] = defaultdict(float)
        for owner, amounts in figures:
            for resource, amount in amounts.items():
                if resources(resource) != _OTHER:  # Different resources do not add up.
                    sums[named(owner), resource] += float(amount)
        gauge = GaugeMetricFamily(
            f"resledger_{label}_{name}", _MEANINGS[name], labels=[label, "resource"]
        )
        for labels, value in sorted(sums.items()):
            gauge.add_metric(labels, value)
        yield gauge


def _shares(families: Iterable[Figures]) -> dict[str, float]:
    """Each name's greatest share of any one figure, since bytes and cores do not compare."""
    shares: dict[str, float] = defaultdict(float)
    for figures in families:
        totals: Counter[str] = Counter()
        for _, amounts in figures:
            totals.update(amounts)
        for name, amounts in figures:
            parts = (float(n / totals[resource]) for resource, n in amounts.items() if n)
            shares[name] = max([shares[name], *parts])
    return shares


def _keeping(weights: Mapping[str, float], most: int) -> Callable[[str], str]:
    kept = set(sorted(weights, key=lambda name: (-weights[name], name))[:most])
    return lambda name: name if name in kept else _OTHER


def _ages(latest: Mapping[str, int]) -> Metric:
    gauge = GaugeMetricFamily(
        "resledger_partition_last_event_age_seconds",
        "Since the newest event of its workers that are reported. The oldest 100 are shown.",
        labels=["partition"],
    )
    for name in sorted(latest, key=lambda name: (latest[name], name))[:_MOST_NAMES]:
        gauge.add_metric([name], max(0, now() - latest[name]) / SECOND)
    return gauge
