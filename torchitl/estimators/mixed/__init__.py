"""Estimators for tables and series, whose columns may hold numbers or labels."""
