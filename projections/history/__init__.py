"""Questions about a period: usage, and changes to the cluster."""
