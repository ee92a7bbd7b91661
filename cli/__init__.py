"""The `resledger` command."""
