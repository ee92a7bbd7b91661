"""How a process runs its work."""

import asyncio
import gc
from collections.abc import Awaitable


async def race(*duties: Awaitable[object]) -> None:
    """Run these until one returns or fails, and then cancel the others."""
    tasks = [asyncio.ensure_future(duty) for duty in duties]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


def tune_gc() -> None:
    """The state is millions of objects with no cycles, which the collector would walk in vain."""
    gc.set_threshold(100_000, 50, 100)
