"""The rows of a dump of `sacct`, however it is laid out."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations_with_replacement, islice
from typing import Final

from resledger.schemas.errors import BadInput

_COLUMNS: Final = (
    "JobIDRaw,JobID,Account,User,Partition,QOS,State,Start,End,Elapsed,NodeList,AllocTRES"
)
OPTIONS: Final = ("-a", "-D", "-X", "-P", "--noconvert", "-o", _COLUMNS)
COMMAND: Final = f"sacct {' '.join(OPTIONS)} -S START -E END"

# Any one of each will do.
_REQUIRED: Final = (
    ("JobIDRaw", "JobID"),
    ("Start",),
    ("End",),
    ("NodeList",),
    ("AllocTRES", "AllocCPUS", "NCPUS"),
)
_USED: Final = {
    *(name.lower() for choices in _REQUIRED for name in choices),
    *(
        "account",
        "user",
        "partition",
        "qos",
        "state",
        "elapsed",
        "elapsedraw",
        "suspended",
        "reqmem",
    ),
}
_FREE_TEXT: Final = {
    *("jobname", "comment", "admincomment", "systemcomment", "workdir", "submitline", "wckey"),
    *("constraints", "licenses", "extra", "container", "stdin", "stdout", "stderr"),
}
_HEADER: Final = re.compile(r"(?<![a-z])job[ _]?id(?:raw)?(?![a-z=])", re.I)
_RULE: Final = re.compile(r" *-+(?: +-+)+\s*")
_SPREADSHEET: Final = (",", ";", "\t")
_MOST_READINGS: Final = 1000

Row = dict[str, str]
_Lines = list[tuple[int, str]]


def rows(
    text: str,
    columns: Sequence[str] | None,
    delimiter: str | None,
    is_sound: Callable[[Row], bool] = bool,
) -> Iterator[tuple[int, Row]]:
    """Each with its line's number. `is_sound` chooses between the ways to read a line."""
    every = text.split("\n")
    lines = [(n, line) for n, line in enumerate(every, 1) if re.search(r"\w", line)]
    # A title, or the command itself, may stand above the header.
    above = next((n for n, (_, line) in enumerate(lines[:20]) if _is_header(line)), None)
    if columns is None and above is None:
        raise BadInput(
            f"there is no header with JobID: name the columns with --columns, or run {COMMAND}"
        )
    if not lines:
        return iter(())
    number, header = lines[above or 0]
    if above is not None:
        # So may rows, as in a dump that has been sorted.
        marks = re.sub(r"[\w\s]", "", header)
        early = [one for one in lines[:above] if marks and _is_row(one[1], marks[0], header)]
        lines = early + [one for one in lines[above:] if one[1] != header]
        if number < len(every) and _RULE.fullmatch(every[number]):
            return _fixed_width(header, every[number], lines)
    delimiter = delimiter or _delimiter(header, None if above is not None else len(columns or ()))
    known = _known(columns or _split(header, delimiter))
    return _delimited(lines, known, delimiter, above is None, is_sound)


def _known(given: Sequence[str]) -> list[str]:
    known = [re.sub(r"[\s_]|%.*", "", name.lower()) for name in given]
    for choices in _REQUIRED:
        if not any(name.lower() in known for name in choices):
            raise BadInput(f"the column {choices[0]} is missing. This gives it: {COMMAND}")
    return known


def _fixed_width(header: str, rule: str, lines: _Lines) -> Iterator[tuple[int, Row]]:
    """sacct pads by bytes, and ends a value that it has cut with a plus."""
    spans = [found.span() for found in re.finditer(r"-+", rule)]
    given = [header[first:last].strip() for first, last in spans]
    known = _known(given)
    for number, line in lines:
        cells = line.encode()
        if any(cells[last : last + 1].strip() for _, last in spans):
            raise BadInput(f"line {number} is not lined up with the header. Run {COMMAND}")
        values = [cells[first:last].decode(errors="replace").strip() for first, last in spans]
        row = dict(zip(known, values))
        is_step = "." in (row.get("jobidraw") or row.get("jobid", ""))
        for name, spelt, value, (first, last) in zip(known, given, values, spans):
            is_cut = value.endswith("+") and len(value.encode()) == last - first
            if is_cut and name in _USED - {"state"} and not is_step:
                raise BadInput(f"line {number}: sacct cut its {spelt} to {value!r}. Run {COMMAND}")
        yield number, row


def _delimited(
    lines: _Lines, known: list[str], delimiter: str, headless: bool, is_sound: Callable[[Row], bool]
) -> Iterator[tuple[int, Row]]:
    split = [(n, _split(line, delimiter)) for n, line in lines]
    # With --columns, only the first ones need be named.
    widths = [len(fields) for _, fields in split] if headless else []
    width = max(len(known), max(set(widths), key=widths.count, default=0))
    free = [place for place, name in enumerate(known) if name in _FREE_TEXT]
    pending: list[str] = []
    for index, (number, fields) in enumerate(split):
        if pending:  # A line break in a job's name.
            fields = [*pending[:-1], f"{pending[-1]} {fields[0]}", *fields[1:]]
        following = split[index + 1][1] if index + 1 < len(split) else None
        broken = free and free[0] < len(fields) < width and following and len(following) < width
        pending = fields if broken else []
        if pending:
            continue
        readings = [dict(zip(known, map(str.strip, fields)))]
        if len(fields) != width:
            readings = _readings(fields, known, free, len(fields) - width, is_sound)
        if len(readings) != 1:
            raise BadInput(
                f"line {number} has {len(fields)} fields and not {width}. Is it cut short, or is "
                f"{delimiter!r} in a value? This has no free text: {COMMAND}"
            )
        yield number, readings[0]


def _readings(
    fields: list[str],
    known: list[str],
    free: list[int],
    surplus: int,
    is_sound: Callable[[Row], bool],
) -> list[Row]:
    """Each sound way to put the surplus delimiters down to the columns of free text."""
    ways = list(islice(combinations_with_replacement(free, max(surplus, 0)), _MOST_READINGS + 1))
    distinct = {}
    for way in ways if surplus > 0 and len(ways) <= _MOST_READINGS else ():
        kept = list(fields)
        for place in way:
            del kept[place]
        row = {name: value.strip() for name, value in zip(known, kept) if name in _USED}
        distinct[tuple(row.values())] = row
    return [row for row in distinct.values() if len(distinct) == 1 or is_sound(row)]


def _is_header(line: str) -> bool:
    return bool(_HEADER.search(line)) and "sacct " not in line and not re.search(r"\d:\d\d", line)


def _is_row(line: str, delimiter: str, header: str) -> bool:
    """Not a title, which a spreadsheet pads with empty cells."""
    cells = line.split(delimiter)
    return len(cells) > header.count(delimiter) and sum(map(bool, cells)) >= len(_REQUIRED)


def _delimiter(line: str, columns: int | None) -> str:
    """In a header, whatever stands between names. Otherwise the first that gives enough fields."""
    if columns is None:
        between = re.findall(r"[^\w%\"'/]+", line.strip())
        marks = [mark for one in between if (mark := one.strip(" "))]
        if between and not marks:
            raise BadInput(
                f"the columns are lined up with spaces, and no dashes mark them. Run {COMMAND}"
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
