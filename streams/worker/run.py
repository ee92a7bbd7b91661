"""The parts of a stream worker that are the same on either log."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from aiohttp import web
from yarl import URL

from resledger.schemas.errors import LedgerError
from resledger.schemas.events import Round
from resledger.schemas.times import SECOND, Micros, now
from resledger.streams.log.protocol import Log
from resledger.streams.log.routing import to_messages
from resledger.streams.util.tasks import race
from resledger.streams.worker.backlog import Backlog
from resledger.streams.worker.commit import Committer
from resledger.streams.worker.histories import keep_histories
from resledger.streams.worker.lookout import keep_looking
from resledger.streams.worker.owned_shards import OwnedShards

AddRoutes = Callable[[web.Application, OwnedShards], None]


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    advertise: str | None  # How other workers reach this one, if not at `host` and `port`.
    checkpoint_seconds: float
    round_seconds: float | None
    session_seconds: float
    tls: ssl.SSLContext | None = None  # For serving.

    @property
    def url(self) -> str:
        host = socket.getfqdn() if self.host in ("0.0.0.0", "::") else self.host
        scheme = "https" if self.tls else "http"
        return self.advertise or str(URL.build(scheme=scheme, host=host, port=self.port))


def claim_port(host: str, port: int) -> int:
    """Check that the port is free, or for port 0 find one, before anything else is started."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0].lower()
        raise LedgerError(
            f"cannot listen on {host} port {port} ({reason}): choose another with --host or --port"
        ) from None


async def work(
    owned: OwnedShards,
    fold: Callable[[Backlog], Awaitable[None]],
    committer: Committer,
    settings: Settings,
) -> None:
    """Fold, commit and mark rounds for the owned partitions, until cancelled."""
    backlog = Backlog()

    async def read() -> None:
        async with aclosing(owned.batches()) as batches:
            async for batch in batches:
                await backlog.put(batch)

    async def keep_folding() -> None:
        while await backlog.filled.wait():
            await fold(backlog)

    duties = [
        read(),
        keep_folding(),
        committer.run(settings.checkpoint_seconds),
        keep_histories(owned),
        keep_looking(owned),
    ]
    if settings.round_seconds and 0 in owned.held:
        duties.append(_mark_rounds(owned.log, round(settings.round_seconds * SECOND)))
    await race(*duties)


async def _mark_rounds(log: Log, period: int) -> None:
    # Numbered by the clock, so that two workers that overlap in a rebalance send the same marker.
    while True:
        number = now() // period + 1
        await asyncio.sleep((number * period - now()) / SECOND)
        await log.append(to_messages(Round(Micros(number * period), number), log.partitions))
