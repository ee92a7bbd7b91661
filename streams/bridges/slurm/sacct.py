"""Reading a dump of `sacct`, as text or JSON, as the runs of jobs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from itertools import product
from typing import Any, Final

from resledger.schemas.errors import BadInput
from resledger.schemas.times import SECOND, Micros
from resledger.schemas.typed_times import parse_duration
from resledger.streams.bridges.slurm import json_reader, sacct_table
from resledger.streams.bridges.slurm.model import Labels, is_holding
from resledger.streams.bridges.slurm.records import AccountedRun
from resledger.streams.bridges.slurm.sacct_table import COMMAND, Row
from resledger.streams.bridges.slurm.spelling import MIB, moment, names, optional, size_in, tres_in

_PER_CPU: Final = 1 << 31  # Old versions print ReqMem with this flag in it.


@dataclass
class Dump:
    runs: list[AccountedRun] = field(default_factory=list)
    never_ran: int = 0
    ids: set[str] = field(default_factory=set)
    clusters: dict[object, str] = field(default_factory=dict)  # By run.
    steps: list[str] = field(default_factory=list)  # Each step's job.
    remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # With jobs.

    def add(self, row: Row, zone: tzinfo | None) -> None:
        id_, alias = row.get("jobidraw") or row.get("jobid", ""), row.get("jobid", "")
        if not re.match(r"\d", id_):
            raise BadInput(f"{id_!r:.40} is not a job's id: are the columns in this order?")
        if "." in id_:
            self.steps.append(id_.partition(".")[0])
            return
        self.ids.add(id_)
        nodes, elapsed = names(row["nodelist"]), _elapsed(row)
        start, end = _span(row["start"], row["end"], elapsed, zone)
        if not nodes or start is None:
            self.never_ran += 1
            return
        state = re.match(r"[A-Z_]*", row.get("state", "").upper())
        word = (state and state[0]) or None
        if end is None and word and not is_holding([word]) and word != "PENDING":
            if elapsed is None:
                self.remarks["left out, as they have ended and have no End or Elapsed"].append(id_)
                return
            self.remarks["ended with no End, which is taken from Elapsed"].append(id_)
            end = Micros(start + elapsed)
        if elapsed is None and end and (suspended := _duration(row.get("suspended"))):
            elapsed = max(0, end - start - suspended)
        labels = Labels(*(optional(row.get(name)) for name in Labels._fields))
        also = alias if re.fullmatch(r"\d+[_+]\d+", alias) and alias != id_ else None
        allocated = self._allocated(id_, row, len(nodes))
        run = AccountedRun(id_, also, word, start, end, elapsed, labels, tuple(nodes), allocated)
        cluster = row.get("cluster")
        if cluster and self.clusters.setdefault((id_, start, run.nodes), cluster) != cluster:
            raise BadInput(f"two clusters have this run of job {id_}: give each a log of its own")
        self.runs.append(run)

    def _allocated(self, id_: str, row: Row, nodes: int) -> Mapping[str, int]:
        try:
            amounts = tres_in(row.get("alloctres", ""))
        except BadInput as error:
            raise BadInput(f"{error}. This gives one: {COMMAND}") from None
        if "cpu" in amounts:
            return amounts
        cpus = row.get("alloccpus") or row.get("ncpus") or "0"
        if not cpus.isdecimal() or len(cpus) > 9:
            raise BadInput(f"{cpus!r:.80} is not an exact allocation. This gives one: {COMMAND}")
        memory = _requested(row.get("reqmem", ""), int(cpus), nodes)
        said = "their memory is taken from ReqMem" if memory else "they count no memory"
        self.remarks[f"have no AllocTRES, so {said if int(cpus) else 'they count nothing'}"].append(
            id_
        )
        return {"cpu": int(cpus), "mem": memory, **amounts}

    def notes(self) -> Iterator[str]:
        if orphans := [id_ for id_ in dict.fromkeys(self.steps) if id_ not in self.ids]:
            self.remarks["left out, as only their steps are in the dump"] = orphans
        if self.steps:
            yield f"Rows of steps, which are not billed by themselves: {len(self.steps):,}."
        for remark, ids in self.remarks.items():
            some = ", ".join(ids[:5]) + f" and {len(ids) - 5:,} more" * (len(ids) > 5)
            yield f"Jobs {'that are ' * remark.startswith('left') or 'that '}{remark}: {some}."


def read_dump(
    text: str, columns: Sequence[str] | None, delimiter: str | None, zone: tzinfo | None
) -> Dump:
    def is_sound(row: Row) -> bool:
        try:
            Dump().add(row, zone)
        except BadInput:
            return False
        return True

    dump, is_json = Dump(), json_reader.is_json(text)
    rows = _json_rows(text) if is_json else sacct_table.rows(text, columns, delimiter, is_sound)
    for number, row in rows:
        try:
            dump.add(row, zone)
        except BadInput as error:
            raise BadInput(f"{'job' if is_json else 'line'} {number}: {error}") from None
    if dump.steps and not dump.ids:
        raise BadInput(
            f"every row is a step, as of job {dump.steps[0]}: were the ids saved as decimals?"
        )
    return dump


def _json_rows(text: str) -> Iterator[tuple[int, Row]]:
    for number, job in enumerate(json_reader.listed(text, "jobs", "sacct --json"), 1):
        if isinstance(job, dict) and "job_state" in job:
            raise BadInput("this is the queue and not accounting: give it to `import slurm --jobs`")
        try:
            yield number, _json_row(job)
        except json_reader.MISSHAPEN as error:
            raise BadInput(f"job {number}: {json_reader.misshapen(error)}") from None


def _json_row(job: Any) -> Row:
    """As the text would have it, so that both are read by the same rules."""
    times, array, het = job["time"], job.get("array") or {}, job.get("het") or {}
    states = json_reader.words(job["state"]["current"])
    parts = array.get("job_id"), array.get("task_id"), het.get("job_id"), het.get("job_offset")
    tres = (
        f"{'/'.join(filter(None, (one['type'], one.get('name'))))}={one['count']}"
        for one in job["tres"]["allocated"] or ()
    )
    required = job.get("required") or {}
    memory = {"c": "memory_per_cpu", "n": "memory_per_node", "": "memory"}
    asked = (
        f"{n}M{per}" for per, key in memory.items() if (n := json_reader.number(required.get(key)))
    )
    return {
        "jobidraw": str(job["job_id"]),
        "jobid": json_reader.alias(*parts) or "",
        **{name: str(job.get(name) or "").strip() for name in (*Labels._fields, "cluster")},
        "state": next((one for one in ("RESIZING", "REQUEUED") if one in states), states[0]),
        **{name: str(json_reader.number(times[name])) for name in ("start", "end")},
        "elapsedraw": str(json_reader.number(times["elapsed"])) if "elapsed" in times else "",
        "nodelist": str(job["nodes"]),
        "alloctres": ",".join(tres),
        "ncpus": str(json_reader.number(required.get("CPUs"))),
        "reqmem": next(asked, ""),
    }


def _span(
    start: str, end: str, elapsed: int | None, zone: tzinfo | None
) -> tuple[Micros | None, Micros | None]:
    """When the clocks go back an hour repeats, and only the elapsed time says which was meant."""
    began, ended = moment(start, zone, 0), moment(end, zone, 0)
    if began is not None and ended is not None and ended - began == elapsed:  # As for most jobs.
        return began, ended
    starts, ends = ([moment(text, zone, fold) for fold in (0, 1)] for text in (start, end))
    spans = [(a, b) for a, b in product(starts, ends) if a is not None and b is not None]
    if not spans:
        return starts[0], None
    if not (spans := [(a, b) for a, b in spans if a <= b]):
        raise BadInput(f"the job ends at {end}, before its start at {start}")
    return min(spans, key=lambda span: abs(span[1] - span[0] - (elapsed or 0)))


def _elapsed(row: Row) -> int | None:
    raw = row.get("elapsedraw", "")
    return int(raw) * SECOND if raw.isdecimal() and len(raw) < 12 else _duration(row.get("elapsed"))


def _duration(text: str | None) -> int | None:
    if not text or not optional(text) or text.upper() == "INVALID":
        return None
    if ":" not in text:  # A spreadsheet's fraction of a day, or some other unit.
        raise BadInput(f"{text!r:.40} is not a duration such as 1-02:03:04")
    return parse_duration(text) * SECOND


def _requested(text: str, cpus: int, nodes: int) -> int:
    """Before 21.08, a last c or n says that it is for each CPU or each node."""
    if not (found := re.fullmatch(r"([\d.]+[kmgtp]?)([cn?]?)", (optional(text) or "0").lower())):
        raise BadInput(f"{text!r:.40} is not an amount of memory")
    size, per = size_in(found[1]), found[2]
    if _PER_CPU * MIB <= size < 2 * _PER_CPU * MIB:
        size, per = size - _PER_CPU * MIB, "c"
    return size * {"c": cpus, "n": nodes}.get(per, 1) if size < _PER_CPU * MIB else 0
