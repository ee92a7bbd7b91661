"""Helpers that know nothing of the ledger."""
