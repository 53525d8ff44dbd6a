"""Embedding many inputs into a store, and searching one."""
