"""Who may ask: anyone on loopback, or whoever has the bearer token."""

import hmac
import re
import ssl
from dataclasses import dataclass, field
from typing import Final, Self

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from yarl import URL

from resledger.api import tls
from resledger.api.tls import is_loopback
from resledger.schemas.errors import BadInput

_MIN_TOKEN_LENGTH: Final = 16
_IN_THE_CLEAR: Final = (
    "the token would cross the network in the clear: set RESLEDGER_TLS_CERT_FILE and "
    "RESLEDGER_TLS_KEY_FILE to serve https://, or pass --no-tls if that network is private"
)
# Probes cannot always carry a token, and the page's own files hold no data.
_OPEN_PATHS: Final = re.compile(r"/(healthz|readyz|page/.*|)")


def authorization(token: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


@dataclass(frozen=True)
class Access:
    token: str | None = field(repr=False)
    open_to_all: bool
    no_tls: bool  # The network is trusted with the token.
    serving: ssl.SSLContext | None
    calling: ssl.SSLContext | bool

    @classmethod
    def for_host(cls, host: str, token: str | None, open_to_all: bool, no_tls: bool) -> Self:
        if token and open_to_all:
            raise BadInput("--no-auth contradicts RESLEDGER_TOKEN: choose one")
        if token and len(token) < _MIN_TOKEN_LENGTH:
            raise BadInput(f"RESLEDGER_TOKEN needs at least {_MIN_TOKEN_LENGTH} characters")
        if not (token or open_to_all or is_loopback(host)):
            raise BadInput(
                f"on {host!r} the API would show users' jobs to anyone who can connect: set "
                "RESLEDGER_TOKEN or RESLEDGER_TOKEN_FILE, or pass --no-auth"
            )
        serving = tls.server_context()
        if serving and no_tls:
            raise BadInput("--no-tls contradicts RESLEDGER_TLS_CERT_FILE: choose one")
        if token and not (serving or no_tls or is_loopback(host)):
            raise BadInput(f"on {host!r} {_IN_THE_CLEAR}")
        return cls(token, open_to_all, no_tls, serving, tls.client_context())

    def may_call(self, url: str) -> bool:
        return not self.token or self.no_tls or tls.is_private(url)

    def check_advertised(self, url: str) -> None:
        try:
            scheme = parsed.scheme if (parsed := URL(url)).host else None
        except ValueError:
            scheme = None
        if scheme not in ("http", "https"):
            raise BadInput(f"--advertise needs a URL such as https://HOST:PORT, not {url!r}")
        if self.serving and scheme == "http":
            raise BadInput("this worker has a certificate, so --advertise needs https://")
        if not self.may_call(url):
            raise BadInput(f"at {url} {_IN_THE_CLEAR}")

    def middleware(self) -> Middleware:
        @web.middleware
        async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
            if not self.open_to_all and not _OPEN_PATHS.fullmatch(request.rel_url.raw_path):
                self._check(request)
            return await handler(request)

        return admit

    def _check(self, request: web.Request) -> None:
        if self.token:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            same = hmac.compare_digest(given.encode(errors="replace"), self.token.encode())
            if scheme.lower() != "bearer" or not same:
                raise web.HTTPUnauthorized(
                    text="the bearer token is missing or wrong: set RESLEDGER_TOKEN",
                    headers={"WWW-Authenticate": "Bearer"},
                )
            return
        # A web page can point its own domain at 127.0.0.1, and then read what is served there.
        host = request.host.rpartition(":")[0] if request.host[-1:] != "]" else ""
        if not is_loopback((host or request.host).strip("[]")):
            raise web.HTTPForbidden(text="without a token, only a loopback name is answered")
