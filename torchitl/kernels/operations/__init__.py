"""What formulas may ask for: each an `engine.Operation`, or the arguments of one."""
