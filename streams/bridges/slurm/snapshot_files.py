"""A snapshot from saved files, each either `scontrol` text or JSON."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import tzinfo
from pathlib import Path

from resledger.schemas.errors import BadInput
from resledger.streams.bridges.slurm import json_reader, scontrol
from resledger.streams.bridges.slurm.model import Snapshot

logger = logging.getLogger(__name__)


@contextmanager
def reading(path: Path) -> Iterator[str]:
    """A file's text. Whatever is then found wrong with it is put down to the file."""
    try:
        # Job names are whatever bytes users typed, and none of them is kept.
        text = path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    try:
        if "\0" in text[:100]:
            raise BadInput("this is UTF-16 or not text at all: save it as UTF-8")
        yield text
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def read_snapshot(nodes_file: Path, jobs_file: Path, zone: tzinfo | None) -> Snapshot:
    with reading(nodes_file) as text:
        nodes = json_reader.read_nodes(text) if _is_json(text) else scontrol.read_nodes(text)
    with reading(jobs_file) as text:
        if _is_json(text):
            snapshot = Snapshot(nodes, json_reader.read_jobs(text, nodes))
        else:
            snapshot = Snapshot(nodes, *scontrol.read_jobs(text, zone))
        busy = [node for node in nodes.values() if node.allocated["cpu"] and node.status == "OK"]
        if busy and not snapshot.jobs and not snapshot.unreadable:
            raise BadInput(
                f"there are no jobs, yet {busy[0].name} has CPUs allocated. PrivateData hides "
                "others' jobs: save the snapshot as root, SlurmUser or an operator"
            )
    if snapshot.unreadable:
        logger.warning(
            "The text of job %s can be read in two ways, so %s go unchecked: use JSON.",
            *(", ".join(sorted(some)) for some in (snapshot.unreadable, snapshot.unsettled)),
        )
    return snapshot


def _is_json(text: str) -> bool:
    return text.lstrip()[:1] in ("{", "[")
