"""The ledger's logic, with no I/O, clock or asyncio."""

from resledger.projections.ledger import Ledger
from resledger.projections.tables import COUNTS, FINDINGS, JOBS, POOLS, ROUNDS

__all__ = ["COUNTS", "FINDINGS", "JOBS", "POOLS", "ROUNDS", "Ledger"]
