"""The log and its outputs on Kafka."""
