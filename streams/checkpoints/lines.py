"""Saved state as JSON lines under Zstandard."""

from collections.abc import Iterator
from io import BytesIO
from itertools import islice
from typing import Final

import msgspec
from cramjam import zstd

_LINES_AT_A_TIME: Final = 64
_encode: Final = msgspec.json.Encoder().encode_lines


def compress_lines(values: Iterator[object]) -> bytes:
    """A few at a time. The whole text would be large, and malloc would not give its memory back."""
    compressor = zstd.Compressor(1)
    while text := _encode(islice(values, _LINES_AT_A_TIME)):
        compressor.compress(text)
    return bytes(compressor.finish())


def read_lines(compressed: bytes) -> Iterator[bytes]:
    return BytesIO(zstd.decompress(compressed))
