"""Signals, and the progress bar."""

import asyncio
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from resledger.streams.replay.reader import Progress


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """A bar that shows on a terminal once the work has taken a second, and is gone after it."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}% {bar} {remaining} left"
    with tqdm(desc=label, total=1.0, delay=1, leave=False, bar_format=layout) as bar:

        def show(done: float) -> None:
            bar.update(done - bar.n)

        yield show


def stop_on_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def exit_on_sigterm() -> None:
    """Unwind as for Ctrl-C, so that the processes that this one started are stopped too."""
    # A shell has its background jobs ignore SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
