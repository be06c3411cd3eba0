"""SIMD registers as a numba type."""
