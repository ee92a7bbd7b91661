"""The stream worker: it follows a log, serves its shards and commits them."""
