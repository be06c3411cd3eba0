"""What the whole package builds on: input checks, order statistics, autograd modes, compilation."""
