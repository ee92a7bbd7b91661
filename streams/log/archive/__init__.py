"""The old records of a log, in Parquet files that are read as part of it. Start at `catalog.py`."""
