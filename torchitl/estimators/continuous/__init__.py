"""Estimators for samples of real numbers."""
