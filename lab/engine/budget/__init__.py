"""The float64 reference, and how far rounding can move its results."""
