"""What the stream workers' checkpoints spare a replay. Its rows are the same without them."""

from collections.abc import Mapping

from resledger.projections.shard.shard import Shard
from resledger.schemas.position import TOPOLOGY
from resledger.streams.checkpoints import codec
from resledger.streams.checkpoints.codec import Manifest
from resledger.streams.replay.reader import LogSource


async def newest_manifests(source: LogSource) -> dict[int, Manifest]:
    """Each has the index of its partition."""
    _, usable = await _survey(source)
    found = {
        partition: indexed[0]
        for partition, manifests in usable.items()
        if (indexed := [one for one in manifests if not one.is_milestone])
    }
    return await _of_this_log(source, found)


async def restore_shards(
    source: LogSource, at: int | None, stops: Mapping[int, int]
) -> dict[int, Shard]:
    """Each shard at its latest checkpoint or milestone that is past neither its stop nor `at`."""
    records, usable = await _survey(source)
    left = {
        partition: [
            one
            for one in manifests
            if (one.offset <= stops[partition] if stops else at is None or one.latest_at <= at)
        ]
        for partition, manifests in usable.items()
    }
    shards: dict[int, Shard] = {}
    while best := {p: some.pop(0) for p, some in left.items() if some and p not in shards}:
        best = await _of_this_log(source, best)
        stored = {
            partition: (codec.chunk_keys(partition, one), one.stored_until)
            for partition, one in best.items()
            if one.stored_until is not None
        }
        fetched = await source.outputs.look_up("milestones", stored) if stored else {}
        for partition, one in best.items():
            chunks = fetched if one.is_milestone else records
            if shard := codec.unpack(partition, one, chunks):
                shards[partition] = shard
    return shards


async def _survey(source: LogSource) -> tuple[dict[bytes, bytes], dict[int, list[Manifest]]]:
    partitions = [partition for partition in source.share if partition != TOPOLOGY]
    records = await source.outputs.read_output("checkpoints", partitions)
    return records, {
        partition: [
            one
            for one in codec.manifests(partition, records)
            if one.partitions == source.partitions and one.offset <= source.ends[partition]
        ]
        for partition in partitions
    }


async def _of_this_log(source: LogSource, found: dict[int, Manifest]) -> dict[int, Manifest]:
    marks = {partition: one.last for partition, one in found.items()}
    foreign = await codec.foreign(source.log, marks, source.ends)
    return {partition: one for partition, one in found.items() if partition not in foreign}
