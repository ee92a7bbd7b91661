"""Copying events between files and logs."""
