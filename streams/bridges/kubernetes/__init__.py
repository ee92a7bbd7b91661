"""Following a Kubernetes cluster. Start at `cluster.py`."""
