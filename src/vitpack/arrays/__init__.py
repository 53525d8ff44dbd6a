"""Narrow dtypes in NumPy, arrays to and from PyTorch, and tensor files."""
