"""Keeping the `runs` table right as evidence comes, without changing a row that is written.

New evidence of a job is billed together with what was known of it before. Rows that no longer hold
are written again with a weight of -1, so a sum over the table needs no search for the latest
version, and a merge of files drops each such pair.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Final, final

import msgspec

from resledger.projections.fold.facts import NEVER
from resledger.projections.fold.rules import MAX_SKEW
from resledger.projections.history.billing import Row, bill
from resledger.projections.history.evidence import Evidence, JobKey, Observed
from resledger.projections.history.schema import Rows
from resledger.schemas.times import HOUR

# The worker, job and detail of some jobs' evidence that ends at a time or later, in order.
Recall = Callable[[Collection[JobKey], int], Iterable[tuple[str, str, str]]]

# A new record changes a run, which other records have cut, which yet others may have superseded.
_STEPS_BACK: Final = 3
ROW_BYTES: Final = 200  # About what a usual row takes in memory.
_encode: Final = msgspec.json.Encoder().encode
_decode: Final = msgspec.json.Decoder(Evidence).decode


@final
class Bills:
    def __init__(self, recall: Recall) -> None:
        self.number = 0  # Of the next piece of evidence.
        self.evidence_rows: list[Row] = []
        self._bytes = 0  # Of those rows' details.
        self._recall = recall
        self._new: dict[JobKey, list[Evidence]] = {}
        self._contested: set[JobKey] = set()  # What is written may bear on their new evidence.
        self._recalled: dict[JobKey, tuple[int, list[Evidence]]] = {}  # With how far back.

    @property
    def size(self) -> int:
        return 4 * len(self.evidence_rows) + 2 * self._bytes // ROW_BYTES + len(self._recalled)

    @property
    def is_simple(self) -> bool:
        """Whether the new evidence is billed without a look at what is written."""
        return not self._contested and not self._recalled

    def add(self, key: JobKey, evidence: Evidence, contested: bool) -> None:
        self._new.setdefault(key, []).append(evidence)
        if contested:
            self._contested.add(key)
        row = self.number, key[0], key[1], evidence.start, evidence.end, _encode(evidence)
        self.evidence_rows.append(row)
        self.number += 1
        self._bytes += len(row[5])

    def knows(self, key: JobKey, since: int) -> bool:
        return key in self._recalled and self._recalled[key][0] <= since

    def recall(self, wanted: Mapping[JobKey, int]) -> None:
        """Read back what is written of each job, from its time on."""
        if missing := {key: at for key, at in wanted.items() if not self.knows(key, at)}:
            since = max(0, min(missing.values()) - HOUR)  # So that the next step is seldom needed.
            found: dict[JobKey, list[Evidence]] = {key: [] for key in missing}
            for worker, job, detail in self._recall(missing, since):
                found[worker, job].append(_decode(detail))
            for key, evidence in found.items():
                self._recalled[key] = since, evidence

    def closed_runs(self, key: JobKey) -> list[Observed]:
        """Those that are new or have been recalled."""
        known = [*self._written(key), *self._new.get(key, [])]
        return [one for one in known if isinstance(one, Observed) and one.start < one.end]

    def rows(self, running: list[tuple[JobKey, Observed, bool, int]]) -> list[Row]:
        """For the new evidence, and for open runs: each says if it is contested, and its time."""
        new, contested, times = self._new.copy(), self._contested.copy(), {}
        for key, run, is_contested, latest_at in running:
            new[key], times[key] = [*new.get(key, []), run], latest_at
            if is_contested:
                contested.add(key)
        self._recall_context({key: _earliest(new[key]) for key in contested})
        rows: list[Row] = []
        for key, evidence in new.items():
            written = self._written(key) if key in contested else None
            if written:
                rows += _corrections(key, written, evidence, times.get(key, NEVER))
            else:
                bill(key, evidence, times.get(key, NEVER), rows)
        return rows

    def final_rows(self) -> Rows:
        return {"evidence": self.evidence_rows, "runs": self.rows([])}

    def has_records(self, key: JobKey, since: int) -> bool:
        """True also if that is not known."""
        known = [*self._written(key), *self._new.get(key, [])]
        return not self.knows(key, since) or not all(isinstance(one, Observed) for one in known)

    def clear(self) -> None:
        """The rows are written."""
        self.evidence_rows, self._new, self._contested, self._recalled = [], {}, set(), {}
        self._bytes = 0

    def _written(self, key: JobKey) -> list[Evidence]:
        return self._recalled[key][1] if key in self._recalled else []

    def _recall_context(self, wanted: dict[JobKey, int]) -> None:
        for _ in range(_STEPS_BACK):
            self.recall(wanted)
            wanted = {
                key: _earliest(near)
                for key, since in wanted.items()
                if (near := [one for one in self._written(key) if one.end >= since])
            }


def _earliest(evidence: list[Evidence]) -> int:
    start: int = min([one.start for one in evidence])
    return max(0, start - MAX_SKEW)


def _corrections(
    key: JobKey, written: list[Evidence], new: list[Evidence], latest_at: int
) -> list[Row]:
    before: list[Row] = []
    after: list[Row] = []
    bill(key, written, latest_at, before)
    bill(key, written + new, latest_at, after)
    weights = Counter(after)
    weights.subtract(before)
    return [(*row[:-1], weight) for row, weight in weights.items() if weight]
