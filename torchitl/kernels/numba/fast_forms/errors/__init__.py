"""The losses on errors, each in one call."""
