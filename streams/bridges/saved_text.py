"""The text of a file that a scheduler's own command printed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import click

from resledger.schemas.errors import BadInput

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
