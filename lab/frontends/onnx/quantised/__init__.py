"""A graph's quantisers: their grids, their faults and their cost."""
