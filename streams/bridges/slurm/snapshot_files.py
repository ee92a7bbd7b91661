"""A snapshot from saved files, each either `scontrol` text or JSON."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import tzinfo
from pathlib import Path
from typing import Final

import click

from resledger.schemas import hosts
from resledger.schemas.errors import BadInput
from resledger.streams.bridges.slurm import json_reader, scontrol
from resledger.streams.bridges.slurm.model import Snapshot

logger = logging.getLogger(__name__)

_OTHER_FORMATS: Final = {
    "a PBS or Torque accounting log": r"^\d\d/\d\d/\d{4} \d\d:\d\d:\d\d;[A-Za-z];",
    "the output of PBS's qstat": r"^Job Id: \d|^Job id .* Time Use S Queue|\"pbs_version\"",
    "the output of PBS's pbsnodes": r"^ +ntype = ",
    "an LSF accounting file": r'^"JOB_\w+" "\d',
    "the output of LSF's bjobs or bacct": r"^JOBID +USER +STAT +QUEUE|^Job <\d+>",
    "Grid Engine's accounting": r"^qname +\S+\nhostname |^([^:\n|]*:){5}\d+:([^:\n|]*:){2}\d{9}",
    "HTCondor's history": r"^(?:ClusterId|GlobalJobId) = ",
    "Slurm's job completion log": r"^JobId=\d+ UserId=\S+ GroupId=\S+ Name=",
}


@contextmanager
def reading(path: Path) -> Iterator[str]:
    """A file's text. Whatever is then found wrong with it is put down to the file."""
    try:
        # Job names are whatever bytes users typed, and none of them is kept.
        text = click.unstyle(path.read_text("utf-8-sig", "replace"))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text[:100]:
        raise BadInput(f"{path}: this is UTF-16 or not text at all: save it as UTF-8")
    try:
        yield text
    except BadInput as error:
        for name, mark in _OTHER_FORMATS.items():
            if re.search(mark, text[:10_000], re.M | re.I):
                raise BadInput(f"{path} looks like {name}, which resledger does not read") from None
        raise BadInput(f"{path}: {error}") from None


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
