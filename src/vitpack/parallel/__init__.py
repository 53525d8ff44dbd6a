"""Ranks and replicas, which wrap an engine from outside."""
