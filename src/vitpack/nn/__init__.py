"""The one transformer, and what comes before and after it. Families are data for these classes."""
