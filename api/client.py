"""A typed client for the table API."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Final, Self, cast
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from resledger.api import tls
from resledger.api.access import authorization
from resledger.api.models import (
    DATED,
    MAX_ANSWER,
    MAX_LIMIT,
    NO_SUCH_ROW,
    Answer,
    AuditAnswer,
    Catalog,
    Explained,
    Heartbeat,
    Lookup,
    Page,
    Problem,
    TableInfo,
    Update,
)
from resledger.projections.history.question import LABELS, Question
from resledger.projections.history.rates import Rates
from resledger.projections.tables.fit import FIT, parse_need
from resledger.projections.tables.query import R, Table, values_of
from resledger.schemas import hosts
from resledger.schemas.amounts import Amount
from resledger.schemas.errors import BadInput, LedgerError, Unavailable
from resledger.schemas.position import Position
from resledger.schemas.rows import FitRow
from resledger.streams.log.address import Embedded, Kafka, LogAddress, parse_log
from resledger.streams.util.secrets import api_token

_RETRY_SECONDS: Final = 0.25
_SILENCE_SECONDS: Final = 300  # The follower of a large table hears from the worker seldom.
_LONGEST_ROW: Final = 8 << 20
_SPELT_OUT: Final = 20  # More workers are sent as a host list, since an address has a limit.


class _Missing(LedgerError):
    pass


class Client:
    """Asks any one worker. Use it in `async with`.

    While the service answers 503 it asks again, for up to `patience` seconds, and then raises
    `Unavailable`. The token defaults to RESLEDGER_TOKEN, and `ca_file`, the authority to trust,
    to RESLEDGER_TLS_CA_FILE. Beyond loopback the token is sent only to an https:// address,
    unless `no_tls` or RESLEDGER_NO_TLS says that the network is private.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        patience: float = 30,
        ca_file: str | os.PathLike[str] | None = None,
        no_tls: bool = False,
    ) -> None:
        try:
            self._url = str(URL(url)).rstrip("/")
        except ValueError as error:
            raise BadInput(f"{url} is not a service's address: {error}") from None
        self._headers = authorization(token or api_token())
        if self._headers and not (no_tls or tls.is_waived() or tls.is_private(self._url)):
            raise BadInput(
                f"the token would cross the network to {self._url} in the clear: use https://, "
                "or set RESLEDGER_NO_TLS=1 if that network is private"
            )
        self._tls = tls.client_context(ca_file)
        self._patience = patience
        self._session: aiohttp.ClientSession

    async def __aenter__(self) -> Self:
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls),
            timeout=timeout,
            headers=self._headers,
            read_bufsize=_LONGEST_ROW,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def tables(self) -> list[TableInfo]:
        catalog: Catalog = await self._get(["tables"], {}, Catalog)
        return catalog.tables

    async def log_address(self) -> LogAddress:
        """The service's log, if it is safe to open on the service's word."""
        catalog: Catalog = await self._get(["tables"], {}, Catalog)
        address = parse_log(catalog.log)
        # A path on another machine may be another file here, and credentials go only where asked.
        elsewhere = isinstance(address, Embedded) and not tls.is_loopback(URL(self._url).host)
        if elsewhere or (isinstance(address, Kafka) and os.environ.get("RESLEDGER_KAFKA_USERNAME")):
            raise BadInput(f"this needs the service's log: ask again with --from {address}")
        return address

    async def fit(
        self,
        account: str,
        partition: str,
        need: Mapping[str, Amount | float],
        *,
        at: datetime | None = None,
        seconds: int | None = None,
        min_position: Position | str | None = None,
    ) -> list[FitRow]:
        """A row for each known worker of the partition. A job would run from `at` for `seconds`."""
        spelt = ",".join(f"{resource}={amount}" for resource, amount in need.items())
        if parse_need(spelt).keys() != need.keys():
            raise BadInput(f"fit cannot ask for a resource with such a name: {list(need)!r:.60}")
        asked = {"account": account, "partition": partition, "need": spelt}
        asked |= _given(at=at, seconds=seconds)
        return await self.rows(FIT, min_position=min_position, **asked)

    async def rows(
        self, table: Table[R], *, min_position: Position | str | None = None, **where: object
    ) -> list[R]:
        """All the rows that have these values, in key order, however many pages that takes.

        A value of None asks for the rows in which that column is None, and a list for any of its
        values. `at` asks for the table as of a time, and `sort` for an order, such as "-jobs".
        """
        _check(table, where)
        rows: list[R] = []
        cursor = None
        while True:
            page = await self.page(
                table, limit=MAX_LIMIT, cursor=cursor, min_position=min_position, **where
            )
            rows += page.rows
            if (cursor := page.next) is None:
                return rows

    async def page(
        self,
        table: Table[R],
        *,
        limit: int | None = None,
        cursor: str | None = None,
        min_position: Position | str | None = None,
        **where: object,
    ) -> Page[R]:
        _check(table, where)
        parameters = where | _given(limit=limit, cursor=cursor, min_position=min_position)
        shape: Any = Page
        path: list[object] = [table.name] if table.arguments else ["tables", table.name]
        page: Page[R] = await self._get(path, parameters, shape[table.row])
        return page

    async def row(
        self,
        table: Table[R],
        *key: object,
        at: datetime | None = None,
        min_position: Position | str | None = None,
    ) -> R | None:
        """The row with this key, or None if there is none."""
        shape: Any = Lookup
        _check(table, {DATED if name == "at" else name: part for name, part in zip(table.key, key)})
        parameters = _given(at=at, min_position=min_position)
        try:
            found: Lookup[R] = await self._get(
                ["tables", table.name, *key], parameters, shape[table.row]
            )
        except _Missing:
            return None
        return found.row

    async def ask(self, question: Question[list[R]], **asked: object) -> list[R]:
        """All the rows of a question about a period, given the parameters of its route."""
        return (await self.answer(question, **asked)).rows

    async def answer(self, question: Question[list[R]], **asked: object) -> Answer[R]:
        """The same, with their position."""
        shape, given = cast(Any, Answer)[question.answer], _asked(asked) | {"limit": MAX_ANSWER}
        answer: Answer[R] = await self._get([question.name], given, shape)
        return answer

    async def audit(self, **asked: object) -> AuditAnswer:
        answer: AuditAnswer = await self._get(["audit"], _asked(asked), AuditAnswer)
        return answer

    async def clock(self, *, min_position: Position | str | None = None) -> Heartbeat:
        beat: Heartbeat = await self._get(["clock"], _given(min_position=min_position), Heartbeat)
        return beat

    async def explain(self, worker: str, **asked: object) -> Explained:
        answer: Explained = await self._get(["explain"], _given(worker=worker, **asked), Explained)
        return answer

    async def follow(
        self, table: Table[R], *, min_position: Position | str | None = None, **where: object
    ) -> AsyncIterator[Update[R]]:
        """All the matching rows, and then each change to them, for as long as the worker runs."""
        _check(table, where)
        url = self._address(["follow", table.name], where | _given(min_position=min_position))
        update, kind, first = Update[R]([], [], ""), b"", True
        with self._plain_errors():
            async with await self._open(url) as response:
                async for line in response.content:
                    field, _, value = line.rstrip().partition(b": ")
                    if field == b"event":
                        kind = value
                    elif field == b"data" and kind == b"row":
                        update.rows.append(msgspec.json.decode(value, type=table.row))
                    elif field == b"data" and kind == b"deleted":
                        update.deleted.append(table.parse_key(msgspec.json.decode(value)))
                    elif field == b"data" and kind == b"position":
                        update.position = msgspec.json.decode(value)
                        if first or update.rows or update.deleted:
                            yield update
                        update, first = Update([], [], ""), False
        raise LedgerError(f"{self._url} has stopped")

    def _address(self, path: list[object], parameters: Mapping[str, object]) -> URL:
        parts = "".join(f"/{quote(_text(part), safe='')}" for part in path)
        query = [
            (name, _text(one))
            for name, value in _with_hosts(parameters).items()
            for one in values_of(name, value)
        ]
        return URL(f"{self._url}/v1{parts}", encoded=True).with_query(query)

    async def _get(self, path: list[object], parameters: Mapping[str, object], shape: Any) -> Any:
        with self._plain_errors():
            async with await self._open(self._address(path, parameters)) as response:
                return msgspec.json.decode(await response.read(), type=shape)

    async def _open(self, url: URL) -> aiohttp.ClientResponse:
        deadline = time.monotonic() + self._patience
        while (response := await self._session.get(url, allow_redirects=False)).status != 200:
            problem = msgspec.json.decode(await response.read(), type=Problem)
            if problem.type == NO_SUCH_ROW:
                raise _Missing(problem.detail)
            if problem.status != 503 or time.monotonic() >= deadline:
                kinds = {400: BadInput, 404: BadInput, 503: Unavailable}
                raise kinds.get(problem.status, LedgerError)(problem.detail)
            await asyncio.sleep(_RETRY_SECONDS)
        return response

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = tls.explain(error, self._url) or str(error) or "timed out"
            raise LedgerError(f"no answer from {self._url}: {cause}") from None
        except msgspec.DecodeError:
            raise LedgerError(f"{self._url} does not answer as a resledger worker does") from None


