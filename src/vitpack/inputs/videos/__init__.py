"""Decodes videos, and chooses their frames."""
