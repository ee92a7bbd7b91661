"""A run that has not ended: its stretches so far, and a meter for each resource that is sampled."""

from typing import Final, final

from mypy_extensions import mypyc_attr

from resledger.projections.fold.facts import Job
from resledger.projections.fold.holds import ABSENT, Hold, chain, find_hold, unchain
from resledger.projections.history.billing import Row
from resledger.projections.history.evidence import (
    OPEN,
    Holding,
    JobKey,
    Observed,
    SavedMeter,
    SavedRun,
    Stretch,
)

_GREATEST_AREA: Final = 10**31 - 1  # That a table holds.


@final
@mypyc_attr(acyclic=True)
class Meter:
    """One resource's samples in the present stretch. Each stands until the next."""

    def __init__(self, resource: str) -> None:
        self.resource = resource
        self.sample = self.peak = ABSENT
        self.sampled_at = 0
        self.area = 0.0  # Samples times microseconds. Only the mean needs it, so it may round.
        self.measured = 0  # For how long.
        self.overage = 0
        self.overage_since = 0
        self.overage_area = 0  # Overages times microseconds, up to `overage_since`. It is exact.
        self.exceeded = False
        self.next: Meter | None = None  # The run's. A tuple of one would take half as much again.

    def __del__(self) -> None:
        self.next = None  # For the same reason as a `Hold`.

    def advance(self, at: int) -> None:
        if at > self.sampled_at:
            if self.sample != ABSENT:
                self.area += float(self.sample) * float(at - self.sampled_at)
                self.measured += at - self.sampled_at
            self.sampled_at = at

    def mean(self, end: int) -> int:
        last = 0 if self.sample == ABSENT else max(0, end - self.sampled_at)
        if self.measured == 0:
            return self.sample if last else self.peak
        area = self.area + float(self.sample) * float(last)
        return min(self.peak, round(area / float(self.measured + last)))

    def overage_area_until(self, end: int) -> int:
        return self.overage_area + self.overage * (end - self.overage_since)

    def save(self) -> SavedMeter:
        return (
            self.resource,
            self.sample,
            self.peak,
            self.sampled_at,
            self.area,
            self.measured,
            self.overage,
            self.overage_since,
            self.overage_area,
            self.exceeded,
        )


def _restore_meter(saved: SavedMeter) -> Meter:
    meter = Meter(saved[0])
    _, meter.sample, meter.peak, meter.sampled_at, meter.area, meter.measured, _, _, _, _ = saved
    _, _, _, _, _, _, meter.overage, meter.overage_since, meter.overage_area, meter.exceeded = saved
    return meter


