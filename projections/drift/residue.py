"""What a scheduler's floats leave in its figures, which is no drift.

Three jobs of a third each are 0.999999 to the ledger, and 1 to a scheduler. After a million jobs
its counter may also be a little off by itself. So two figures are the same if they are within a
*tolerance*, of less than half a thousandth. Whole amounts never differ by so little.

A double has 16 digits, so a counter of terabytes that holds fractions strays further, and keeps
that error when it is idle again. There a billionth of its largest figure is residue too.
"""

from typing import Final

from resledger.projections.fold.arithmetic import exceeds
from resledger.projections.fold.facts import Worker
from resledger.projections.fold.fixed_point import THOUSANDTH, fixed
from resledger.schemas.amounts import RESIDUE

TOLERANCE: Final = fixed("", RESIDUE) - 1
_BILLION: Final = 1_000_000_000


def tolerance(resource: str) -> int:
    return 0 if resource == "mem" else TOLERANCE


def is_residue(resource: str, amount: int) -> bool:
    return amount == 0 or abs(amount) <= tolerance(resource)


def without_residue(amounts: dict[str, int]) -> dict[str, int]:
    return {name: 0 if is_residue(name, amount) else amount for name, amount in amounts.items()}


def coarse(resource: str, amount: int) -> int:
    """In thousandths, to look a sum up by. No simple fraction lies where this steps."""
    return amount if resource == "mem" else (amount + 457) // THOUSANDTH


def settle(worker: Worker, resource: str, difference: int, likely: list[int], largest: int) -> int:
    """One of the likely differences that this one is but for residue, or else itself."""
    for one in likely:
        if is_residue(resource, difference - one) or abs(difference - one) <= largest // _BILLION:
            return one
    for one in likely:  # The rounding of thousands of jobs can add up to more.
        if not exceeds(worker, resource, abs(difference - one), 0):
            return one
    return difference
