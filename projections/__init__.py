"""The ledger's logic, with no I/O, clock or asyncio."""

from resledger.projections.findings import FINDINGS
from resledger.projections.ledger import Ledger
from resledger.projections.tables import COUNTS, DRIFT, HISTORY, JOBS, POOLS, REPORTS, ROUNDS
from resledger.projections.totals import ACCOUNTS, PARTITIONS

__all__ = [
    "ACCOUNTS",
    "COUNTS",
    "DRIFT",
    "FINDINGS",
    "HISTORY",
    "JOBS",
    "PARTITIONS",
    "POOLS",
    "REPORTS",
    "ROUNDS",
    "Ledger",
]
