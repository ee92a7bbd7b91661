"""Which partition of a log holds a worker's events."""

from functools import lru_cache


def partition_of(worker: str, partitions: int) -> int:
    """Where Java's default partitioner puts this key."""
    return 0 if partitions == 1 else _hash(worker) % partitions


@lru_cache(maxsize=1 << 17)
def _hash(worker: str) -> int:
    from aiokafka.partitioner import murmur2

    key = worker.encode(errors="surrogatepass")  # A name that is asked for need not be UTF-8.
    return int(murmur2(key) & 0x7FFFFFFF)
