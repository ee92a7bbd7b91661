"""Comparing a scheduler's reports with the ledger, and naming its mistakes."""
