"""The ledger's logic, with no I/O, clock or asyncio."""

from resledger.projections.ledger import Ledger
from resledger.projections.tables.aggregates import ACCOUNTS, PARTITIONS
from resledger.projections.tables.catalog import (
    COUNTS,
    DRIFT,
    HISTORY,
    JOBS,
    POOLS,
    REPORTS,
    ROUNDS,
)
from resledger.projections.tables.findings import FINDINGS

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
