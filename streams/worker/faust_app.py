"""The stream worker on Kafka, as a Faust app.

Faust runs the consumer group, the checkpoint Table and the web server. It spends four asyncio
tasks on each record, so the events topic stays off that path: the group is assigned partitions
of an empty control topic, and a plain consumer reads the same partitions of the events topic
and hands its backlog to the fold agent. Offsets live in checkpoints, never in Faust's commits.
"""

import asyncio
import logging
import uuid
from collections.abc import Mapping
from tempfile import TemporaryDirectory
from typing import Any, Final, cast

import faust
from aiokafka.errors import KafkaError
from faust.web.base import BlueprintManager

from resledger.schemas.errors import LedgerError, Unreachable
from resledger.streams.checkpoints import codec
from resledger.streams.log.address import Kafka
from resledger.streams.log.archive.log import WholeLog
from resledger.streams.log.kafka import topics
from resledger.streams.log.kafka.client import METADATA_AGE_MS, explain, plain_errors, with_deadline
from resledger.streams.log.protocol import Storage
from resledger.streams.util.tasks import race
from resledger.streams.worker import faust_clients, group
from resledger.streams.worker.backlog import Backlog
from resledger.streams.worker.commit import Committer
from resledger.streams.worker.owned_shards import OwnedShards
from resledger.streams.worker.run import AddRoutes, Settings, work

logger = logging.getLogger(__name__)

_TEN_YEARS: Final = 10 * 365 * 24 * 3600
_STOP_SECONDS: Final = 10


class _TableCheckpointStore:
    def __init__(self, table: Any, address: Kafka) -> None:
        self._table = table
        self._address = address

    async def get(self, partition: int) -> dict[bytes, bytes]:
        start = codec.prefix(partition)
        return {
            key: value for key, value in self._table.data.items() if key.startswith(start) and value
        }

    def release(self, partition: int) -> None:
        # Only now: if a rebalance cuts a restore short, Faust does not read them again.
        store, start = self._table.data, codec.prefix(partition)
        for key in [key for key in store if key.startswith(start)]:
            del store[key]

    async def put(self, partition: int, records: Mapping[bytes, bytes | None]) -> None:
        # Each is awaited: with `table[key] = value`, a failed write is only logged.
        for key, value in records.items():
            async with with_deadline(self._address, "Write"):
                await asyncio.shield(self._table.send_changelog(partition, key, value))


