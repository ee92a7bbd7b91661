"""TLS for the API: the RESLEDGER_TLS_* files, and where the token may be sent without it."""

import os
import ssl
from ipaddress import ip_address
from typing import Final

import aiohttp
from yarl import URL

from resledger.schemas.errors import BadInput

_CERT: Final = "RESLEDGER_TLS_CERT_FILE"
_KEY: Final = "RESLEDGER_TLS_KEY_FILE"
_AUTHORITY: Final = "RESLEDGER_TLS_CA_FILE"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def is_private(url: str) -> bool:
    """Whether what is sent there is hidden from the network."""
    parsed = URL(url)
    return parsed.scheme == "https" or is_loopback(parsed.host)


def is_waived() -> bool:
    return os.environ.get("RESLEDGER_NO_TLS", "").lower() in ("1", "true", "t", "yes", "y", "on")


def server_context() -> ssl.SSLContext | None:
    certificate, key = os.environ.get(_CERT) or None, os.environ.get(_KEY) or None
    if not certificate:
        if key:
            raise BadInput(f"{_KEY} is set, and needs {_CERT}")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # Or OpenSSL would prompt for one.
    except OSError as error:
        named = f"{_CERT} ({certificate})" + f" and {_KEY} ({key})" * bool(key)
        wanted = "a certificate and its own unencrypted key, in PEM, are needed"
        reason = wanted if isinstance(error, ssl.SSLError) else error.strerror
        raise BadInput(f"cannot load {named}: {reason}") from None
    return context


def client_context(authority: str | os.PathLike[str] | None = None) -> ssl.SSLContext | bool:
    """For aiohttp, to which True means the system's authorities."""
    if not (authority := authority or os.environ.get(_AUTHORITY)):
        return True
    try:
        return ssl.create_default_context(cafile=authority)
    except OSError as error:
        reason = "it has no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise BadInput(f"cannot load the TLS authority {authority}: {reason}") from None


def explain(error: BaseException, url: str) -> str | None:
    """The cause of a failed request, if TLS may be that."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "").rstrip(".")
        return (
            f"its certificate is not accepted ({reason}). It must be in date, name that host, and "
            f"come from an authority that the system or {_AUTHORITY} trusts"
        )
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed. If it has no certificate, use http://"
    hung_up = isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError)
    if (
        hung_up
        and not isinstance(error, aiohttp.ClientConnectorError)
        and URL(url).scheme == "http"
    ):
        return "it closed the connection. If it has a certificate, use https://"
    return None
