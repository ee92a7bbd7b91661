"""The records of the output topics. Keys are stable, so a repeat after a restart is harmless."""

from datetime import datetime
from decimal import Decimal
from itertools import islice
from typing import Final

import msgspec
from msgspec.structs import asdict

from resledger.projections.drift.detector import EpisodeKey
from resledger.projections.shard.shard import Shard
from resledger.projections.tables.catalog import DRIFT, pool_row
from resledger.schemas import avro
from resledger.schemas.amount_fields import is_whole, saturate
from resledger.schemas.rows import Episode, Rejected
from resledger.schemas.times import micros
from resledger.streams.log.protocol import Message

# However many resources a worker's jobs name between them, its row must fit in a record.
_RESOURCES_PER_RECORD: Final = 1024
_KEPT_OF_A_REJECTION: Final = 4 << 20


def pool_message(shard: Shard, name: str) -> Message:
    pool = shard.pools.get(name)
    if pool is None or not pool.worker.listed:
        return shard.partition, name.encode(), None
    fields = asdict(pool_row(name, pool))
    for figure in "in_use", "reserved":
        amounts = islice(fields[figure].items(), _RESOURCES_PER_RECORD)
        fields[figure] = {resource: saturate(amount) for resource, amount in amounts}
    whole = is_whole({figure: fields[figure] for figure in ("in_use", "reserved", "capacity")})
    value = avro.pack_oldest("pool", {**fields, "offset": shard.offset}, whole)
    return shard.partition, name.encode(), value


def episode_message(partition: int, episode: Episode | EpisodeKey) -> Message:
    """A key alone deletes an episode that was withdrawn."""
    if not isinstance(episode, Episode):
        return partition, msgspec.json.encode(episode), None
    fields = msgspec.to_builtins(episode, builtin_types=[datetime, Decimal])
    for step in fields["steps"]:
        step["amount"] = saturate(step["amount"])
    value = avro.pack("episode", {**fields, "peak": saturate(episode.peak)})
    return partition, msgspec.json.encode(DRIFT.key_of(episode)), value


def rejection_message(rejected: Rejected) -> Message:
    stream = rejected.log_partition
    if stream is None:  # Lines of input are numbered from 1 in every run.
        stream = micros(rejected.received_at)
    key = f"{rejected.source}/{stream}/{rejected.offset}".encode()
    fields = asdict(rejected)
    for part in "key", "value":
        fields[part] = fields[part] and fields[part][:_KEPT_OF_A_REJECTION]
    return rejected.log_partition or 0, key, avro.pack("rejected", fields)
