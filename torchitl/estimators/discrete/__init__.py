"""Estimators for symbols and their sequences."""
