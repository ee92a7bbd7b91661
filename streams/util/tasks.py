"""Running several tasks as one."""

import asyncio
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
