"""The settings of a namespace's topics: which keep its data safe, and which only tune it."""

from collections.abc import Mapping
from typing import Final

REPLICAS: Final = 3
IN_SYNC: Final = "min.insync.replicas"
MAX_OUTPUT_BYTES: Final = 16 << 20  # A rejection holds the whole record, and more.
LOG: Final = ("events", "topology")

_CLEAN_ELECTION: Final = "unclean.leader.election.enable"
_KEEP_EVERYTHING: Final = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "message.timestamp.type": "LogAppendTime",
    _CLEAN_ELECTION: "false",
}
_KEEP_LATEST: Final = {"cleanup.policy": "compact"}
# A Kafka may fix these itself, or have no such notion: Redpanda always writes to a majority.
_MAY_BE_ABSENT: Final = (_CLEAN_ELECTION, IN_SYNC, "retention.bytes")

# What each topic must have. The first sets the partition count for all but the topology.
REQUIRED: Final[Mapping[str, Mapping[str, str]]] = {
    "events": _KEEP_EVERYTHING,
    "topology": _KEEP_EVERYTHING,
    "control": {},
    "checkpoints": _KEEP_LATEST,
    "milestones": _KEEP_LATEST,
    "pools": _KEEP_LATEST,
    "drift": _KEEP_LATEST,
    "rejected": _KEEP_LATEST,
}
# A worker reads every checkpoint that compaction has not yet removed, so make that prompt.
_TUNING: Final[Mapping[str, Mapping[str, str]]] = {
    "checkpoints": {
        "segment.bytes": str(50 << 20),  # The least that Confluent Cloud allows.
        "segment.ms": "600000",
        "min.cleanable.dirty.ratio": "0.1",
    },
    "milestones": {"segment.bytes": str(128 << 20)},
    "pools": {"segment.ms": "3600000", "max.message.bytes": str(MAX_OUTPUT_BYTES)},
    "rejected": {"max.message.bytes": str(MAX_OUTPUT_BYTES)},
}


def wanted(name: str, replicas: int) -> dict[str, str]:
    return {**REQUIRED[name], **_TUNING.get(name, {}), IN_SYNC: str(min(2, replicas))}


def dispensable(name: str, asked: Mapping[str, str], refusal: str) -> list[str]:
    """What to leave out after a broker refused `asked`: what it named, or else the least needed."""
    tuning = [setting for setting in _TUNING.get(name, {}) if setting in asked]
    named = [one for one in (*tuning, *_MAY_BE_ABSENT) if one in asked and one in refusal]
    return named or tuning or [_CLEAN_ELECTION] * (_CLEAN_ELECTION in asked)


def faults(name: str, found: Mapping[str, str | None], replicas: int) -> list[str]:
    """How a topic's settings could lose data, if it is meant to have this many replicas."""
    problems = []
    for setting, needed in REQUIRED[name].items():
        value = found.get(setting)
        if value is None and setting not in _MAY_BE_ABSENT:
            problems.append(f"does not show {setting} and needs {setting}={needed}")
        elif value is not None and value.lower() != needed.lower():
            problems.append(f"has {setting}={value} and needs {setting}={needed}")
    if name in LOG and replicas > 1 and found.get(IN_SYNC) == "1":
        problems.append(f"has {IN_SYNC}=1 and needs {IN_SYNC}=2")
    return problems
