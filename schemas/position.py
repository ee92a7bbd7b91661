"""How far into a log something reaches."""

import re
from collections.abc import Mapping
from typing import Final, Self

from resledger.schemas.errors import BadInput

TOPOLOGY: Final = -1  # The topology topic, numbered as if it were a partition of the log.

_PART: Final = re.compile(r"(topology|[0-9]{1,9}):([0-9]{1,19})")


class Position(dict[int, int]):
    """For each partition, the first offset that is not covered. As text: `0:12,3:7,topology:2`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        position = cls()
        for part in filter(None, text.split(",")):
            match = _PART.fullmatch(part)
            if not match:
                raise BadInput(f"{part!r:.60} is not part of a position such as 0:12,topology:2")
            position.advance({TOPOLOGY if match[1] == "topology" else int(match[1]): int(match[2])})
        return position

    def advance(self, other: Mapping[int, int]) -> None:
        for partition, offset in other.items():
            self[partition] = max(offset, self.get(partition, 0))

    def __str__(self) -> str:
        parts = [f"{partition}:{self[partition]}" for partition in sorted(self.keys() - {TOPOLOGY})]
        return ",".join([*parts, f"topology:{self[TOPOLOGY]}"] if TOPOLOGY in self else parts)
