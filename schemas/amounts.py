"""Amounts as people read them."""

import humanize


def amount(resource: str, value: int, sign: bool = False) -> str:
    plus = "+" if sign and value > 0 else ""
    if resource != "mem" or value == 0:
        return f"{plus}{value}"
    return plus + humanize.naturalsize(value, binary=True).replace(" Bytes", " B")
