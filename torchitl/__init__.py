"""Information theoretic learning for PyTorch."""
