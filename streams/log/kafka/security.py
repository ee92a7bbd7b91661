"""TLS and SASL for every Kafka client that we open, from the RESLEDGER_KAFKA_* variables."""

import os
import re
import ssl
from contextlib import suppress
from functools import cache
from typing import Any, Final

from aiokafka.abc import AbstractTokenProvider

from resledger.schemas.errors import BadInput
from resledger.streams.util.secrets import read_secret

_MECHANISMS: Final = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")


def setting(name: str) -> str | None:
    return os.environ.get(f"RESLEDGER_KAFKA_{name}") or None


def security() -> dict[str, Any]:
    """aiokafka's options."""
    sasl = _sasl()
    files = setting("CA_FILE"), setting("CERT_FILE"), setting("KEY_FILE")
    # On with any other setting, so that a secret is never sent in the clear by oversight.
    tls = (setting("TLS") or ("on" if sasl or any(files) else "off")).lower()
    if tls not in ("on", "off"):
        raise BadInput("RESLEDGER_KAFKA_TLS must be on or off")
    return {
        "security_protocol": "SASL_" * bool(sasl) + ("SSL" if tls == "on" else "PLAINTEXT"),
        "ssl_context": _tls_context(*files) if tls == "on" else None,
        **sasl,
    }


def _sasl() -> dict[str, Any]:
    username, password = setting("USERNAME"), read_secret("RESLEDGER_KAFKA_PASSWORD")
    has_token = bool(setting("TOKEN") or setting("TOKEN_FILE"))
    mechanism = (setting("MECHANISM") or ("OAUTHBEARER" if has_token else "SCRAM-SHA-512")).upper()
    if mechanism not in _MECHANISMS:
        raise BadInput(f"RESLEDGER_KAFKA_MECHANISM must be one of {', '.join(_MECHANISMS)}")
    if mechanism == "OAUTHBEARER":
        if not has_token or username or password:
            raise BadInput(
                "OAUTHBEARER needs RESLEDGER_KAFKA_TOKEN or RESLEDGER_KAFKA_TOKEN_FILE, "
                "and no user name or password"
            )
        return {"sasl_mechanism": mechanism, "sasl_oauth_token_provider": _BearerToken()}
    if not (username or password or setting("MECHANISM")):
        return {}
    if not (username and password):
        raise BadInput("SASL needs both RESLEDGER_KAFKA_USERNAME and RESLEDGER_KAFKA_PASSWORD")
    return {
        "sasl_mechanism": mechanism,
        "sasl_plain_username": username,
        "sasl_plain_password": password,
    }


class _BearerToken(AbstractTokenProvider):  # type: ignore[misc]
    """Read again for each connection, so that another program can renew it in its file."""

    def __init__(self) -> None:
        self._token = read_secret("RESLEDGER_KAFKA_TOKEN")
        text = setting("OAUTH_EXTENSIONS") or ""
        pairs = [pair.strip() for pair in text.split(",") if pair.strip()]
        if not all(re.fullmatch(r"[A-Za-z]+=[ -~]+", pair) for pair in pairs):
            raise BadInput("RESLEDGER_KAFKA_OAUTH_EXTENSIONS must be NAME=VALUE,NAME=VALUE")
        self._extensions = dict(pair.split("=", 1) for pair in pairs)

    async def token(self) -> str | None:
        with suppress(BadInput):  # The file is being replaced.
            self._token = read_secret("RESLEDGER_KAFKA_TOKEN")
        return self._token

    def extensions(self) -> dict[str, str]:
        return self._extensions


@cache
def _tls_context(authority: str | None, certificate: str | None, key: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        named = ", ".join(filter(None, (authority, certificate, key)))
        raise BadInput(f"cannot load Kafka's TLS files ({named}): {error.strerror}") from None
    return context
