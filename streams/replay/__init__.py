"""Answering a question by reading a log or file, with no stream worker."""
