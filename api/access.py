"""Who may ask: anyone on loopback, or whoever has the bearer token."""

import hmac
import re
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Final, Self

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from resledger.schemas.errors import BadInput

_MIN_TOKEN_LENGTH: Final = 16
# Probes cannot always carry a token, and the page's own files hold no data.
_OPEN_PATHS: Final = re.compile(r"/(healthz|readyz|page/.*|)")


def authorization(token: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Access:
    token: str | None = field(repr=False)
    open_to_all: bool

    @classmethod
    def for_host(cls, host: str, token: str | None, open_to_all: bool) -> Self:
        if token and open_to_all:
            raise BadInput("--no-auth contradicts RESLEDGER_TOKEN: choose one")
        if token and len(token) < _MIN_TOKEN_LENGTH:
            raise BadInput(f"RESLEDGER_TOKEN needs at least {_MIN_TOKEN_LENGTH} characters")
        if not (token or open_to_all or is_loopback(host)):
            raise BadInput(
                f"on {host!r} the API would show users' jobs to anyone who can connect: set "
                "RESLEDGER_TOKEN or RESLEDGER_TOKEN_FILE, or pass --no-auth"
            )
        return cls(token, open_to_all)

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
