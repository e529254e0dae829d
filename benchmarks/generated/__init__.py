"""Seeded models, rewrites and faults, put through every entry point of the lab.

Three laws must hold:

1. A rewrite is never a mismatch.
2. A clear fault is never `rounding`, and is placed.
3. The answer does not depend on the entry point, on names, on the dtype of an unrelated input, or
   on the model's size.

The truth comes from plain torch in float64. Only the lab's public names are used.
"""
