"""Everything derived from one partition of the log, and its saved form."""
