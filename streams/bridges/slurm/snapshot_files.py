"""A snapshot from saved files, each either `scontrol` text or JSON."""

import logging
from collections import defaultdict
from datetime import tzinfo
from pathlib import Path

from resledger.schemas import hosts
from resledger.schemas.errors import BadInput
from resledger.streams.bridges.saved_text import reading
from resledger.streams.bridges.slurm import json_reader, scontrol
from resledger.streams.bridges.slurm.model import Snapshot

logger = logging.getLogger(__name__)


def read_snapshot(nodes_file: Path, jobs_file: Path, zone: tzinfo | None) -> Snapshot:
    with reading(nodes_file) as text:
        read = json_reader.read_nodes if json_reader.is_json(text) else scontrol.read_nodes
        snapshot = read(text)
    with reading(jobs_file) as text:
        if json_reader.is_json(text):
            json_reader.read_jobs(text, snapshot)
        else:
            scontrol.read_jobs(text, zone, snapshot)
        if not any(job.holding for job in snapshot.jobs.values()):
            _check_without_jobs(snapshot)
    by_doubt = defaultdict(list)
    for node, doubt in snapshot.doubts.items():
        by_doubt[doubt].append(node)
    for doubt, some in by_doubt.items():
        logger.warning("Not judged: %s, because %s.", hosts.collect(some), doubt)
    return snapshot


def _check_without_jobs(snapshot: Snapshot) -> None:
    """A leak on most of a cluster is far less likely than a list that hides its jobs."""
    for job, why in snapshot.unreadable.items():
        if why != scontrol.AMBIGUOUS:
            raise BadInput(f"job {job} is unreadable: {why}")
    busy = [name for name, node in snapshot.nodes.items() if node.allocated["cpu"]]
    if busy and not snapshot.jobs and not snapshot.unreadable:
        said = f"there are no jobs, yet CPUs are allocated on {hosts.collect(busy):.200}"
        advice = (
            "PrivateData hides others' jobs: save the snapshot as root, SlurmUser or an operator"
        )
        if len(busy) > max(1, len(snapshot.nodes) // 2):
            raise BadInput(f"{said}. {advice}")
        logger.warning("Here %s. That is a leak, unless %s.", said, advice)
