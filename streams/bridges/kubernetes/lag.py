"""Whether timing can explain a difference between a quota's `status.used` and its pods.

Two programs write that figure. The API server adds a pod at admission, a moment *before* the pod
exists. The quota controller replaces the figure with the sum of the pods in its own cache, some
time *after* one goes, and that cache may be old. So a correct figure can be

    too high  by the pods released within the lag, and those charged a moment ago
    too low   by the pods charged within the lag, and those released a moment ago

Pods that are admitted and do not exist yet cannot be known in advance, so a difference must also
stay out of that range for a moment. Once the figure has agreed for a moment, the controller has
seen the earlier releases, and they excuse nothing more. With a lag of 90 s and a moment of 5 s:

    at   what happens                       pods  used  range    verdict
    0    a, with 2 CPUs, is deleted         1     3     -2 to 2  in range
    1    the controller catches up          1     1              agrees
    6    it has agreed for a moment         1     1     0        agrees
    20   a create of 2 is charged, refused  1     3     0        out of range, but it may yet exist
    25   it has not appeared                1     3     0        stands

A pod that outstays its grace period stops counting at the controller's next pass, which nothing
prompts. So it excuses its own size until the figure agrees, however long that takes.
"""

from collections import deque
from collections.abc import Iterable
from typing import Final

from resledger.schemas.times import SECOND
from resledger.streams.bridges.kubernetes.quantities import MOST, Millis, excess, total

MOMENT: Final = 5 * SECOND

_Changes = deque[tuple[int, Millis]]


class Lag:
    def __init__(self, seconds: float) -> None:
        self._longest = max(round(seconds * SECOND), MOMENT)
        self._charged: _Changes = deque()
        self._released: _Changes = deque()
        self.overdue: dict[str, Millis] = {}
        self._agreed_since: int | None = None
        self._out_since: int | None = None

    def note(self, at: int, before: Millis, after: Millis) -> None:
        self._expire(at)  # A quota with no figure is never asked about.
        if rise := excess(after, before):
            self._charged.append((at, rise))
        if fall := excess(before, after):
            self._released.append((at, fall))

    def note_gap(self, at: int, keys: Iterable[str]) -> None:
        """Anything may have come and gone until now."""
        anything = at, dict.fromkeys(keys, MOST)
        self._charged, self._released = deque([anything]), deque([anything])

    def stands(self, at: int, difference: Millis) -> bool:
        """Whether timing cannot explain it. This is to be asked about once a second."""
        lately = at - MOMENT
        self._expire(at)
        if not any(difference.values()):
            self._agreed_since, self._out_since = self._agreed_since or at, None
            if self._agreed_since <= lately:
                _forget(self._released, lately)
                self.overdue.clear()
            return False
        released = *_since(self._released), *self.overdue.values()
        high = total(*released, *_since(self._charged, lately))
        low = total(*_since(self._charged), *_since(self._released, lately))
        in_range = all(-low.get(key, 0) <= by <= high.get(key, 0) for key, by in difference.items())
        self._agreed_since, self._out_since = None, None if in_range else self._out_since or at
        return self._out_since is not None and self._out_since <= lately

    def _expire(self, at: int) -> None:
        _forget(self._charged, at - self._longest)
        _forget(self._released, at - self._longest)


def _forget(changes: _Changes, until: int) -> None:
    while changes and changes[0][0] <= until:
        changes.popleft()


def _since(changes: _Changes, since: int = 0) -> list[Millis]:
    return [amounts for at, amounts in changes if at > since]
