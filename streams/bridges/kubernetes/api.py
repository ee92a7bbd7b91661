"""Reading the API server. Every request is a GET.

Kubernetes' own client signs in and connects. The answers go straight to msgspec, which builds
only the fields that we read, where the client's models would build them all.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Final, TypeVar

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError
from kubernetes.aio import client, config

from resledger.schemas.errors import BadInput, LedgerError
from resledger.streams.bridges.kubernetes.objects import (
    DeviceClass,
    Metadata,
    Node,
    Page,
    PodObject,
    Quota,
)
from resledger.streams.bridges.kubernetes.pods import Version

Watched = TypeVar("Watched", Node, PodObject, Quota)
T = TypeVar("T")

_PLURALS: Final = {Node: "nodes", PodObject: "pods", Quota: "resourcequotas"}
_PAGE: Final = 500
# The server ends each watch after this long, so a connection that is silent for longer is dead.
_WATCH_SECONDS: Final = 60
_TIMEOUT: Final = aiohttp.ClientTimeout(sock_connect=10, sock_read=_WATCH_SECONDS + 15)


class Broken(LedgerError):
    """A request failed, or a watch cannot go on. `status` is HTTP's, if the server gave one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Access:
    kubeconfig: str | None = None
    context: str | None = None
    in_cluster: bool = False

    async def load(self, into: client.Configuration) -> None:
        try:
            if self.in_cluster:
                config.load_incluster_config(into)  # type: ignore[no-untyped-call]
            else:
                await config.load_kube_config(  # type: ignore[no-untyped-call]
                    self.kubeconfig, self.context, into, persist_config=False
                )
        except Exception as error:  # A bad file or a failed plugin can raise anything.
            source = "the pod's service account" if self.in_cluster else "the kubeconfig"
            # YAML's errors go on to quote the file, which holds secrets.
            cause = str(error).partition("\n")[0]
            raise BadInput(f"cannot use {source}: {cause}") from None


class _Change(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Bookmark(msgspec.Struct):
    metadata: Metadata


class _Failure(msgspec.Struct):
    message: str = ""


class _Release(msgspec.Struct, rename="camel"):
    git_version: str


@asynccontextmanager
async def connect(access: Access) -> AsyncIterator["Api"]:
    configuration = client.Configuration()
    configuration.client_go_retries = True  # It waits as told when the server is overloaded.
    await access.load(configuration)
    try:
        connection = client.ApiClient(configuration)
    except OSError as error:
        raise BadInput(f"cannot use the certificates for {configuration.host}: {error}") from None
    async with connection:
        yield Api(access, connection)


class Api:
    def __init__(self, access: Access, connection: client.ApiClient) -> None:
        self._access, self._connection = access, connection
        self.host: str = connection.configuration.host

    async def version(self) -> Version:
        release = await self._read("/version", _Release)
        major, minor, *_ = map(int, re.findall(r"\d+", release.git_version))
        return major, minor

    async def pages(self, kind: type[Watched], namespace: str = "") -> AsyncIterator[Page[Watched]]:
        """All from one moment."""
        query: dict[str, object] = {"limit": _PAGE}
        while True:
            page = await self._read(_path(kind, namespace), Page[kind], **query)  # type: ignore[valid-type]
            yield page
            if not page.metadata.rest:
                return
            query["continue"] = page.metadata.rest

    async def quota(self, named: Metadata) -> Quota | None:
        path, selector = _path(Quota, named.namespace), f"metadata.name={named.name}"
        page = await self._read(path, Page[Quota], fieldSelector=selector)
        return next(iter(page.items), None)

    async def claimed_resources(self) -> set[str]:
        try:
            page = await self._read("/apis/resource.k8s.io/v1/deviceclasses", Page[DeviceClass])
        except Broken as error:
            if error.status == HTTPStatus.NOT_FOUND:  # Before 1.34.
                return set()
            raise
        return {one.spec.extended_resource_name for one in page.items}

    async def watch(self, kind: type[Watched], version: str) -> AsyncIterator[tuple[bool, Watched]]:
        """Each object that changes after that version, and whether it still exists."""
        options = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_SECONDS}
        while True:
            soonest = asyncio.get_running_loop().time() + 1
            async with self._get(_path(kind), resourceVersion=version, **options) as response:
                async for line in response.content:
                    change = msgspec.json.decode(line, type=_Change)
                    if change.type == "ERROR":
                        raise Broken(f"the watch of {_PLURALS[kind]} ended: {_why(change.object)}")
                    if change.type == "BOOKMARK":
                        metadata = msgspec.json.decode(change.object, type=_Bookmark).metadata
                    else:
                        changed = msgspec.json.decode(change.object, type=kind)
                        metadata = changed.metadata
                        yield change.type != "DELETED", changed
                    version = metadata.resource_version
            await asyncio.sleep(soonest - asyncio.get_running_loop().time())

    async def _read(self, path: str, kind: type[T], **query: object) -> T:
        async with self._get(path, **query) as response:
            return msgspec.json.decode(await response.read(), type=kind)

    @asynccontextmanager
    async def _get(self, path: str, **query: object) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            response = await self._send(path, query)
            if response.status == HTTPStatus.UNAUTHORIZED:  # A plugin's token soon expires.
                response.close()
                await self._access.load(self._connection.configuration)
                response = await self._send(path, query)
            async with response:
                if response.status != HTTPStatus.OK:
                    why = _why(await response.read()) or response.reason
                    raise Broken(f"{self.host} refused {path}: {why}", response.status)
                yield response
        except client.ApiException as error:
            raise Broken(f"{self.host} kept refusing {path}: {error.reason}") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError, msgspec.DecodeError) as error:
            raise Broken(f"cannot read {self.host}{path}: {str(error) or 'no answer'}") from None

    async def _send(self, path: str, query: dict[str, Any]) -> aiohttp.ClientResponse:
        request = await self._connection.param_serialize(
            "GET", path, query_params=list(query.items()), auth_settings=["BearerToken"]
        )
        answer = await self._connection.call_api(*request, _request_timeout=_TIMEOUT)
        response: aiohttp.ClientResponse = answer.response
        return response


def _path(kind: type[Watched], namespace: str = "") -> str:
    return f"/api/v1/{f'namespaces/{namespace}/' if namespace else ''}{_PLURALS[kind]}"


def _why(body: bytes | msgspec.Raw) -> str:
    try:
        return msgspec.json.decode(body, type=_Failure).message
    except msgspec.DecodeError:
        return ""
