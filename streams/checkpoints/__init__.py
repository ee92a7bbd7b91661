"""A shard's state as records, so that neither a restart nor a query begins at offset 0."""
