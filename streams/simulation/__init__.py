"""A made-up cluster and scheduler, for the demo, tests and benchmarks."""
