"""Whole operations in one call, each with its pullback. See `interface.FastForm`."""
