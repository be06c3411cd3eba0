"""Searches among the points of a `(d, N)` float64 array: neighbours, counts and spanning trees."""
