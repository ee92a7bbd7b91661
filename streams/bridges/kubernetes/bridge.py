"""Listing and watching Kubernetes, and publishing what changed."""

import asyncio
import logging
import time
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Final

from resledger.schemas.errors import BadInput, LedgerError
from resledger.schemas.events import Event, Round
from resledger.schemas.times import Micros, now
from resledger.streams.bridges.kubernetes.api import Access, Api, Broken, connect
from resledger.streams.bridges.kubernetes.cluster import Cluster
from resledger.streams.bridges.kubernetes.contact import resume
from resledger.streams.bridges.kubernetes.counter import Policy
from resledger.streams.bridges.kubernetes.objects import Metadata, Node, PodObject, Quota
from resledger.streams.bridges.kubernetes.pods import Pod, Version, read_pod
from resledger.streams.bridges.told import publish
from resledger.streams.log.protocol import Storage
from resledger.streams.util.tasks import race

logger = logging.getLogger(__name__)

_LONGEST_PAUSE: Final = 30
_WAS_STEADY: Final = 60  # Seconds of contact, after which the pause starts again from 1 s.
_EVENTS_PER_WRITE: Final = 1000  # The watches are read between writes.
_KINDS: Final = (PodObject, Node, Quota)


@dataclass(frozen=True)
class Intervals:
    poll_every: float
    resync_every: float
    lag: float
    polls: int | None


async def follow(storage: Storage, access: Access, intervals: Intervals) -> None:
    """If it was to stop after some polls and has no contact then, the reason is raised."""
    async with connect(access):  # Before a long log is read.
        pass
    told, since = await resume(storage)
    cluster = Cluster(told, Policy(intervals.poll_every, intervals.lag), since)
    await _Bridge(storage, access, intervals, cluster, since).run()


class _Bridge:
    def __init__(
        self, storage: Storage, access: Access, intervals: Intervals, cluster: Cluster, since: int
    ) -> None:
        self._log, self._access, self._intervals = storage.log, access, intervals
        self._cluster = cluster
        self._latest = since
        self._outbox: list[Event] = []
        self._tried = asyncio.Event()
        self._failure: LedgerError | None = None

    def _now(self) -> Micros:
        """It always advances, or the fold would take an event for a stale one."""
        self._latest = max(now(), self._latest + 1)
        return Micros(self._latest)

    async def run(self) -> None:
        await race(self._keep_contact(), self._keep_publishing())
        if self._failure:
            raise self._failure

    async def _keep_publishing(self) -> None:
        await self._tried.wait()
        intervals, polls = self._intervals, 0
        poll_at, resync_at = 0.0, time.monotonic() + intervals.resync_every
        while True:
            self._outbox += self._cluster.look(self._now())
            if time.monotonic() >= poll_at:
                polls, poll_at = polls + 1, time.monotonic() + intervals.poll_every
                if time.monotonic() >= resync_at:
                    resync_at = time.monotonic() + intervals.resync_every
                    self._outbox += self._cluster.repeat(self._now())
                self._outbox.append(Round(self._now(), polls))
            events, self._outbox = self._outbox, []
            for first in range(0, len(events), _EVENTS_PER_WRITE):
                await publish(self._log, events[first : first + _EVENTS_PER_WRITE])
            if polls == intervals.polls:
                return
            await asyncio.sleep(min(1, poll_at - time.monotonic()))

    async def _keep_contact(self) -> None:
        pause = 1
        while True:
            began = time.monotonic()
            try:
                async with connect(self._access) as api:
                    await self._list_and_watch(api)
            except (Broken, BadInput) as error:
                # Later on, a refusal may be from an API server that has not read its roles yet.
                if not self._tried.is_set() and _is_refusal(error):
                    raise
                if not self._failure:
                    logger.warning("%s. All is RECONCILING until it can be listed again.", error)
                self._failure = error
            self._outbox += self._cluster.lose_contact(self._now())
            self._tried.set()
            pause = 1 if time.monotonic() - began > _WAS_STEADY else min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _list_and_watch(self, api: Api) -> None:
        """Each watch opens at its list's first page, since a long list can outlast its version."""
        version = await api.version()
        self._cluster.policy.claimed = await api.claimed_resources()
        listed_at = {kind: asyncio.Future[str]() for kind in _KINDS}
        changes: asyncio.Queue[tuple[bool, Any]] = asyncio.Queue()

        async def read(kind: Any) -> list[Any]:
            found = []
            async for page in api.pages(kind):
                if not listed_at[kind].done():
                    listed_at[kind].set_result(page.metadata.version)
                found += [
                    read_pod(one, version) if kind is PodObject else one for one in page.items
                ]
            return found

        async def watch(kind: Any) -> None:
            async for change in api.watch(kind, await listed_at[kind]):
                changes.put_nowait(change)

        async def relist() -> None:
            pods, nodes, quotas = [await read(kind) for kind in _KINDS]
            self._outbox += self._cluster.relist(self._now(), nodes, quotas, pods)
            logger.info(
                "Listed %d nodes, %d pods and %d quotas at %s. Publishing to %s.",
                *(len(nodes), len(pods), len(quotas), api.host, self._log.address),
            )
            self._failure = None
            self._tried.set()

        async def apply() -> None:
            await relist()
            while True:
                exists, changed = await changes.get()
                self._outbox += _translate(self._cluster, self._now(), exists, changed, version)

        await race(apply(), self._keep_confirming(api, version), *map(watch, _KINDS))

    async def _keep_confirming(self, api: Api, version: Version) -> None:
        while True:
            await asyncio.sleep(1)
            for counter in self._cluster.counters():
                if counter.wants_read(self._now()):
                    found = await self._read_directly(api, version, counter.quota.metadata)
                    if counter in self._cluster.counters():
                        self._outbox += counter.confirm(self._now(), *found)

    async def _read_directly(
        self, api: Api, version: Version, named: Metadata
    ) -> tuple[Quota | None, list[Pod]]:
        try:
            self._cluster.policy.claimed = await api.claimed_resources()
            quota, pages = await api.quota(named), api.pages(PodObject, named.namespace)
            return quota, [read_pod(one, version) async for page in pages for one in page.items]
        except Broken as error:  # The watches may be sound, and listing all again is costly.
            logger.warning(
                "The quota %s/%s goes unchecked: %s.", named.namespace, named.name, error
            )
            return None, []


def _translate(
    cluster: Cluster, at: Micros, exists: bool, changed: Node | PodObject | Quota, version: Version
) -> list[Event]:
    if isinstance(changed, PodObject):
        return (cluster.set_pod if exists else cluster.remove_pod)(at, read_pod(changed, version))
    if isinstance(changed, Node):
        return (cluster.set_node if exists else cluster.remove_node)(at, changed)
    return (cluster.set_quota if exists else cluster.remove_quota)(at, changed)


def _is_refusal(error: LedgerError) -> bool:
    refusals = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN
    return not isinstance(error, Broken) or error.status in refusals
