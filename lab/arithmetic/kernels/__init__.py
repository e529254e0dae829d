"""Compiled matmuls for the accumulators that torch lacks. Importing a module here loads Numba.

Each kernel takes contiguous float32 arrays a (batch, rows, terms) and b (batch, terms, columns),
and continues the sums in `out` (batch, rows, columns). Lanes run across the columns, so every
output is summed alone and in order, whichever thread takes its tile.
"""