class _GroupMember:
    """Keeps the shards of the partitions that the group has assigned to this worker."""

    def __init__(self, app: Any, address: Kafka, owned: OwnedShards, settings: Settings) -> None:
        self.failed: asyncio.Future[None] = asyncio.Future()
        self._app = app
        self._address = address
        self._owned = owned
        self._settings = settings
        self._control = address.topic("control")
        self._changelog = address.topic("checkpoints")
        self._working: asyncio.Task[None] | None = None
        self._leaving = False
        self._backlogs = app.channel()
        raw = {"key_type": bytes, "value_type": bytes, "partitions": owned.log.partitions}
        changelog = app.topic(self._changelog, acks=False, allow_empty=True, **raw)
        table = app.Table("checkpoints", changelog_topic=changelog, recovery_buffer_size=8, **raw)
        self._store = _TableCheckpointStore(table, address)
        self.committer = Committer(owned, self._store)
        app.agent(app.topic(self._control, **raw), name="membership")(self._membership)
        app.agent(self._backlogs, name="fold")(self._fold)
        app.on_partitions_revoked.connect(self._on_revoked)
        table.on_recover(self._on_recovered)

    async def _on_revoked(self, *_: object, **__: object) -> None:
        self._owned.suspend()
        self._interrupt()

    def _interrupt(self) -> None:
        if self._working and not self._working.cancelling():  # Twice would cut its clean-up short.
            self._working.cancel()

    async def _on_recovered(self) -> None:
        if not self._leaving:
            await self._on_revoked()
            self._working = asyncio.create_task(self._work(self._working))
            self._working.add_done_callback(self._note_failure)

    async def leave(self) -> None:
        self._leaving = True
        self._interrupt()
        if self._working:
            await asyncio.wait([self._working])

    async def _work(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await asyncio.wait([earlier])
        owned, assignor = self._owned, self._app.assignor
        mine = {tp.partition for tp in assignor.assigned_actives() if tp.topic == self._control}
        owners = {
            partition: url
            for url, topics in assignor.tables_metadata().items()
            for partition in topics.get(self._changelog, ())
            if partition not in mine
        }
        while True:
            try:
                await owned.outputs.drop_claims()
                owned.owners = owners
                await owned.adopt(mine, self._store)
                await race(
                    work(owned, self._hand_over, self.committer, self._settings),
                    group.keep_checking(owned, self._address),
                    group.show_progress(owned, self._address),
                )
            except Unreachable as error:
                logger.warning("Trying again: %s.", error)
                owned.suspend()
                await asyncio.sleep(2)

    async def _hand_over(self, backlog: Backlog) -> None:
        # Faust logs an agent's failure and carries on. So the agent sends back its task, which
        # brings a failure to the reader, and a rebalance's cancellation to the fold.
        folding: asyncio.Future[asyncio.Task[None]] = asyncio.Future()
        try:
            while not folding.done():  # Faust empties its channels when a rebalance ends.
                await self._backlogs.put((backlog, folding))
                await asyncio.wait([folding], timeout=0.2)
            await folding.result()
        finally:
            if not folding.cancel() and not folding.cancelled():
                folding.result().cancel()

    async def _fold(self, backlogs: Any) -> None:
        async for backlog, folding in backlogs:
            if not folding.done():
                folding.set_result(asyncio.create_task(self._owned.fold(backlog)))

    async def _membership(self, nothing: Any) -> None:
        # Polling is what brings the group's errors to Faust. Nothing is ever sent here.
        async for _ in nothing:
            pass

    def _note_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.failed.done():
            self.failed.set_exception(error)


def _create_app(address: Kafka, partitions: int, settings: Settings, scratch: str) -> Any:
    app = faust.App(
        address.topic("workers"),
        broker=[f"kafka://{server}" for server in address.servers],
        broker_client_id=f"resledger-{uuid.uuid4().hex[:12]}",
        broker_credentials=faust_clients.credentials(),
        store="memory://",
        key_serializer="raw",
        value_serializer="raw",
        datadir=scratch,
        topic_partitions=partitions,
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,
        broker_session_timeout=settings.session_seconds,
        broker_heartbeat_interval=min(1, settings.session_seconds / 4),
        # Faust's recovery goes on without a step that took longer, and then hangs.
        broker_request_timeout=_TEN_YEARS,
        # A spare worker has nothing to poll, and would leave the group for that.
        broker_max_poll_interval=_TEN_YEARS,
        producer_request_timeout=60,
        consumer_metadata_max_age_ms=METADATA_AGE_MS,
        producer_metadata_max_age_ms=METADATA_AGE_MS,
        web_ssl_context=settings.tls,
        web_bind=settings.host,
        web_port=settings.port,
        canonical_url=settings.url,
    )
    faust_clients.install(app)
    app.web.blueprints = BlueprintManager([])  # Faust's own routes would serve the Table to all.
    return app


async def run_in_group(
    storage: Storage, settings: Settings, add_routes: AddRoutes, stop: asyncio.Event
) -> None:
    log = cast(WholeLog, storage.log)
    address, owned = cast(Kafka, log.address), OwnedShards(storage, log.extent)
    async with with_deadline(address):
        await topics.prepare(address, log.partitions, derived=True)
    owned.lease(0)
    with TemporaryDirectory(prefix="resledger-") as scratch:
        app = _create_app(address, storage.log.partitions, settings, scratch)
        member = _GroupMember(app, address, owned, settings)
        add_routes(app.web.web_app, owned)

        async def run_faust() -> None:
            with plain_errors(address, "Read"):
                await app.start()
            await app.wait_until_stopped()
            if isinstance(app.crash_reason, KafkaError):
                raise explain(address, app.crash_reason, "Read")
            raise LedgerError(f"Faust stopped: {app.crash_reason!r}")

        name, seconds = app.conf.broker_client_id, settings.session_seconds
        lease = group.keep_lease(owned, address, name, seconds)
        admission = group.check_admission(owned, address, seconds)
        running = asyncio.ensure_future(race(run_faust(), lease, admission))
        try:
            await race(asyncio.shield(running), member.failed, stop.wait())
            await member.leave()
            await race(member.committer.commit(), owned.lapsed())
        finally:
            await member.leave()
            running.cancel()
            await asyncio.wait([asyncio.ensure_future(app.stop())], timeout=_STOP_SECONDS)