def _given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _asked(asked: Mapping[str, object]) -> dict[str, object]:
    """None is a value to a filter, and leaves any other parameter out."""
    given = {name: one for name, one in asked.items() if one is not None or name in LABELS}
    return given | ({"by": ""} if "by" in given and not given["by"] else {})


def _with_hosts(parameters: Mapping[str, object]) -> Mapping[str, object]:
    workers = set(values_of("worker", parameters.get("worker")))
    plain = {one for one in workers if isinstance(one, str) and re.fullmatch(r"[\w.-]+", one, re.A)}
    if len(plain) <= _SPELT_OUT or "hosts" in parameters:
        return parameters
    if set(hosts.expand(listed := hosts.collect(plain))) != plain:
        return parameters
    others = {name: value for name, value in parameters.items() if name != "worker"}
    return others | {"hosts": listed} | ({"worker": workers - plain} if workers != plain else {})


def _check(table: Table[Any], where: Mapping[str, object]) -> None:
    """Refuse what a `Ledger` would, before it turns into text that means something else."""
    arguments = table.arguments.__annotations__ if table.arguments else {}
    for name in where.keys() - {"at", "sort", "hosts", "containing", *arguments}:
        for value in values_of(name, where[name]):
            table.parse(
                "at" if name == DATED else name, str(value) if type(value) is int else value
            )


def _text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value if isinstance(value, Position | Rates) else msgspec.to_builtins(value))
