"""The rows that say what drift compared and concluded."""

from typing import Final, cast, final

import msgspec

from resledger.projections.drift.detector import EpisodeKey, key_of
from resledger.projections.drift.state import Reading, Run, Series
from resledger.projections.drift.verdict import still_open, unconfirmed_run
from resledger.projections.fold.fixed_point import fixed
from resledger.projections.history.billing import Row
from resledger.projections.shard.shard import Shard
from resledger.schemas.amounts import Amount
from resledger.schemas.events import PoolReported
from resledger.schemas.rows import Episode
from resledger.schemas.times import END_OF_TIME, micros

_encode: Final = msgspec.json.Encoder().encode


@final
class DriftRows:
    """One of drift's observers."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.number = 0  # Of the next verdict.
        self.reports: list[Row] = []
        self.unjudged: list[Row] = []
        self.verdicts: list[Row] = []

    def on_compared(self, report: PoolReported) -> None:
        worker, at, basis, is_first = report.worker, report.at, report.basis, True
        pool = self.shard.pools[worker]
        frozen = pool.worker.frozen_since is not None
        for resource, stated in cast("dict[str, Amount]", report.in_use).items():
            ledger, reported = pool.figure(basis, resource), fixed(resource, stated)
            self.reports.append((worker, at, resource, is_first, basis, ledger, reported, frozen))
            is_first = False

    def on_unjudged(self, worker: str, reading: Reading) -> None:
        differing = [name for name, by in reading.differences.items() if by]
        self.unjudged += [(worker, reading.at, name, name == differing[0]) for name in differing]

    def on_ended(self, worker: str, series: Series, run: Run, episode: Episode | None) -> None:
        self.verdicts.append(_verdict(self.number, worker, series, run, episode))
        self.number += 1

    def on_withdrawn(self, key: EpisodeKey) -> None:
        # It matters for as long as the episode did, and that has ended by now if ever.
        span = micros(key[3]), self.shard.latest_at
        self.verdicts.append((self.number, "withdrawn", *key[:3], *span, False, None))
        self.number += 1

    def open_verdicts(self) -> list[Row]:
        return [_verdict(self.number, *one) for one in still_open(self.shard.drift)]


def _verdict(number: int, worker: str, series: Series, run: Run, episode: Episode | None) -> Row:
    if episode is None:
        detail = _encode(unconfirmed_run(worker, series, run))
        key, span = (worker, series.resource, series.basis), (run.first_seen, run.last_seen)
        return (number, "unconfirmed", *key, *span, False, detail)
    end = END_OF_TIME if episode.resolved_at is None else micros(episode.resolved_at)
    span = micros(episode.first_seen), end
    return (number, "episode", *key_of(episode)[:3], *span, run.evidence_lost, _encode(episode))
