"""What runs beside the ledger: a local Kafka broker."""
