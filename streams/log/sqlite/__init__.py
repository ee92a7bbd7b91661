"""The log and its outputs in one SQLite file."""
