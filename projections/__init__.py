"""The ledger's logic, with no I/O, clock or asyncio."""

from resledger.projections.ledger import Ledger
from resledger.projections.tables import COUNTS, DRIFT, FINDINGS, JOBS, POOLS, REPORTS, ROUNDS

__all__ = ["COUNTS", "DRIFT", "FINDINGS", "JOBS", "POOLS", "REPORTS", "ROUNDS", "Ledger"]
