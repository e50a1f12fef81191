"""Checks one call of an operation against float64 arithmetic in NumPy, outside torch."""
