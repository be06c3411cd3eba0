"""Checks and conversions of what users pass: options, samples, symbols and masses."""
