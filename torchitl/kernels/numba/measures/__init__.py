"""Whole Parzen measures in arrays: width, sums, formula and gradients."""
