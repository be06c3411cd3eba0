"""The direct path: every pair, in any dimension."""
