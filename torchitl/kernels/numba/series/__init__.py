"""The near-linear path, in one and two dimensions."""
