"""Gives the row of a file that was moved to its new name."""
