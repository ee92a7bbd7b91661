"""The loop in which a stream worker looks for what has opened or gone."""

import asyncio
import time
from typing import Final

from resledger.projections.tables.findings import check_workers, clock_of, time_of
from resledger.streams.worker.owned_shards import OwnedShards

_LOOK_SECONDS: Final = 1
_REST: Final = 30  # Times the CPU time of the last look.
_WORKERS_AT_A_TIME: Final = 100


def cluster_time(owned: OwnedShards) -> int:
    clocks = [clock_of(held.shard, owned.topology) for held in owned.served]
    return max([time_of(clocks), owned.gathered_time, *(one.notices.now for one in owned.served)])


async def keep_looking(owned: OwnedShards) -> None:
    while True:
        spent, now = 0.0, cluster_time(owned)
        for held in owned.served:
            # Bounded, since a busy fold changes workers faster than they are checked.
            for left in reversed(range(len(held.shard.pools) // _WORKERS_AT_A_TIME + 1)):
                await asyncio.sleep(0)
                began = time.thread_time()
                is_last = check_workers(held.shard, owned.topology, _WORKERS_AT_A_TIME) or not left
                if is_last and owned.owns(held.shard.partition):
                    held.notices.look(owned.topology, now)
                spent += time.thread_time() - began
                if is_last:
                    break
        await asyncio.sleep(max(_LOOK_SECONDS, _REST * spent))
