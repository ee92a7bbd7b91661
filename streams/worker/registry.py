"""Marking a log as one that uses a Schema Registry."""

from resledger.schemas import avro
from resledger.streams.history.folder import discard_history
from resledger.streams.log import schema_registry
from resledger.streams.log.protocol import DERIVED, Message, Storage


async def use_registry(storage: Storage) -> None:
    """The mark holds for earlier records too, so whatever was derived without them must go."""
    log, outputs = storage
    if await schema_registry.is_marked(log):
        return
    rejected = {
        key: avro.unpack(value)[1] for key, value in (await outputs.read_output("rejected")).items()
    }
    undone: list[Message] = [
        (one["log_partition"], key, None)
        for key, one in rejected.items()
        if one["reason"] == "unknown-schema" and schema_registry.NOT_IN_USE in one["detail"]
    ]
    if undone:
        await outputs.discard(DERIVED)
        discard_history(log.address)
        await outputs.emit("rejected", undone)
    await log.append([schema_registry.MARK])
