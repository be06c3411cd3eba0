"""The numba back end. Importing this package imports numba."""
