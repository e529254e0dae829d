"""The driver, which holds all policy, with its localiser and its sentences."""