@final
@mypyc_attr(acyclic=True)
class OpenRun:
    def __init__(self, key: JobKey, job: Job, start: int, limit: int, contested: bool) -> None:
        self.key = key
        self.job = job
        self.start = self.since = start  # The second is of the present stretch.
        self.changed_at = start  # An event dated earlier than this takes effect at this time.
        self.limit = limit  # Where a later run of the job, which the log had first, begins.
        self.stretches: tuple[Stretch, ...] = ()
        self.first_meter: Meter | None = None
        self.labels = job.labels
        self.holds = _billed(job)  # Only their reservations count, which never change.
        self.devices = job.devices
        self.suspended = job.suspended
        self.contested = contested  # A record may bear on it.

    @property
    def meters(self) -> list[Meter]:
        found, meter = [], self.first_meter
        while meter is not None:
            found.append(meter)
            meter = meter.next
        return found

    def add_meter(self, meter: Meter) -> Meter:
        if self.first_meter is None:
            self.first_meter = meter
        else:
            self.meters[-1].next = meter
        return meter

    def follow(self, equal: Job) -> None:
        self.job, self.holds = equal, _billed(equal)

    def restate(self, at: int, overage: list[Row]) -> None:
        """After an event that may have changed the job in any way."""
        job = self.job
        labels, holds = job.labels, _billed(job)
        if (
            labels != self.labels
            or not _reserve_alike(holds, self.holds)
            or job.devices != self.devices
            or job.suspended != self.suspended
        ):
            at = self.changed_at = max(at, self.changed_at)
            if at > self.since:
                self.stretches += (self._stretch(at, at),)
            for meter in self.meters:
                self._set_overage(meter, 0, at, overage)
                meter.area, meter.measured, meter.sampled_at = 0.0, 0, at
                meter.peak, meter.overage_area, meter.exceeded = ABSENT, 0, False
            self.since, self.labels = at, labels
            self.devices, self.suspended = job.devices, job.suspended
        self.holds = holds
        for meter in self.meters:
            self._read(meter, job.find(meter.resource), at, overage)

    def sample(self, resource: str, at: int, overage: list[Row]) -> None:
        hold = self.job.find(resource)
        if hold is not None and hold.sample != ABSENT:
            meter = self._meter(resource)
            if meter is None:
                meter = self.add_meter(Meter(hold.resource))
                self.follow(self.job)  # A first sample gives it new holds. The old can go.
            self._read(meter, hold, at, overage)

    def observed(self, end: int, latest_at: int, overage: list[Row]) -> Observed:
        """The run if it ended then, or as it stands if that is `OPEN`. It changes nothing."""
        end = min(end, self.limit)
        for meter in self.meters:
            self._add_overage(meter, end, latest_at, overage)
        stretches = [*self.stretches, self._stretch(end, min(end, latest_at))]
        return Observed(self.start, max(self.start, end), stretches)

    def _meter(self, resource: str) -> Meter | None:
        meter = self.first_meter
        while meter is not None and meter.resource != resource:
            meter = meter.next
        return meter

    def _read(self, meter: Meter, hold: Hold | None, at: int, overage: list[Row]) -> None:
        meter.advance(max(at, self.since))
        meter.sample = ABSENT if hold is None else hold.sample
        meter.peak = max(meter.peak, meter.sample)
        above = 0 if hold is None else hold.charge() - hold.reservation()
        meter.exceeded = meter.exceeded or above > 0
        if above != meter.overage:
            self.changed_at = max(at, self.changed_at)
            self._set_overage(meter, above, self.changed_at, overage)

    def _set_overage(self, meter: Meter, above: int, at: int, overage: list[Row]) -> None:
        self._add_overage(meter, min(at, self.limit), at, overage)
        meter.overage_area = meter.overage_area_until(at)
        meter.overage, meter.overage_since = above, at

    def _add_overage(self, meter: Meter, end: int, latest_at: int, overage: list[Row]) -> None:
        if meter.overage and meter.overage_since < end:
            worker, job = self.key
            start, ongoing = meter.overage_since, end == OPEN
            end = latest_at if ongoing else end
            resource, above = meter.resource, meter.overage
            reserved = max(0, _reserved(self.holds, resource))
            overage.append(
                (worker, job, self.start, start, end, ongoing, resource, reserved, above)
            )

    def _stretch(self, end: int, measured_until: int) -> Stretch:
        holdings = []
        for hold in unchain(self.holds):
            if hold.reserved != ABSENT:
                holdings.append(self._holding(hold.resource, hold.reserved, end, measured_until))
        for meter in self.meters:
            if meter.peak != ABSENT and _reserved(self.holds, meter.resource) == ABSENT:
                holdings.append(self._holding(meter.resource, 0, end, measured_until))
        holdings.sort(key=lambda one: one.resource)  # A restart can change the order of holds.
        return Stretch(self.since, end, self.labels, self.job.estimated, self.suspended, holdings)

    def _holding(self, resource: str, amount: int, end: int, measured_until: int) -> Holding:
        meter, devices = self._meter(resource), None
        if self.devices and _reserved(self.holds, resource) != ABSENT:
            devices = self.devices.get(resource)
        if meter is None or meter.peak == ABSENT:
            return Holding(resource, amount, devices, None, None, None, None)
        area = None
        if meter.exceeded and self.changed_at <= end < OPEN:  # Or the sum has too much in it.
            total = meter.overage_area_until(end)
            area = total if total <= _GREATEST_AREA else None
        mean, exceeded_in = meter.mean(measured_until), self.start if meter.exceeded else None
        return Holding(resource, amount, devices, meter.peak, mean, exceeded_in, area)

    def save(self) -> SavedRun:
        meters = [meter.save() for meter in self.meters]
        times = self.start, self.limit, self.since, self.changed_at
        return SavedRun(*times, self.contested, self.stretches, meters)


def restore_run(key: JobKey, job: Job, saved: SavedRun) -> OpenRun:
    run = OpenRun(key, job, saved.start, saved.limit, saved.contested)
    run.since, run.changed_at, run.stretches = saved.since, saved.changed_at, saved.stretches
    for meter in saved.meters:
        run.add_meter(_restore_meter(meter))
    return run


def _billed(job: Job) -> Hold | None:
    if job.billed is None:
        return job.first_hold
    amounts = job.reserved
    for resource, amount in job.billed.items():
        amounts[resource] = amounts.get(resource, 0) + amount
    return chain([(resource, amount, ABSENT) for resource, amount in amounts.items()])


def _reserved(holds: Hold | None, resource: str) -> int:
    hold = find_hold(holds, resource)
    return ABSENT if hold is None else hold.reserved


def _reserve_alike(holds: Hold | None, others: Hold | None) -> bool:
    names = [one.resource for one in unchain(holds) + unchain(others)]
    return all(_reserved(holds, name) == _reserved(others, name) for name in names)
