"""The HTTP table API and its client."""

from resledger.api.client import Client

__all__ = ["Client"]
