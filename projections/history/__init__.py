"""Questions about a period, and the rows that answer them.

A `Recorder` turns one partition's events into rows of the tables in `schema`. A `Question` is SQL
over those tables. Stream workers keep the rows in Parquet files, and a replay makes them afresh.
"""
