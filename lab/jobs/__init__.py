"""Runs requests: in this process, in a worker process, or many at once."""
