"""Settings of the Python process."""

import gc


def tune_gc() -> None:
    """The state is millions of objects with no cycles, which the collector would walk in vain."""
    gc.set_threshold(100_000, 50, 100)
