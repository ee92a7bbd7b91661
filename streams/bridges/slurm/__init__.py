"""Slurm as a source of events: polled live, from saved snapshots, or from accounting."""
