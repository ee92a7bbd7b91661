"""Reading a dump of `sacct -P` as the runs of jobs."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from decimal import Decimal
from itertools import product
from typing import Final

from resledger.schemas.errors import BadInput
from resledger.schemas.times import SECOND
from resledger.streams.bridges.slurm.model import MIB, moment, names, optional

COMMAND: Final = (
    "sacct -a -D -X -P --noconvert -S START -E END "
    "-o JobIDRaw,Account,User,Partition,Start,End,Elapsed,NodeList,AllocTRES"
)

# Any one of each will do.
_REQUIRED: Final = (
    ("JobIDRaw", "JobID"),
    ("Start",),
    ("End",),
    ("NodeList",),
    ("AllocTRES", "AllocCPUS", "NCPUS"),
)
_FREE_TEXT: Final = {"jobname", "comment", "workdir", "submitline", "admincomment", "wckey"}
_HEADER: Final = re.compile(r"(?<![a-z])job[ _]?id(?:raw)?(?![a-z=])", re.I)
_SPREADSHEET: Final = (",", ";", "\t")


@dataclass(frozen=True)
class AccountedRun:
    """A job, or with `sacct -D` one of its lives between requeues and resizes."""

    id: str
    start: int
    end: int | None
    account: str | None
    user: str | None
    partition: str | None
    nodes: Sequence[str]
    allocated: Mapping[str, int]
    elapsed: int | None

    def shares(self) -> Iterator[tuple[str, dict[str, int]]]:
        """An even split, since accounting keeps only totals. The parts add up exactly."""
        count = len(self.nodes)
        for index, node in enumerate(self.nodes):
            parts = {name: n // count + (index < n % count) for name, n in self.allocated.items()}
            yield node, {name: part for name, part in parts.items() if part}


def read_runs(
    text: str, columns: Sequence[str] | None, delimiter: str | None, zone: tzinfo | None
) -> tuple[list[AccountedRun], int]:
    """The runs, and how many jobs never ran. Step rows are passed over."""
    runs, never_ran, step = [], 0, None
    for number, row in _rows(text, columns, delimiter):
        id_ = row.get("jobidraw") or row.get("jobid", "")
        if "." in id_:
            step = id_
            continue
        try:
            run = _run(id_, row, zone)
        except BadInput as error:
            raise BadInput(f"line {number}: {error}") from None
        runs += [run] if run else []
        never_ran += run is None
    if step and not runs and not never_ran:
        raise BadInput(f"every row is a step, such as {step}: were the ids saved as decimals?")
    return runs, never_ran


def _rows(
    text: str, columns: Sequence[str] | None, delimiter: str | None
) -> Iterator[tuple[int, dict[str, str]]]:
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if re.search(r"\w", line)]
    # A title, or the command itself, may stand above the header.
    above = next((n for n, (_, line) in enumerate(lines[:20]) if _is_header(line)), None)
    if columns is None and above is None:
        raise BadInput(
            f"there is no header with JobID: name the columns with --columns, or run {COMMAND}"
        )
    if not lines:
        return
    header = lines[above or 0][1]
    delimiter = delimiter or _delimiter(header, None if above is not None else len(columns or ()))
    given = columns or _split(header, delimiter)
    known = [re.sub(r"[\s_]|%.*", "", name.lower()) for name in given]
    for choices in _REQUIRED:
        if not any(name.lower() in known for name in choices):
            raise BadInput(f"the column {choices[0]} is missing. This gives it: {COMMAND}")
    rows = [
        (n, _split(line, delimiter))
        for n, line in lines[0 if above is None else above + 1 :]
        if line != header or above is None
    ]
    # With --columns, only the first ones need be named.
    widths = [len(fields) for _, fields in rows]
    width = max(len(known), max(set(widths), key=widths.count, default=0) if above is None else 0)
    free = [place for place, name in enumerate(known) if name in _FREE_TEXT]
    pending: list[str] = []
    for index, (number, fields) in enumerate(rows):
        if pending:  # A line break in a job's name.
            fields = [*pending[:-1], f"{pending[-1]} {fields[0]}", *fields[1:]]
        following = rows[index + 1][1] if index + 1 < len(rows) else None
        broken = free and free[0] < len(fields) < width and following and len(following) < width
        pending = fields if broken else []
        if pending:
            continue
        surplus = len(fields) - width
        if surplus > 0 and len(free) == 1:  # The delimiter in a job's name.
            del fields[free[0] : free[0] + surplus]
        elif surplus:
            raise BadInput(
                f"line {number} has {len(fields)} fields and not {width}. Is it cut short, or is "
                f"{delimiter!r} in a value? This has no free text: {COMMAND}"
            )
        yield number, dict(zip(known, map(str.strip, fields), strict=False))


def _is_header(line: str) -> bool:
    return bool(_HEADER.search(line)) and "sacct " not in line


def _delimiter(line: str, columns: int | None) -> str:
    """In a header, whatever stands between names. Otherwise the first that gives enough fields."""
    if columns is None:
        between = re.findall(r"[^\w%\"'/]+", line.strip())
        marks = [mark for one in between if (mark := one.strip(" "))]
        if between and not marks:
            raise BadInput(
                f"the columns are lined up with spaces, which cuts values short. Run {COMMAND}"
            )
        return max(set(marks), key=marks.count, default="|")
    unusual = re.findall(r"[^\w -~]", line)
    for candidate in "|", *unusual[:1], ";", ",":
        if line.count(candidate) >= columns - 1:
            return str(candidate)
    raise BadInput(f"no delimiter splits the first line into {columns} columns: give --delimiter")


def _split(line: str, delimiter: str) -> list[str]:
    # sacct never quotes, and a spreadsheet that saved the dump again does.
    if len(delimiter) == 1 and (
        line.startswith('"') or (delimiter in _SPREADSHEET and '"' in line)
    ):
        return next(csv.reader([line], delimiter=delimiter))
    return line.split(delimiter)


def _run(id_: str, row: Mapping[str, str], zone: tzinfo | None) -> AccountedRun | None:
    if not re.match(r"\d", id_):
        raise BadInput(f"{id_!r:.40} is not a job's id: are the columns in this order?")
    nodes, elapsed = names(row["nodelist"]), _duration(row.get("elapsed", ""))
    start, end = _span(row["start"], row["end"], elapsed, zone)
    if not nodes or start is None or start == end:
        return None
    account, user, partition = (optional(row.get(n)) for n in ("account", "user", "partition"))
    return AccountedRun(id_, start, end, account, user, partition, nodes, _allocated(row), elapsed)


def _span(
    start: str, end: str, elapsed: int | None, zone: tzinfo | None
) -> tuple[int | None, int | None]:
    """When the clocks go back an hour repeats, and only the elapsed time says which was meant."""
    starts, ends = ([moment(text, zone, fold) for fold in (0, 1)] for text in (start, end))
    spans = [(a, b) for a, b in product(starts, ends) if a is not None and b is not None]
    if not spans:
        return starts[0], None
    if not (spans := [(a, b) for a, b in spans if a <= b]):
        raise BadInput(f"the job ends at {end}, before its start at {start}")
    return min(spans, key=lambda span: abs(span[1] - span[0] - (elapsed or 0)))


def _duration(text: str) -> int | None:
    found = re.fullmatch(r"(?:(\d{1,6})-)?(\d\d):(\d\d):(\d\d)", text)
    if found is None:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return (((days * 24 + hours) * 60 + minutes) * 60 + seconds) * SECOND


def _allocated(row: Mapping[str, str]) -> dict[str, int]:
    tres = dict(
        part.strip().partition("=")[::2] for part in row.get("alloctres", "").lower().split(",")
    )
    typed = [count for name, count in tres.items() if name.startswith("gres/gpu:")]
    gpus = [tres["gres/gpu"]] if "gres/gpu" in tres else typed
    cpus = tres.get("cpu") or row.get("alloccpus") or row.get("ncpus") or ""
    memory = re.fullmatch(r"(\d{1,20}(?:\.\d{1,9})?)([kmgtp]?)", tres.get("mem", "0"))
    if not all(count.isdecimal() and len(count) < 10 for count in (cpus, *gpus)) or not memory:
        said = row.get("alloctres") or cpus
        raise BadInput(f"{said!r:.80} is not an exact allocation. This gives one: {COMMAND}")
    mib = Decimal(memory[1]) * Decimal(1024) ** ("kmgtp".index(memory[2] or "m") - 1)
    return {"cpu": int(cpus), "mem": round(mib) * MIB, "gpu": sum(map(int, gpus))}
