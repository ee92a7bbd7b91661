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
    TIMING,
    WITHHELD,
)
from resledger.projections.tables.findings import FINDINGS
from resledger.projections.testing import assert_no_drift, audit_events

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
    "TIMING",
    "WITHHELD",
    "Ledger",
    "assert_no_drift",
    "audit_events",
]
