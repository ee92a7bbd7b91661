"""History on disk: Parquet files, and DuckDB to write, merge and query them."""
