"""The ops that the lab compares, and what it takes to add one."""
