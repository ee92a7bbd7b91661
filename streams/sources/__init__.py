"""Where events come from, other than users' own producers."""
