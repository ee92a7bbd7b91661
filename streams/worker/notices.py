"""Noticing that an episode or a finding has opened, or that a finding is gone.

Findings are read off the present state, so only someone who keeps looking sees one come and go.
What was seen is saved beside the checkpoints. The next owner of the partition then logs only what
is new to it, and nothing that it passes on its way to the end of the log.
"""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Final

import cramjam
import msgspec
from msgspec.structs import asdict

from resledger.projections.drift.detector import EpisodeKey, key_of
from resledger.projections.drift.mistakes import HARMLESS
from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.topology import Topology
from resledger.projections.shard.shard import Shard
from resledger.projections.tables.findings import FINDINGS, open_findings
from resledger.projections.tables.memo import Memo
from resledger.projections.tables.query import Key
from resledger.schemas.amounts import amount
from resledger.schemas.rows import Episode, FindingRow, ResolvedFindingRow
from resledger.schemas.times import as_datetime, micros, rfc3339
from resledger.streams.checkpoints import codec

logger = logging.getLogger(__name__)

KEPT_RESOLVED: Final = 200  # For each log partition.
_LARGEST_RECORD: Final = 900_000


class _Saved(msgspec.Struct):
    now: int
    episodes: set[EpisodeKey]
    findings: list[FindingRow]
    corrected_until: int
    resolved: list[ResolvedFindingRow]
    version: int


class Notices:
    """One partition's."""

    def __init__(self, shard: Shard) -> None:
        self.key = codec.prefix(shard.partition) + b"notices"
        self.version = self.saved_version = 0  # It rises when something opens or goes.
        self.now = NEVER  # The cluster's time at the last look.
        self._shard = shard
        self._has_looked = False
        self._episodes: set[EpisodeKey] = set()
        self._findings: dict[Key, FindingRow] = {}
        self._corrected_until = 0
        self._open: Memo[EpisodeKey] = Memo()

    def look(self, topology: Topology, now: int) -> None:
        self.now = max(self.now, now)
        self._look_at_episodes()
        self._look_at_findings(topology)
        self._has_looked = True

    def _look_at_episodes(self) -> None:
        """On the first look ever, those that have ended are the log's past, and no news."""
        drift = self._shard.drift
        self._open.refresh(self._shard, partial(_drifting, self._shard))
        ended = {key_of(one): one for one in drift.ended if one.cause != HARMLESS}
        known = {key for some in self._open.values.values() for key in some} | ended.keys()
        new = known - self._episodes
        workers = {key[0] for key in new - ended.keys()}
        episodes = ended | {key_of(one): one for w in workers for one in drift.open_episodes(w)}
        for key in sorted(new & episodes.keys()):
            if self._has_looked or episodes[key].resolved_at is None:
                _log_episode(episodes[key])
        self.version += known != self._episodes
        self._episodes = known

    def _look_at_findings(self, topology: Topology) -> None:
        shard, before = self._shard, self._findings
        present = {FINDINGS.key_of(one): one for one in open_findings(shard, topology, self.now)}
        corrections = [one for one in shard.findings if one.offset >= self._corrected_until]
        for one in (present[key] for key in sorted(present.keys() - before.keys())):
            _log_finding(one)
        for one in corrections if self._has_looked else ():
            _log_finding(one)
        self._findings, self._corrected_until = present, shard.offset
        if present.keys() != before.keys() or corrections:
            gone = [before[key] for key in sorted(before.keys() - present.keys())]
            kept = (one for one in shard.resolved_findings if FINDINGS.key_of(one) not in present)
            shard.resolved_findings = [*kept, *self._resolved(gone)][-KEPT_RESOLVED:]
            self.version += 1

    def _resolved(self, gone: list[FindingRow]) -> Iterator[ResolvedFindingRow]:
        for one in gone[-KEPT_RESOLVED:]:
            pool = self._shard.pools.get(one.worker)
            at = max(self.now, micros(one.at), pool.worker.latest_at if pool else NEVER)
            yield ResolvedFindingRow(**asdict(one), resolved_at=as_datetime(at))

    def save(self) -> dict[bytes, bytes]:
        """Too much for one record is not saved, and is logged again after a restart."""
        saved = _Saved(
            self.now,
            self._episodes,
            list(self._findings.values()),
            self._corrected_until,
            self._shard.resolved_findings,
            self.version,
        )
        value = bytes(cramjam.zstd.compress(msgspec.json.encode(saved), level=1))
        return {self.key: value} if len(value) <= _LARGEST_RECORD else {}

    def restore(self, stored: Mapping[bytes, bytes]) -> None:
        if self.key not in stored:
            return
        try:
            whole = bytes(cramjam.zstd.decompress(stored[self.key]))
            saved = msgspec.json.decode(whole, type=_Saved)
        except (cramjam.DecompressionError, msgspec.DecodeError):
            logger.warning("Passing over the record %s, which cannot be read.", self.key.decode())
            return
        self.now, self._episodes, self._has_looked = saved.now, saved.episodes, True
        self._findings = {FINDINGS.key_of(one): one for one in saved.findings}
        self._corrected_until = saved.corrected_until
        self.version = self.saved_version = saved.version
        self._shard.resolved_findings = saved.resolved


def _drifting(shard: Shard, worker: str) -> list[EpisodeKey]:
    watch = shard.drift.watches.get(worker)
    return [
        (worker, series.resource, series.basis, as_datetime(run.first_seen))
        for series, run in (watch.open_runs() if watch else ())
        if run.is_drift
    ]


def _log_episode(one: Episode) -> None:
    logger.warning(
        "Episode opened on %s: %s %s (%s) since %s, cause %s%s.",
        *(one.worker, one.resource, amount(one.resource, one.peak, sign=True), one.basis),
        *(rfc3339(micros(one.first_seen)), one.cause, f", job {one.job}" * bool(one.job)),
    )


def _log_finding(one: FindingRow) -> None:
    logger.warning(
        "Finding opened on %s: %s since %s: %s.",
        *(one.worker, one.kind, rfc3339(micros(one.at)), one.detail),
    )
