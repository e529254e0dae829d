"""Functions and modules as candidates: torch code, and NumPy or JAX code beside it."""
