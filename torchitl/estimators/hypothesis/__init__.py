"""Permutation tests, and the p-values that other estimators share with them."""
