"""Causes: hypotheses and the test of each, patterns in an error, and their ranking."""
