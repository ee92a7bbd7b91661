"""The ledger's logic, with no I/O, clock or asyncio."""

from resledger.projections.history.efficiency import EFFICIENCY
from resledger.projections.history.figures import FIGURES
from resledger.projections.history.listings import CHANGES, NAMES, RUNS, STATUSES
from resledger.projections.history.usage import USAGE
from resledger.projections.history.utilization import UTILIZATION
from resledger.projections.ledger import Ledger
from resledger.projections.tables.aggregates import ACCOUNTS, PARTITIONS
from resledger.projections.tables.catalog import (
    COUNTS,
    DRIFT,
    HISTORY,
    JOBS,
    POOLS,
    REMOVED,
    REPORTS,
    ROUNDS,
    TIMING,
    WITHHELD,
)
from resledger.projections.tables.findings import FINDINGS, RESOLVED_FINDINGS
from resledger.projections.testing import assert_no_drift, audit_events

__all__ = [
    "ACCOUNTS",
    "CHANGES",
    "COUNTS",
    "DRIFT",
    "EFFICIENCY",
    "FIGURES",
    "FINDINGS",
    "HISTORY",
    "JOBS",
    "NAMES",
    "PARTITIONS",
    "POOLS",
    "REMOVED",
    "REPORTS",
    "RESOLVED_FINDINGS",
    "ROUNDS",
    "RUNS",
    "STATUSES",
    "TIMING",
    "USAGE",
    "UTILIZATION",
    "WITHHELD",
    "Ledger",
    "assert_no_drift",
    "audit_events",
]
