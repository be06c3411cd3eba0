"""The two-pass path, for sums that share their distances."""
