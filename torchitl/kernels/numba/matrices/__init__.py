"""Whole N x N matrices in float64: kernels, and the entropy of their spectra."""
