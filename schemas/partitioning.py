"""Which partition of a log holds a worker's events."""

from functools import lru_cache


def partition_of(worker: str, partitions: int) -> int:
    """Where Java's default partitioner puts this key."""
    return 0 if partitions == 1 else _hash(worker) % partitions


@lru_cache(maxsize=1 << 17)
def _hash(worker: str) -> int:
    from aiokafka.partitioner import murmur2

    return int(murmur2(worker.encode()) & 0x7FFFFFFF)
