"""Secrets come from the environment or a file, never from a command line that `ps` would show."""

import os
from pathlib import Path

from resledger.schemas.errors import BadInput


def read_secret(variable: str) -> str | None:
    """The variable's value, or the contents of the file that VARIABLE_FILE names."""
    path = os.environ.get(f"{variable}_FILE")
    if not path:
        return os.environ.get(variable) or None
    try:
        secret = Path(path).read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise BadInput(f"cannot read the file in {variable}_FILE: {reason}") from None
    if not secret:
        raise BadInput(f"the file in {variable}_FILE is empty")
    return secret


def api_token() -> str | None:
    token = read_secret("RESLEDGER_TOKEN")
    if token and not (token.isascii() and token.isprintable()):
        raise BadInput("RESLEDGER_TOKEN must be printable ASCII")
    return token
