"""Where a stream worker keeps its checkpoints."""

from collections.abc import Mapping
from typing import Protocol

from resledger.streams.log.protocol import OutputStore


class CheckpointStore(Protocol):
    async def get(self, partition: int) -> dict[bytes, bytes]: ...

    def release(self, partition: int) -> None:
        """The partition is restored, so its records need not stay in memory."""

    async def put(self, partition: int, records: Mapping[bytes, bytes | None]) -> None: ...


class OutputCheckpointStore:
    def __init__(self, outputs: OutputStore) -> None:
        self._outputs = outputs

    async def get(self, partition: int) -> dict[bytes, bytes]:
        return await self._outputs.read_output("checkpoints", [partition])

    def release(self, partition: int) -> None: ...

    async def put(self, partition: int, records: Mapping[bytes, bytes | None]) -> None:
        await self._outputs.emit(
            "checkpoints", [(partition, *record) for record in records.items()]
        )
